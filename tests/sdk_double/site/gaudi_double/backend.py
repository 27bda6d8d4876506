"""`hpu_backend`: traces to aten ops as the bridge does, and judges each node by the bridge's registry."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from . import registry, warmup
from .compiled import CompiledGraph, is_view_node
from .record import counts
from .refusal import refuse, require
from .settings import data_file, flag, is_lazy
from .tensors import tensors_in

_OPTIONS = {
    "force_static_compile": False,
    "use_eager_fallback": True,
    "keep_input_mutations": True,
    "use_inplace_index_copy": True,
    "use_inplace_allreduce": True,
    "enable_allreduce_graph_split": True,
    "inference": True,
}


@cache
def _decompositions() -> dict:
    names = (name.split(".") for name in data_file("bridge-ops.json")["decomposed"])
    return get_decompositions([getattr(getattr(torch.ops.aten, packet), overload) for packet, overload in names])


def hpu_backend(graph: GraphModule, example_inputs: list, options: dict | None = None) -> Callable:
    require(not is_lazy(), 3, "torch.compile does not work in lazy mode")
    if unknown := sorted(set(options or {}) - set(_OPTIONS)):
        refuse(1, f"hpu_backend has no option {unknown[0]}")
    options = {**_OPTIONS, "use_eager_fallback": flag("PT_HPU_USE_EAGER_FALLBACK", True), **(options or {})}
    warmup.allow_new("Dynamo trace")
    counts.traces += 1
    return aot_autograd(
        fw_compiler=partial(_compile, options),
        decompositions=_decompositions(),
        keep_inference_input_mutations=options["keep_input_mutations"],
    )(graph, example_inputs)


def _compile(options: dict, graph: GraphModule, example_inputs: list) -> Callable:
    splits = [reason for node in graph.graph.nodes if (reason := _judge(node))]
    counts.splits += splits
    if not options["use_eager_fallback"]:
        # The bridge makes a returned view outside the recipe. That splits nothing, but this option forbids it too.
        results = graph.graph.output_node().all_input_nodes
        splits += [f"{node.target}: the graph returns this view" for node in results if is_view_node(node)]
        if splits:
            raise AssertionError(f"use_eager_fallback is off, but these would run eagerly: {'; '.join(splits)}")
    return CompiledGraph(graph, options["use_inplace_index_copy"])


def _judge(node: Node) -> str | None:
    """Record the node's op and dtype, and return why it would split the graph, if it would."""
    op, result = node.target, node.meta.get("val")
    if not isinstance(op, OpOverload) or op.name().startswith(("aten::sym_", "aten::_assert")):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    if all(tensor.device.type != "hpu" for tensor in tensors_in((args, result))):
        return None
    counts.compiled_ops[f"{op.namespace}.{registry.family_of(op)}"].add(registry.working_dtype(op, args, result))
    reason = registry.why_graph_splits(op, args, kwargs, result)
    return reason and f"{op}: {reason}"
