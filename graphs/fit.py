"""Choose buckets under a budget, from the limits alone."""

import numpy as np

from graphs.bucket import Bucket, Floats, Ints, Limits
from graphs.cost import CostModel
from graphs.plan import Plan, PlanError

_SMALLEST_PROMPT = 16
# Bounds the keys that one decode pass gathers. Past this, reading them dwarfs the cost of a second pass.
_MOST_DECODE_TOKENS = 2**19
# The prior: each doubling of a size is equally likely, but contexts thin out past this many tokens.
_USUAL_CONTEXT = 1024
_MIXED_SHARE = 0.25
_DECODE_WEIGHT = 1.5


def default_plan(limits: Limits, cost: CostModel, max_graphs: int, mixed: bool = False) -> Plan:
    """A closed plan of at most `max_graphs` buckets that loses the least modelled time over a broad prior.

    Mixed buckets are planned only for an attention that ignores block counts.
    """
    if max_graphs < 2:
        raise PlanError(f"max_graphs is {max_graphs}, but prompts and decodes need a graph each; use 2 or more")
    longest = limits.longest_request_blocks
    most_tokens = limits.max_num_batched_tokens
    most_rows = min(limits.max_num_seqs, most_tokens)
    most_blocks = min(most_rows * longest, max(longest, _MOST_DECODE_TOKENS // limits.block_size))
    token_sizes = _ladder(min(_SMALLEST_PROMPT, most_tokens), most_tokens)
    row_sizes = _ladder(1, most_rows)

    prompts = [Bucket(t, c) for t in token_sizes for c in sorted({0, *_ladder(1, longest, halves=False)})]
    decodes = [
        Bucket(0, 0, r, b)
        for r in row_sizes
        for b in _ladder(1, most_blocks)
        if min(r, most_blocks) <= b <= r * longest
    ]
    prompt_times, prompt_weights = _prompt_times(prompts, token_sizes, limits, cost)
    decode_times, decode_weights = _decode_times(decodes, row_sizes, limits, cost)

    mixed_graphs = int(max_graphs * _MIXED_SHARE) if mixed and not longest else 0
    times = np.full((len(prompt_times) + len(decode_times), len(prompts) + len(decodes)), np.inf)
    times[: len(prompt_times), : len(prompts)] = prompt_times
    times[len(prompt_times) :, len(prompts) :] = decode_times
    weights = np.concatenate((prompt_weights, decode_weights * _DECODE_WEIGHT)) / times.min(1)
    # Only buckets that hold the longest request serve a whole phase, so the plan starts closed.
    closing = [_best_alone(prompt_times, prompt_weights), len(prompts) + _best_alone(decode_times, decode_weights)]
    chosen = _choose(times, weights, closing, max_graphs - mixed_graphs)
    buckets = [(prompts + decodes)[index] for index in chosen]
    if mixed_graphs:
        prompt_best, decode_best = np.split(times[:, chosen].min(1), [len(prompt_times)])
        buckets += _mixed_buckets(token_sizes, row_sizes, prompt_best[:, None] + decode_best, cost, mixed_graphs)
    return Plan(buckets)


def _ladder(least: int, most: int, halves: bool = True) -> list[int]:
    """Powers of two from `least`, the sizes halfway between them if `halves`, and `most`."""
    powers = [2**exponent for exponent in range(most.bit_length())]
    sizes = powers + [power * 3 // 2 for power in powers] * halves
    return sorted({most, *(size for size in sizes if least <= size < most)})


def _likelihood(blocks: Ints, limits: Limits) -> Floats:
    return np.minimum(1.0, _USUAL_CONTEXT / np.maximum(blocks * limits.block_size, 1))


def _prompt_times(buckets: list[Bucket], sizes: list[int], limits: Limits, cost: CostModel) -> tuple[Floats, Floats]:
    """Seconds for each shape of the prior in each bucket alone, and the shapes' weights."""
    contexts = sorted({0, *_ladder(1, limits.longest_request_blocks)})
    tokens, blocks = np.array([(t, c) for t in sizes for c in contexts]).T[:, :, None]
    room, context_room = np.array([(b.prompt_tokens, b.context_blocks) for b in buckets]).T
    passes = -(-tokens // room)
    last_context = np.minimum(blocks + limits.listed_blocks((passes - 1) * room), contexts[-1])
    times = np.where(last_context <= context_room, passes * (cost.per_pass + cost.prompt(room, context_room)), np.inf)
    # As many chunks start a prompt as continue one.
    weights = np.where(
        blocks > 0, _likelihood(blocks, limits), max(1, _likelihood(np.array(contexts[1:]), limits).sum())
    )
    return times, weights[:, 0] / weights.sum()


def _decode_times(buckets: list[Bucket], sizes: list[int], limits: Limits, cost: CostModel) -> tuple[Floats, Floats]:
    contexts = _ladder(1, limits.longest_request_blocks)
    rows, blocks = np.array([(r, c) for r in sizes for c in contexts]).T[:, :, None]
    room, block_room = np.array([(b.decode_rows, b.decode_blocks) for b in buckets]).T
    rows_a_pass = np.where(blocks > 0, np.minimum(room, block_room // np.maximum(blocks, 1)), room)
    passes = np.where(rows_a_pass > 0, -(-rows // np.maximum(rows_a_pass, 1)), np.inf)
    # Lone requests and full batches are commoner than any size in between.
    weights = _likelihood(blocks, limits) * np.where((rows == 1) | (rows == sizes[-1]), 3, 1)
    return passes * (cost.per_pass + cost.decode(room, block_room)), weights[:, 0] / weights.sum()


def _mixed_buckets(tokens: list[int], rows: list[int], apart: Floats, cost: CostModel, budget: int) -> list[Bucket]:
    """The mixed buckets that save most over `apart`, the seconds of each [tokens, rows] in separate passes."""
    shape_tokens, shape_rows = np.array([(t, r) for t in tokens for r in rows]).T
    fits = (shape_tokens[:, None] <= shape_tokens) & (shape_rows[:, None] <= shape_rows)
    seconds = cost.per_pass + cost.prompt(shape_tokens, 0) + cost.decode(shape_rows, 0)
    times = np.column_stack((np.where(fits, seconds, np.inf), apart.ravel()))
    separate = len(shape_tokens)
    # A stalled decode batch holds up as many users as it has rows.
    chosen = _choose(times, np.sqrt(shape_rows) / times.min(1), [separate], budget + 1)
    return [Bucket(int(shape_tokens[i]), 0, int(shape_rows[i])) for i in chosen if i != separate][:budget]


def _best_alone(times: Floats, weights: Floats) -> int:
    return int((times * (weights / times.min(1))[:, None]).sum(0).argmin())


def _choose(times: Floats, weights: Floats, start: list[int], budget: int) -> list[int]:
    """Columns of `times` [shapes, candidates] that keep the weighted row minima low: add greedily, then swap."""

    def best_addition(kept: list[int]) -> int:
        best = times[:, kept].min(1, initial=np.inf)
        totals = (np.minimum(times, best[:, None]) * weights[:, None]).sum(0)
        return int(totals.argmin())

    def total(kept: list[int]) -> float:
        return float(weights @ times[:, kept].min(1))

    chosen = list(start)
    while len(chosen) < budget:
        wider = [*chosen, best_addition(chosen)]
        if total(wider) >= total(chosen):
            break
        chosen = wider
    for index in list(chosen):
        others = [kept for kept in chosen if kept != index]
        chosen = min(chosen, [*others, best_addition(others)], key=total)
    return chosen
