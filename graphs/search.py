"""Share a budget of buckets among phases: add greedily, then swap."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from graphs.bucket import Floats

# The time of a shape that no bucket serves: finite, so that a weight of zero cancels it.
UNSERVED = 1e20


class Phase(ABC):
    """Prompts or decodes, with a list of candidate buckets, of which some serve the whole phase alone."""

    @abstractmethod
    def total(self, chosen: Sequence[int]) -> float:
        """The expected time with these candidates."""

    @abstractmethod
    def totals_with_each(self, chosen: Sequence[int]) -> Floats:
        """An estimate of `total` with each candidate added."""


def choose(phases: Sequence[Phase], budget: int, rounds: int) -> list[list[int]]:
    """Each phase's candidates, at most `budget` in all. A round tries to replace each in turn."""
    grown: dict[tuple[int, tuple[int, ...]], tuple[list[int], float]] = {}

    def grow(index: int, kept: list[int]) -> tuple[list[int], float]:
        key = index, tuple(sorted(kept))
        if key not in grown:
            wider = sorted({*kept, int(phases[index].totals_with_each(kept).argmin())})
            grown[key] = wider, phases[index].total(wider)
        return grown[key]

    def best_addition(chosen: list[list[int]], totals: list[float]) -> tuple[list[list[int]], list[float]]:
        options = [grow(index, kept) for index, kept in enumerate(chosen)]
        best = min(range(len(phases)), key=lambda index: options[index][1] - totals[index])
        chosen, totals = list(chosen), list(totals)
        chosen[best], totals[best] = options[best]
        return chosen, totals

    firsts = [grow(index, []) for index in range(len(phases))]
    chosen, totals = [kept for kept, _ in firsts], [total for _, total in firsts]
    while sum(map(len, chosen)) < budget:
        wider, lower = best_addition(chosen, totals)
        if sum(lower) >= sum(totals):
            break
        chosen, totals = wider, lower
    for _ in range(rounds):
        for index, candidate in [(index, each) for index, kept in enumerate(chosen) for each in kept]:
            fewer, higher = list(chosen), list(totals)
            fewer[index] = [each for each in chosen[index] if each != candidate]
            higher[index] = phases[index].total(fewer[index])
            swapped, lower = best_addition(fewer, higher)
            if sum(lower) < sum(totals):
                chosen, totals = swapped, lower
    return chosen
