from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gaudi_double.record import counts
from gaudi_double.refusal import require, typed

_MICROSECONDS_A_COMPILATION = 1000
_EVENTS = {
    "graph_compilation": lambda: Counter(compilations=counts.compilations),
    "cpu_fallback": lambda: counts.cpu_fallbacks.copy(),
    "memory_defragmentation": Counter,
}


class Metric:
    def __init__(self, name: str) -> None:
        self._name = name
        self._events = _EVENTS[name]
        self.reset()

    def reset(self) -> None:
        self._start = self._events()

    def stats(self) -> list[tuple]:
        events = self._events() - self._start
        total = events.total()
        if self._name == "cpu_fallback":
            return [("TotalNumber", total), ("FallbackOps", dict(events))]
        average = _MICROSECONDS_A_COMPILATION if total else 0
        return [("TotalNumber", total), ("TotalTime", total * average), ("AvgTime", average)]

    def _stop(self) -> None:
        self._events = self._events().copy


_GLOBAL = {name: Metric(name) for name in _EVENTS}


@typed
def metric_global(name: str) -> Metric | None:
    return _GLOBAL.get(name)


@contextmanager
def metric_localcontext(name: str) -> Iterator[Metric]:
    require(name in _EVENTS, 1, f"there is no metric {name!r}")
    metric = Metric(name)
    try:
        yield metric
    finally:
        metric._stop()
