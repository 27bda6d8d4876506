"""Shorthands for tests that run in a worker. The double's modules exist only there, so they are imported on use."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import torch


def sdk(module: str) -> ModuleType:
    return importlib.import_module(f"habana_frameworks.torch.{module}")


def double() -> ModuleType:
    return importlib.import_module("gaudi_double")


def hpu(values: object, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.as_tensor(values, dtype=dtype).to("hpu")


def ones(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return hpu(torch.ones(shape), dtype)


def compiled(function: Callable, **options: bool) -> Callable:
    return torch.compile(function, backend="hpu_backend", fullgraph=True, dynamic=False, options=options)


def variables(**values: str):
    return mock.patch.dict(os.environ, values)


@contextmanager
def capture(dry_run: bool = False) -> Iterator:
    graph = torch.hpu.HPUGraph()
    graph.capture_begin(dry_run)
    try:
        yield graph
    finally:
        graph.capture_end()


def as_graph(function: Callable[[], None]) -> Callable[[], None]:
    """Build `function` as the mode's kind of static graph, which runs it once."""
    if sdk("utils.internal").is_lazy():
        with capture() as graph:
            function()
        return graph.replay
    region = compiled(function)
    region()
    return region


@contextmanager
def planted(name: str, kind: str) -> Iterator[None]:
    double().set_fault(name, kind)
    try:
        yield
    finally:
        double().set_fault(name, None)
