"""Streams and events. All work runs in the order it was issued, so only what the host waits for matters."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gaudi_double import card, recipes, transfers
from gaudi_double.refusal import require, typed

from ._device import Device


class Event:
    @typed
    def __init__(self, enable_timing: bool = False) -> None:
        self._timed = enable_timing
        self._position = 0
        self._time: float | None = None

    def record(self, stream=None) -> None:
        self.wait(stream)
        self._position, self._time = transfers.position(), time.perf_counter()

    def wait(self, stream=None) -> None:
        require(isinstance(stream, Stream | None), 1, "an event takes a Stream")
        recipes.flush()

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        transfers.wait(self._position)

    def elapsed_time(self, end_event) -> float:
        timed = all(event._timed and event._time is not None for event in (self, end_event))
        require(timed, 1, "elapsed_time needs two recorded events with enable_timing")
        return (end_event._time - self._time) * 1e3


class Stream:
    @typed
    def __init__(self, device: Device = None, priority: int = 0) -> None:
        card.require_own(device)

    @typed
    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream) -> None:
        self.wait_event(stream.record_event())

    @typed
    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        transfers.wait()


_DEFAULT = _current = Stream()


@typed
def default_stream(device: Device = None) -> Stream:
    card.require_own(device)
    return _DEFAULT


@typed
def current_stream(device: Device = None) -> Stream:
    card.require_own(device)
    return _current


@typed
def set_stream(stream: Stream | None) -> None:
    global _current
    _current = stream or _current


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    previous = _current
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(previous)
