"""Top-k and top-p in one kernel. A row searches only for the cuts that it asks for."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hpu_runtime.sampling.sampler import HALVINGS

_HALVINGS_A_SWEEP = 2


@triton.jit
def _weigh(scores: tl.tensor, cuts: tl.tuple, COUNT: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The count or the mass of the tokens at or above each of three cuts."""
    first, second, third = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for start in tl.range(0, VOCAB, TILE, loop_unroll_factor=4):
        columns = start + tl.arange(0, TILE)
        values = tl.load(scores + columns, columns < VOCAB, -float("inf"))
        weights = 1.0 if COUNT else tl.exp(values)
        first += tl.where(values >= cuts[0], weights, 0.0)
        second += tl.where(values >= cuts[1], weights, 0.0)
        third += tl.where(values >= cuts[2], weights, 0.0)
    return tl.sum(first), tl.sum(second), tl.sum(third)


@triton.jit
def _highest_cut(
    scores: tl.tensor,
    low: tl.tensor,
    needed: tl.tensor,
    SWEEPS: tl.constexpr,
    COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    step = -low
    for _ in range(SWEEPS):
        step = step / 4
        cuts = (low + step, low + 2 * step, low + 3 * step)
        sums = _weigh(scores, cuts, COUNT, VOCAB, TILE)
        for index in tl.static_range(3):
            low = tl.where(sums[index] >= needed, cuts[index], low)
    return low


@triton.jit
def _truncate_kernel(
    scores: tl.tensor,
    floors: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    out: tl.tensor,
    SWEEPS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores, out = scores + row * VOCAB, out + row * VOCAB
    floor, top_k, top_p = tl.load(floors + row), tl.load(top_ks + row), tl.load(top_ps + row)
    if top_k > 0:
        floor = _highest_cut(scores, floor, top_k, SWEEPS, True, VOCAB, TILE)
    if top_p < 1:
        mass = _weigh(scores, (floor, floor, floor), False, VOCAB, TILE)[0]
        floor = _highest_cut(scores, floor, top_p * mass, SWEEPS, False, VOCAB, TILE)
    for start in tl.range(0, VOCAB, TILE, loop_unroll_factor=4):
        columns = start + tl.arange(0, TILE)
        values = tl.load(scores + columns, columns < VOCAB, 0.0)
        tl.store(out + columns, tl.where(values >= floor, tl.exp(values), 0.0), columns < VOCAB)


def truncate(scores: Tensor, floor: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    rows, vocab = scores.shape
    weights = torch.empty_like(scores)
    tile = min(4096, triton.next_power_of_2(vocab))
    sweeps = HALVINGS // _HALVINGS_A_SWEEP
    _truncate_kernel[(rows,)](scores, floor, top_k, top_p, weights, sweeps, vocab, tile, num_warps=max(1, tile // 256))
    return weights
