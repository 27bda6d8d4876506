"""What a plan loses to padding, known before any device is touched."""

import itertools

import numpy as np

from graphs.bucket import Bucket, Limits
from graphs.cost import CostModel
from graphs.cover import Coverer
from graphs.plan import Plan


def worst_padding(plan: Plan, limits: Limits, cost: CostModel) -> float:
    """The largest share of a step's modelled time that an exact shape would save.

    The steps tried are a lone prompt chunk and a batch of equal decode rows, at sizes just past each power of two.
    """
    coverer, nothing = Coverer(plan, limits, cost), np.zeros(0, np.int64)

    def share(exact: Bucket, *step: np.ndarray) -> float:
        return 1 - cost.bucket(exact) / sum(cost.bucket(part.bucket) for part in coverer.cover(*step))

    longest = limits.max_model_len
    shares = [
        share(Bucket(tokens, int(limits.listed_blocks(context))), np.array([tokens]), np.array([context]), nothing)
        for tokens in _sizes(min(limits.max_num_batched_tokens, longest))
        for context in (0, *_sizes(longest - tokens))
    ]
    shares += [
        share(Bucket(0, 0, rows, rows * int(limits.listed_blocks(length))), nothing, nothing, np.full(rows, length))
        for rows, length in itertools.product(_sizes(limits.max_num_seqs), _sizes(longest))
    ]
    return max(shares)


def _sizes(most: int) -> list[int]:
    return sorted(size for size in {1, most, *(2**power + 1 for power in range(most.bit_length()))} if 0 < size <= most)
