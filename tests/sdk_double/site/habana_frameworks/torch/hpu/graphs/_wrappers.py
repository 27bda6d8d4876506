"""Caches of graphs, keyed by a call's arguments."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from gaudi_double.refusal import require
from gaudi_double.settings import is_lazy
from gaudi_double.tensors import allocation_of, on_device, on_host
from torch.utils._pytree import tree_map_only

from ._graph import HPUGraph, graph


def _leaves(value: object) -> Iterator[object]:
    """Walk the containers that the SDK walks."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor)]


def _key(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype
    hidden = _tensors(dict(getattr(leaf, "__dict__", {})))
    require(not hidden, 8, f"the tensors inside a {type(leaf).__name__} argument would never be refreshed")
    return leaf


def input_hash(obj: object) -> int:
    return hash(tuple(map(_key, _leaves(obj))))


class _CachedGraph:
    def __init__(self, func: Callable, args: tuple, kwargs: dict, kept: list | None, dry_run: bool) -> None:
        self._graph, self._inputs, self._rebinds = HPUGraph(), _tensors((args, kwargs)), kept is not None
        self._handed_out: list[torch.Tensor] = []
        with graph(self._graph, dry_run=dry_run):
            self._outputs = func(*args, **kwargs)
        if self._rebinds:
            self._graph.mark_user_outputs(_tensors((self._outputs, kept)))
        if dry_run:
            self._graph.replay()

    def replay(self, inputs: list[torch.Tensor]) -> None:
        if self._rebinds:
            self._graph.replayV2(self._inputs, inputs)
            return
        for static, new in zip(self._inputs, inputs, strict=True):
            static.copy_(new)
        self._graph.replay()

    def outputs(self) -> object:
        """The SDK returns the same tensors each time. Copies let a read of an earlier call's be caught."""
        for stale in self._handed_out:
            allocation_of(stale).unreadable = "an output that a later replay overwrote"
        outputs = tree_map_only(torch.Tensor, lambda tensor: on_device(on_host(tensor).clone()), self._outputs)
        self._handed_out = [
            new for new, old in zip(_tensors(outputs), _tensors(self._outputs), strict=True) if new is not old
        ]
        return outputs


def wrap_in_hpu_graph_func(
    func,
    asynchronous=False,
    disable_tensor_cache=False,
    dry_run=None,
    max_graphs=None,
    free_inplace=True,
    verbose=False,
    log_frequency=100,
):
    require(is_lazy(), 2, "HPU Graphs exist only in lazy mode")
    graphs: dict[int, _CachedGraph] = {}

    def call(*args, bypass_hpu_graphs=False, warmup_mode=False, cache_tensors_list=(), **kwargs):
        key = None if bypass_hpu_graphs else input_hash((args, kwargs))
        if key is None or (key not in graphs and len(graphs) == max_graphs):
            return func(*args, **kwargs)
        if key not in graphs:
            kept = list(cache_tensors_list) if disable_tensor_cache else None
            graphs[key] = _CachedGraph(func, args, kwargs, kept, disable_tensor_cache if dry_run is None else dry_run)
        elif not warmup_mode:
            graphs[key].replay(_tensors((args, kwargs)))
        return graphs[key].outputs()

    return call


def wrap_in_hpu_graph(
    module,
    asynchronous=False,
    disable_tensor_cache=False,
    dry_run=None,
    max_graphs=None,
    free_inplace=True,
    verbose=False,
    log_frequency=100,
):
    module.forward = wrap_in_hpu_graph_func(module.forward, asynchronous, disable_tensor_cache, dry_run, max_graphs)
    return module
