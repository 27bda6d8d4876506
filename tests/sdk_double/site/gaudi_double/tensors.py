"""Plain tensors on a real `hpu` device, whose bytes live in host memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import card

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset


class Allocation:
    """The card's memory behind one storage. It hangs on the storage object, and so lives as long as any view."""

    size = 0

    def __init__(self, host: Tensor) -> None:
        self.host = host.untyped_storage()
        card.memory.take(self.host.nbytes())
        self.size = self.host.nbytes()
        self.shape = host.shape  # A tensor of any other shape or layout is a view.
        self.strides = _unusual_strides(host)
        self.unreadable: str | None = None  # Why the contents would be garbage on a card.

    def __del__(self, give_back=card.memory.give_back) -> None:  # Bound early, for interpreter shutdown.
        give_back(self.size)


class _Shell(Tensor):
    """Only a subclass can be made without an allocator; `_blank` strips it at once."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


def _blank(dtype: torch.dtype) -> Tensor:
    shell = Tensor._make_wrapper_subclass(_Shell, (0,), dtype=dtype, device=card.DEVICE)
    with torch._C._DisableTorchDispatch():
        return Tensor._make_subclass(Tensor, shell)


def allocate(host: Tensor) -> torch.UntypedStorage:
    allocation = Allocation(host)
    storage = torch._C._construct_storage_from_data_pointer(allocation.host.data_ptr(), card.DEVICE, allocation.size)
    storage.allocation = allocation
    return storage


def point_at(tensor: Tensor, storage: torch.UntypedStorage, host: Tensor) -> Tensor:
    _set_storage.redispatch(CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def on_device(host: Tensor, storage: torch.UntypedStorage | None = None) -> Tensor:
    """Return a device tensor that shares the bytes of `host`, in a new allocation unless given one."""
    return point_at(_blank(host.dtype), allocate(host) if storage is None else storage, host)


def allocation_of(tensor: Tensor) -> Allocation:
    return tensor.untyped_storage().allocation


def on_host(tensor: Tensor) -> Tensor:
    """Return a host tensor that shares the bytes of a device tensor."""
    blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return blank.set_(allocation_of(tensor).host, tensor.storage_offset(), tensor.shape, tensor.stride())


def fills_its_storage(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


def is_view(tensor: Tensor) -> bool:
    """Unlike `Tensor._is_view`, this also works in inference mode."""
    return tensor.shape != allocation_of(tensor).shape or _unusual_strides(tensor) != allocation_of(tensor).strides


def _unusual_strides(tensor: Tensor) -> tuple[int, ...] | None:
    return None if tensor.is_contiguous() else tensor.stride()


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def fill_with_garbage(host: Tensor) -> Tensor:
    """Make memory that nothing wrote show: as NaN, or as an index that is out of every range."""
    if host.dtype == torch.bool:
        return host.fill_(True)
    return host.fill_(torch.nan if host.is_floating_point() else min(torch.iinfo(host.dtype).max, 2**30))
