"""Whole steps to fit a plan to: a weighted sample of some traffic and of the prior."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphs.bucket import Floats, Ints, Limits
from graphs.cost import CostModel
from graphs.shapes import Grid, Shapes, StepShape

# The prior's shares of the time, so that a change in traffic does little harm. Contexts have more room to change
# where requests may be longer.
_DECODE_SHARE = 0.065
_PROMPT_SHARE_PER_DOUBLING = 0.008  # of the longest request's blocks
_FEWEST_DOUBLINGS = 6
_TRAFFIC_STEPS = 2400  # for a load that has all of the time
_FEWEST_STEPS = 300  # of a load, or of a phase of the prior
Drawn = Iterator[tuple[StepShape, float, float]]  # each step, its unpadded time, and its share of all time


@dataclass(frozen=True)
class Sample:
    steps: list[StepShape]
    seconds: Floats  # with nothing padded
    weights: Floats  # how often each occurs in a second of unpadded work

    @classmethod
    def of(cls, traffic: Sequence[tuple[Shapes, float]], limits: Limits, cost: CostModel) -> "Sample":
        seconds: dict[StepShape, float] = {}
        weights: dict[StepShape, float] = defaultdict(float)
        prompts = _PROMPT_SHARE_PER_DOUBLING * max(_FEWEST_DOUBLINGS, limits.longest_request_blocks.bit_length())
        drawn = *_of_traffic(traffic, 1 - prompts - _DECODE_SHARE), *_of_prior(limits, cost, prompts)
        for step, exact, share in drawn:
            seconds[step] = exact
            weights[step] += share / exact
        return cls(list(seconds), *(np.array(list(each.values()), np.float32) for each in (seconds, weights)))


def _of_traffic(traffic: Sequence[tuple[Shapes, float]], whole: float) -> Drawn:
    for shapes, share in traffic:
        count = max(_FEWEST_STEPS, int(share * _TRAFFIC_STEPS))
        # Like steps are neighbours, so that an even draw misses no kind.
        order = np.lexsort((shapes.seconds, np.array([min(len(step.chunks), 2) for step in shapes.steps])))
        for index in order[draw_evenly(shapes.seconds[order], count)]:
            yield shapes.steps[index], shapes.seconds[index], share * whole / count


def _of_prior(limits: Limits, cost: CostModel, prompt_share: float) -> Drawn:
    prompts, decodes = Grid.of_prompts(limits, fine=True), Grid.of_decodes(limits, fine=True)
    for tokens, blocks in _shapes(prompts, prompts.prompt_prior()):
        length = min(tokens, limits.max_model_len)
        context = min(blocks * limits.block_size, limits.max_model_len - length)
        seconds = cost.seconds(length, int(limits.listed_blocks(context)), 0, 0)
        yield StepShape(((length, context),), 0, 0), seconds, prompt_share / _FEWEST_STEPS
    for rows, blocks in _shapes(decodes, decodes.decode_prior(limits)):
        yield StepShape((), rows, blocks), cost.seconds(0, 0, rows, blocks), _DECODE_SHARE / _FEWEST_STEPS


def _shapes(grid: Grid, weights: Floats) -> Iterator[tuple[int, int]]:
    cells = draw_evenly(weights, _FEWEST_STEPS)
    return zip(grid.sizes[cells].tolist(), grid.blocks[cells].tolist(), strict=True)


def draw_evenly(weights: Floats, count: int) -> Ints:
    """Indices at even distances along the weights."""
    so_far = weights.cumsum()
    return so_far.searchsorted((np.arange(count) + 0.5) / count * so_far[-1])
