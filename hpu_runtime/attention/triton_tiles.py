"""Tile sizes of the Triton attention kernels, as functions of shapes. Nothing is tuned while serving."""

from dataclasses import dataclass

import torch
import triton

from hpu_runtime.core.cache_spec import AttentionSpec


@dataclass(frozen=True)
class Tiles:
    rows: int  # (token, head) pairs of a program; heads that share keys share a tile
    keys: int
    warps: int
    stages: int
    bulk_copies: bool = False  # whole tiles come through Hopper's tensor memory accelerator
    registers: int | None = None


def padded_head(spec: AttentionSpec) -> int:
    return max(16, triton.next_power_of_2(spec.head_dim))


def _tuned(spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> bool:
    """The large tiles were measured on an H100, and need its shared memory."""
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return hopper and dtype.itemsize == 2 and spec.head_dim <= 128


def prefill_tiles(spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> Tiles:
    if not _tuned(spec, dtype, device):
        return Tiles(rows=64 if dtype.itemsize == 2 else 32, keys=32, warps=4, stages=2)
    return Tiles(rows=128, keys=64, warps=8, stages=3)


def decode_tiles(spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> Tiles:
    rows = max(16, triton.next_power_of_2(spec.num_heads // spec.num_kv_heads))
    if not _tuned(spec, dtype, device):
        return Tiles(rows, keys=32, warps=4, stages=2)
    return Tiles(rows, keys=64, warps=4, stages=3)


def decode_pieces(spec: AttentionSpec, device: torch.device) -> int:
    """How many equal pieces of a batch's keys fill the device."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
    return max(1, 2 * processors // spec.num_kv_heads)
