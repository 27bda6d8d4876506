"""A traced graph, rewritten to run directly on the host twins of its inputs."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from . import card, dry_run, faults, fused, recipes, tensors
from .kernels import kernel_for
from .record import counts
from .refusal import require
from .tensors import allocation_of, tensors_in

aten = torch.ops.aten
_ALIASED_CACHE = "index_copy_ into a cache that is part of a larger buffer"


def is_view_node(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view_node(node.args[0])
    return isinstance(node.target, OpOverload) and node.target.is_view


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == "hpu"


def _is_static(value: object) -> bool:
    return isinstance(value, Tensor) and all(isinstance(size, int) for size in (*value.shape, *value.stride()))


def _write_back(node: Node) -> Node | None:
    """Return the `copy_` through which the graph mutates this input, if it does."""
    return next((user for user in node.users if user.target is aten.copy_.default and user.args[0] is node), None)


class CompiledGraph:
    _boxed_call = True

    def __init__(self, module: GraphModule, index_copy_in_place: bool) -> None:
        graph = module.graph
        inputs = graph.find_nodes(op="placeholder")
        # Nodes are numbered, because their names follow the user's variables and the recipe does not.
        number = {node: f"%{place}" for place, node in enumerate(graph.nodes)}
        self._description = "; ".join(
            f"{node.target} {torch.fx.node.map_arg((node.args, node.kwargs), number.get)}"
            for node in graph.nodes
            if node.op != "placeholder"
        )
        self._launched_with: set[tuple] = set()
        self._mutated = [place for place, node in enumerate(inputs) if _write_back(node)]
        self._returns_device = [
            isinstance(node, Node) and _is_on_device(node.meta.get("val")) for node in graph.output_node().args[0]
        ]
        caches = self._find_caches(module, index_copy_in_place)
        self._caches = [place for place, node in enumerate(inputs) if node in caches]
        self._workspace = _largest_result(module)
        _move_to_host(module)
        self._forward = module.forward

    @staticmethod
    def _find_caches(module: GraphModule, in_place: bool) -> set[Node]:
        """Return the inputs that `index_copy_` writes, and restore that op where the bridge would."""
        caches = set()
        returned = module.graph.output_node().all_input_nodes
        for node in module.graph.find_nodes(op="call_function", target=aten.index_copy.default):
            table = root = node.args[0]
            while is_view_node(root):
                root = root.args[0]
            write_back = _write_back(root) if root.op == "placeholder" else None
            if write_back is None:
                continue
            require(table.meta["val"].numel() == root.meta["val"].numel(), 10, _ALIASED_CACHE)
            caches.add(root)
            if (
                in_place
                and table is root
                and len(root.users) == 2
                and write_back.args[1] is node
                and node not in returned
            ):
                node.target = aten.index_copy_.default
                write_back.replace_all_uses_with(node)
                module.graph.erase_node(write_back)
            else:
                counts.table_copies.append(f"{root.meta['val'].dtype}{tuple(root.meta['val'].shape)}")
        return caches

    def __call__(self, inputs: list) -> list:
        card.acquire()
        shapes = tuple((value.dtype, value.shape) if isinstance(value, Tensor) else value for value in inputs)
        if shapes not in self._launched_with:
            recipes.build(f"{shapes} {self._description}")
            self._launched_with.add(shapes)
        storages = self._check_access(inputs)
        faults.count_launch()
        card.memory.take(self._workspace)
        card.memory.give_back(self._workspace)
        with torch.inference_mode(), fused.inside_recipe():
            twins = [tensors.on_host(value) if _is_on_device(value) else value for value in inputs]
            results = self._forward(*twins)
            computed = [host for host in tensors_in(results) if host.untyped_storage()._cdata not in storages]
            faults.spoil_if_planted("replay", computed + [twins[place] for place in self._mutated])
        inputs.clear()
        returned = zip(results, self._returns_device, strict=True)
        return [_to_device(result, storages) if to_device else result for result, to_device in returned]

    def _check_access(self, inputs: list) -> dict[int, torch.UntypedStorage]:
        """Return the inputs' device storages, by the identity of their host storages."""
        storages = [value.untyped_storage() for value in inputs if _is_on_device(value)]
        for storage in storages:
            dry_run.before_read(storage.allocation)
        for place in self._mutated:
            dry_run.before_write(allocation_of(inputs[place]))
        for place in self._caches:
            require(tensors.fills_its_storage(inputs[place]), 10, _ALIASED_CACHE)
        return {storage.allocation.host._cdata: storage for storage in storages}


def _to_device(host: Tensor, storages: dict[int, torch.UntypedStorage]) -> Tensor:
    """Wrap a result so that it shares a device storage with whatever it aliases."""
    key = host.untyped_storage()._cdata
    if key not in storages:
        storages[key] = tensors.allocate(host)
        dry_run.after_allocation(storages[key].allocation)
    return tensors.on_device(host, storages[key])


def _largest_result(module: GraphModule) -> int:
    """A floor on the recipe's workspace, so that a memory probe sees larger buckets need more."""
    ops = [node for node in module.graph.nodes if isinstance(node.target, OpOverload)]
    values = [node.meta.get("val") for node in ops if not (node.target.is_view or node.target._schema.is_mutable)]
    return max((value.numel() * value.element_size() for value in values if _is_static(value)), default=0)


def _move_to_host(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op == "get_attr" and _is_on_device(constant := getattr(module, node.target)):
            with torch.utils._python_dispatch._disable_current_modes():
                setattr(module, node.target, tensors.on_host(constant))
        if isinstance(node.target, OpOverload) and not node.target.is_view:
            if "device" in node.kwargs:
                card.require_own(node.kwargs["device"])
                node.update_kwarg("device", torch.device("cpu"))
            node.target = _with_traced_layout(kernel_for(node.target), node.meta.get("val"))
    module.recompile()


def _with_traced_layout(kernel: Callable, traced: object) -> Callable:
    """Later views were traced against these strides, and may fail on any others."""
    if not _is_static(traced) or traced.is_contiguous():
        return kernel
    shape, strides = traced.shape, traced.stride()

    def strided(*args, **kwargs):
        result = kernel(*args, **kwargs)
        if result.stride() == strides:
            return result
        return torch.empty_strided(shape, strides, dtype=result.dtype, device="cpu").copy_(result)

    return strided
