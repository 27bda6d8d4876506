"""Requests as a plan sees them: when they come, how long they are, and which prefixes they share."""

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphs.bucket import Floats
from hpu_runtime.core.errors import InputError

HASHED_TOKENS = 512  # that one id of `prefix_ids` stands for
_RUNS = 10


class TraceRequest(NamedTuple):
    time: float  # in any unit, as the load is set apart
    prompt_length: int
    output_length: int
    cached_tokens: int = 0  # so many first tokens are a prefix that all such requests share
    prefix_ids: tuple[int, ...] = ()  # equal leading ids mean equal tokens


@dataclass(frozen=True, init=False)
class Trace:
    requests: tuple[TraceRequest, ...]

    def __init__(self, requests: Iterable[TraceRequest]) -> None:
        object.__setattr__(self, "requests", tuple(sorted(map(_checked, requests))))
        if not self.requests:
            raise InputError("the trace has no requests; give one with at least a row")

    def __len__(self) -> int:
        return len(self.requests)

    def clipped(self, max_model_len: int) -> int:
        """How many requests are too long for the model."""
        return sum(each.prompt_length + each.output_length > max_model_len for each in self.requests)

    def sample(self, most: int, max_model_len: int) -> tuple[list[TraceRequest], Floats]:
        """Up to `most` requests that fit the model, and the gap before each, with a mean of 1.

        They come in runs from all over the trace, which keeps its bursts and its shared prefixes.
        """
        indices = np.arange(len(self))
        if len(self) > most:
            firsts = np.linspace(0, len(self) - most // _RUNS, _RUNS).astype(int)
            indices = (firsts[:, None] + np.arange(most // _RUNS)).ravel()
        times = np.array([each.time for each in self.requests])
        gaps = np.diff(times, prepend=times[0])[indices]
        gaps = gaps / gaps.mean() if gaps.any() else np.ones(len(gaps))
        return [_fitted(self.requests[index], max_model_len) for index in indices], gaps


def random_arrivals() -> Iterator[float]:
    """For requests that have no times: a Poisson process, the same every time."""
    random, time = np.random.RandomState(0), 0.0
    while True:
        yield (time := time + random.exponential())


def _checked(request: TraceRequest) -> TraceRequest:
    """Data frames give lengths as floats, and gaps as NaN. A plain request is not copied, as there may be millions."""
    try:
        time, given, ids = float(request.time), request[1:4], tuple(request.prefix_ids)
        prompt, output, cached = lengths = tuple(map(int, given))
        if math.isfinite(time) and lengths == given and min(lengths) >= 0:
            plain = time, prompt, output, cached, ids
            return request if all(map(operator.is_, plain, request)) else TraceRequest(*plain)
    except (AttributeError, TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"the trace has {request!r:.150}; give each request a finite time and whole lengths from 0 up")


def _fitted(request: TraceRequest, max_model_len: int) -> TraceRequest:
    """The prompt gives way first, down to half of the model's length."""
    prompt = max(
        1, min(request.prompt_length, max(max_model_len - request.output_length, max_model_len // 2), max_model_len - 1)
    )
    return request._replace(
        prompt_length=prompt, output_length=max(1, min(request.output_length, max_model_len - prompt))
    )
