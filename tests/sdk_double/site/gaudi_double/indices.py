"""Checks on indexed reads and writes. Each takes its op's leading arguments, as host tensors."""

import torch
from torch import Tensor

from .refusal import refuse, require
from .settings import settings


def _in_range(index: Tensor, size: int) -> None:
    if index.numel():
        low, high = (bound.item() for bound in index.aminmax())
        if low < 0 or high >= size:
            refuse(10, f"index {low if low < 0 else high} is outside 0 to {size - 1}")


def _is_cache(table: Tensor) -> bool:
    return table.dim() >= 3 and table.is_floating_point()


def _no_duplicates(index: Tensor, spare: int, dim: int = 0) -> None:
    ordered = torch.atleast_1d(index).sort(dim).values.movedim(dim, 0)
    repeated = ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] >= spare)]
    if repeated.numel():
        refuse(10, f"index {repeated[0].item()} is written twice, and only indices below {spare} are spare")


def _require_finite(values: Tensor) -> None:
    require(values.float().isfinite().all(), 15, "a cache holds values that are not finite")


def _along_dim(table: Tensor, dim: int, index: Tensor, *_, **__) -> None:
    _in_range(index, table.shape[dim] if table.dim() else 1)


def _index_copy(table: Tensor, dim: int, index: Tensor, source: Tensor, **_) -> None:
    _along_dim(table, dim, index)
    paged = table.dim() == 3 and dim == 0
    _no_duplicates(index, settings.block_size if paged else 1)
    if _is_cache(table):
        _require_finite(source)


def _scatter(table: Tensor, dim: int, index: Tensor, source: object, reduce: str | None = None, **_) -> None:
    _along_dim(table, dim, index)
    if isinstance(source, Tensor) and reduce is None:
        _no_duplicates(index, 1, dim)


def _index(table: Tensor, indices: list[Tensor | None], *_, **__) -> None:
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype == torch.bool
        if index is not None and not is_mask:
            _in_range(index, table.shape[dim])
        dim += index.dim() if is_mask else 1


def _index_put(table: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, *_) -> None:
    _index(table, indices)
    if accumulate or any(index is None or index.dtype == torch.bool for index in indices):
        return
    flat, row = 0, 1
    for dim, index in enumerate(indices):
        flat = flat * table.shape[dim] + index.long()
        row *= table.shape[dim] if dim else 1
    _no_duplicates(flat.flatten(), row * (settings.block_size if table.dim() == 3 else 1))


def forget_cache_check(table: Tensor) -> None:
    table.untyped_storage().known_finite = False


def check_cache_once(table: Tensor) -> None:
    """Look at all of a cache once. Until something else writes it, checking what `index_copy_` adds is enough."""
    storage = table.untyped_storage()
    if _is_cache(table) and not getattr(storage, "known_finite", False):
        _require_finite(table)
        storage.known_finite = True


CHECKS = {
    **dict.fromkeys(["gather", "index_add", "index_fill", "index_reduce", "index_select"], _along_dim),
    **dict.fromkeys(["scatter_add", "scatter_reduce"], _along_dim),
    "embedding": lambda table, index, *_: _in_range(index, len(table)),
    "index": _index,
    "index_copy": _index_copy,
    "index_put": _index_put,
    "one_hot": lambda index, classes=-1: _in_range(index, classes if classes >= 0 else 2**31),
    "scatter": _scatter,
    "take": lambda table, index: _in_range(index, table.numel()),
}
