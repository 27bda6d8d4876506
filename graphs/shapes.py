"""Traffic as weights on a grid of shapes, from which buckets are also drawn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from graphs.bucket import Floats, Ints, Limits

_SMALLEST_PROMPT = 16
_TOKEN_SIZES = 64
_TOKEN_MULTIPLE = 32
# The prior: each doubling of a size is equally likely, but contexts thin out past this many tokens.
_USUAL_CONTEXT = 2048
# A card's cache seldom holds more, so larger decode batches are rare.
_USUAL_CACHE = 2**19
# Lone requests and full batches are commoner than any size in between.
_ENDS_WEIGHT = 3


@dataclass(frozen=True)
class Shapes:
    """The exact shapes that some traffic asked for, and how often."""

    prompts: Ints  # [n, 2]: tokens, and their cached blocks
    decodes: Ints  # [m, 2]: rows, and their blocks
    together: Ints  # [k, 4]: a step's first prompt shape, and its decode shape


def ladder(least: int, most: int, steps: int) -> list[int]:
    """From `least`: `steps` evenly spaced sizes to each doubling, and `most`."""
    sizes = (2**power * (steps + step) // steps for power in range(most.bit_length()) for step in range(steps))
    return sorted({most, *(size for size in sizes if least <= size < most)})


class Grid:
    """All pairs of a size (tokens or rows) and a block count, in ascending order."""

    def __init__(self, sizes: Sequence[int], blocks: Sequence[int]) -> None:
        self._axes = np.array(sizes), np.array(blocks)
        self.sizes, self.blocks = (axis.ravel() for axis in np.meshgrid(*self._axes, indexing="ij"))

    def __len__(self) -> int:
        return len(self.sizes)

    @classmethod
    def of_prompts(cls, limits: Limits, fine: bool) -> "Grid":
        most = limits.max_num_batched_tokens
        tokens = ladder(min(_SMALLEST_PROMPT, most), most, 2)
        if fine:
            step = -(-most // (_TOKEN_SIZES * _TOKEN_MULTIPLE)) * _TOKEN_MULTIPLE
            tokens = sorted({*tokens, *range(step, most, step)})
        return cls(tokens, sorted({0, *ladder(1, limits.longest_request_blocks, 4 if fine else 2)}))

    @classmethod
    def of_decodes(cls, limits: Limits, fine: bool) -> "Grid":
        rows, longest = min(limits.max_num_seqs, limits.max_num_batched_tokens), limits.longest_request_blocks
        usual = min(rows * longest, 2 * _USUAL_CACHE // limits.block_size)
        blocks = {longest, *ladder(1, rows * longest, 2), *ladder(usual // 64, usual, 16 if fine else 4)}
        return cls(ladder(1, rows, 4 if fine else 2), sorted(blocks - {0} or {0}))

    def cell(self, sizes: ArrayLike, blocks: ArrayLike) -> Ints:
        """The smallest shape that holds each, or the largest that there is."""
        row, column = (
            np.minimum(axis.searchsorted(values), len(axis) - 1)
            for axis, values in zip(self._axes, (sizes, blocks), strict=True)
        )
        return row * len(self._axes[1]) + column

    def counts(self, shapes: Ints) -> Floats:
        return np.bincount(self.cell(*shapes.T), minlength=len(self)).astype(float)

    def prompt_prior(self, limits: Limits) -> Floats:
        """Shares of time. As many chunks start a prompt as continue one, and long prompts fill whole steps."""
        by_size, by_blocks = map(_doublings, self._axes)
        by_size[-1] += by_size.sum() / 2
        by_blocks *= _likelihood(self._axes[1], limits)
        by_blocks[0] = max(1, by_blocks[1:].sum())
        return _shares(np.outer(by_size, by_blocks).ravel())

    def decode_prior(self, limits: Limits) -> Floats:
        by_size, by_blocks = map(_doublings, self._axes)
        by_size[[0, -1]] = _ENDS_WEIGHT * by_size.max()
        weights = np.outer(by_size, by_blocks).ravel() * _likelihood(self.blocks / self.sizes, limits)
        weights *= np.minimum(1, _USUAL_CACHE / np.maximum(self.blocks * limits.block_size, 1)) ** 2
        return _shares(weights * self.holds_rows(limits))

    def holds_rows(self, limits: Limits) -> np.ndarray:
        """Which shapes a decode batch can have."""
        longest = limits.longest_request_blocks
        return (self.sizes * bool(longest) <= self.blocks) & (self.blocks <= self.sizes * longest)


def _doublings(axis: Ints) -> Floats:
    """How much of a doubling each size stands for."""
    return np.diff(np.log2(axis + 1), prepend=np.log2(axis[0] + 1) - 0.5)


def _likelihood(blocks: Ints | Floats, limits: Limits) -> Floats:
    return np.minimum(1.0, _USUAL_CONTEXT / np.maximum(blocks * limits.block_size, 1)) ** 0.5


def _shares(weights: Floats) -> Floats:
    return weights / weights.sum()
