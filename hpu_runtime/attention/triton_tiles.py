"""Tile sizes of the Triton attention kernels, as functions of shapes. Nothing is tuned while serving."""

import math
from dataclasses import dataclass, replace

import torch
import triton

from hpu_runtime.core.cache_spec import AttentionSpec

# Gluon is experimental and changes between releases. These are the ones that our kernel has run on.
_GLUON_RELEASES = ("3.6.",)


@dataclass(frozen=True)
class Tiles:
    rows: int  # (token, head) pairs of a program; heads that share keys share a tile
    keys: int
    warps: int
    stages: int
    specialized: bool = False  # the warp-specialised kernel of hopper_prefill.py


def padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def head_groups(spec: AttentionSpec, dtype: torch.dtype) -> tuple[int, int]:
    """How many programs share a token's heads, and the heads of each. All heads of a latent would not fit one."""
    if not spec.latent_dim:
        return spec.num_kv_heads, spec.num_heads // spec.num_kv_heads
    group = max(size for size in range(1, _latent_tiles(spec, dtype).rows + 1) if spec.num_heads % size == 0)
    return spec.num_heads // group, group


def _latent_tiles(spec: AttentionSpec, dtype: torch.dtype) -> Tiles:
    """Chosen to fit Hopper's registers and shared memory; not yet measured."""
    return Tiles(64, keys=32, warps=8, stages=3) if dtype.itemsize == 2 else Tiles(16, keys=16, warps=4, stages=1)


def _tuned(spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> bool:
    """The large tiles were measured on an H100, and need its shared memory."""
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return hopper and dtype.itemsize == 2 and spec.head_dim <= 128


def prefill_tiles(spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> Tiles:
    if spec.latent_dim:
        return _latent_tiles(spec, dtype)
    if not _tuned(spec, dtype, device):
        return Tiles(rows=64 if dtype.itemsize == 2 else 32, keys=32, warps=4, stages=2)
    whole_tiles = spec.block_size % 64 == 0 and spec.head_dim in (64, 128)
    plain = not (spec.block_span or spec.alibi or spec.fp8)
    if whole_tiles and plain and triton.__version__.startswith(_GLUON_RELEASES):
        return Tiles(rows=128, keys=math.gcd(spec.block_size, 128), warps=4, stages=2, specialized=True)
    return Tiles(rows=128, keys=128, warps=8, stages=5)


def decode_tiles(spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> Tiles:
    rows = padded(head_groups(spec, dtype)[1])
    if spec.latent_dim:
        return replace(_latent_tiles(spec, dtype), rows=rows)
    if not _tuned(spec, dtype, device):
        return Tiles(rows, keys=32, warps=4, stages=2)
    return Tiles(rows, keys=32, warps=2, stages=5)


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def decode_pieces(spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> int:
    """How many equal pieces of a batch's keys fill the device."""
    return max(1, (1 if spec.latent_dim else 2) * processors(device) // head_groups(spec, dtype)[0])
