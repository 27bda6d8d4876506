"""Triton twins of the norm, the rotation and the activation. Each is one launch, and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hpu_runtime.layers.norm import StaticNorm


@triton.jit
def _norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total_out: tl.tensor,
    token_stride: int,
    scale: float,
    eps: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, TILE)[None, :]
    inside = (heads < HEADS) & (columns < SIZE)
    within = heads * SIZE + columns
    packed = token * HEADS * SIZE + within
    gain = tl.load(weight + columns, columns < SIZE).to(tl.float32)
    values = tl.load(x + token * token_stride + within, inside, 0.0).to(tl.float32)
    if residual is not None:
        total = (values * scale + tl.load(residual + packed, inside, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(total_out + packed, total, inside)
        values = total.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
    tl.store(out + packed, values * inverse_rms * gain, inside)


def _launch_norm(x: Tensor, residual: Tensor | None, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape)
    total = out if residual is None else x.new_empty(x.shape)
    heads, size = x.shape[1:-1].numel(), x.shape[-1]
    tiles = triton.next_power_of_2(heads), triton.next_power_of_2(size)
    warps = min(max(tiles[0] * tiles[1] // 512, 1), 16)
    arguments = (x, residual, weight, out, total, x.stride(0), float(scale), eps, heads, size, *tiles)
    _norm_kernel[(len(x),)](*arguments, num_warps=warps)
    return out, total


class TritonNorm(StaticNorm):
    @staticmethod
    def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _launch_norm(x, None, 1.0, weight, eps)[0]

    @classmethod
    def add_norm(cls, x: Tensor, residual: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return _launch_norm(x, residual, scale, weight, eps)


@triton.jit
def _turn(
    source: tl.tensor, target: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr
) -> None:
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (heads < HEADS) & (pairs < HALF)
    within = heads * 2 * HALF + pairs
    cosine = tl.load(cos + pairs, pairs < HALF).to(tl.float32)
    sine = tl.load(sin + pairs, pairs < HALF).to(tl.float32)
    low = tl.load(source + within, inside).to(tl.float32)
    high = tl.load(source + within + HALF, inside).to(tl.float32)
    tl.store(target + within, low * cosine - high * sine, inside)
    tl.store(target + within + HALF, high * cosine + low * sine, inside)


@triton.jit
def _rotate_kernel(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    query_stride: int,
    key_stride: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    cos, sin = cos + token * 2 * HALF, sin + token * 2 * HALF
    if tl.program_id(1) == 0:
        _turn(query + token * query_stride, query_out + token * HEADS * 2 * HALF, cos, sin, HEADS, HALF)
    else:
        _turn(key + token * key_stride, key_out + token * KV_HEADS * 2 * HALF, cos, sin, KV_HEADS, HALF)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, size = query.shape
    turned = query.new_empty(query.shape), key.new_empty(key.shape)
    _rotate_kernel[(tokens, 2)](
        query, key, cos, sin, *turned, query.stride(0), key.stride(0), heads, key.shape[1], size // 2
    )
    return turned


@triton.jit
def _gated_silu_kernel(gate_and_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    token = program // tl.cdiv(SIZE, TILE)
    columns = program % tl.cdiv(SIZE, TILE) * TILE + tl.arange(0, TILE)
    inside = columns < SIZE
    gate = tl.load(gate_and_up + token * 2 * SIZE + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_and_up + token * 2 * SIZE + SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * SIZE + columns, gate * tl.sigmoid(gate) * up, inside)


def gated_silu(gate_and_up: Tensor) -> Tensor:
    tokens, size, tile = len(gate_and_up), gate_and_up.shape[1] // 2, 1024
    out = torch.empty((tokens, size), dtype=gate_and_up.dtype, device=gate_and_up.device)
    _gated_silu_kernel[(tokens * triton.cdiv(size, tile),)](gate_and_up, out, size, tile)
    return out
