"""Work that is compiled but not launched. It is run anyway, for its shapes, and then undone."""

import weakref

import torch

from .refusal import refuse
from .tensors import Allocation


class DryRun:
    def __init__(self, name: str) -> None:
        self._name = name
        self._produced: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._overwritten: dict[Allocation, torch.UntypedStorage] = {}
        _active.append(self)

    def end(self) -> None:
        _active.remove(self)
        for allocation, contents in self._overwritten.items():
            allocation.host.copy_(contents)
        for allocation in self._produced:
            allocation.unreadable = f"a {self._name} result"


_active: list[DryRun] = []


def before_read(allocation: Allocation) -> None:
    if allocation.unreadable and not _active:
        refuse(7, f"reading {allocation.unreadable}")


def before_download(allocation: Allocation) -> None:
    before_read(allocation)
    for run in _active:
        if allocation in run._produced or allocation in run._overwritten:
            refuse(7, f"reading a {run._name} result")


def before_write(allocation: Allocation) -> None:
    for run in _active:
        if allocation not in run._produced and allocation not in run._overwritten:
            run._overwritten[allocation] = allocation.host.clone()


def after_allocation(allocation: Allocation) -> None:
    for run in _active:
        run._produced.add(allocation)
