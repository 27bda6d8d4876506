"""Copies between host and card. Those that do not block stay in flight until something waits for them."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from . import dry_run, recipes, tape
from .indices import forget_cache_check
from .record import counts
from .refusal import refuse, require
from .settings import is_lazy
from .tensors import allocation_of, fill_with_garbage, fills_its_storage, on_host
from .values import check_storable

_METADATA = {Tensor.dim, Tensor.numel, Tensor.size, Tensor.__len__}
_in_flight: deque[tuple[int, Callable[[], None]]] = deque()


class _Arriving(Tensor):
    """The class of a download's destination until the copy is waited for."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func not in _METADATA and func.__name__ != "__get__":
            refuse(9, "the destination of a non-blocking download was touched before a synchronize")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def position() -> int:
    """Return the place in the card's single queue of transfers that an event would mark."""
    return counts.uploads + counts.downloads


def wait(until: int | None = None) -> None:
    tape.forbid_in_capture(6, "the host waits for the card")
    recipes.flush()
    while _in_flight and (until is None or _in_flight[0][0] <= until):
        with torch.inference_mode():
            _in_flight.popleft()[1]()


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(tensor.flatten().contiguous().view(torch.uint8) for tensor in (first, second)))


def _submit_gather(direction: str, tensor: Tensor) -> None:
    """Moving part of a tensor takes a recipe, except for one contiguous run in eager mode."""
    if not tensor.is_contiguous() or (is_lazy() and not fills_its_storage(tensor)):
        recipes.submit(f"{direction} {tensor.dtype}{tuple(tensor.shape)} at {tensor.storage_offset()}")


def upload(destination: Tensor, source: Tensor, non_blocking: bool) -> None:
    tape.check_write(destination)
    _submit_gather("upload", destination)
    sent = source.clone(memory_format=torch.contiguous_format)
    converted = sent.to(destination.dtype)
    check_storable(converted)
    host = on_host(destination).copy_(converted)
    forget_cache_check(host)
    counts.uploads += 1
    if fills_its_storage(destination):
        allocation_of(destination).unreadable = None
    if tape.recording is not None:  # The graph keeps the value, not the host's buffer.
        tape.recording.add(tape.Step(Tensor.copy_, (host, converted), {}, []), [], [(destination, host)], [])
    if non_blocking:
        reason = "the source of a non-blocking upload was changed before a synchronize"
        _in_flight.append((position(), lambda: require(_same_bytes(source, sent), 9, reason)))


def download(destination: Tensor, source: Tensor, non_blocking: bool) -> None:
    tape.forbid_in_capture(6, "a host read")
    dry_run.before_download(allocation_of(source))
    _submit_gather("download", source)
    counts.downloads += 1
    if not non_blocking:
        wait()
        destination.copy_(on_host(source))
        return
    counts.unsafe_downloads += 1
    recipes.flush()
    value = on_host(source).clone()
    garbage = fill_with_garbage(destination).clone()  # Aliases, NumPy's among them, cannot raise but see this.
    original_class, destination.__class__ = type(destination), _Arriving

    def arrive() -> None:
        destination.__class__ = original_class
        untouched = _same_bytes(destination, garbage)
        require(untouched, 9, "the destination of a non-blocking download was written before a synchronize")
        destination.copy_(value)

    _in_flight.append((position(), arrive))
