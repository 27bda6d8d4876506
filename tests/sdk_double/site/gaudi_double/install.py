"""Registers the `hpu` device with torch, for the life of the process."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import torch
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend

from . import eager, fused, registry
from .refusal import refuse, require
from .settings import is_lazy, settings
from .tensors import CPU_KERNEL, allocation_of, fills_its_storage

aten = torch.ops.aten
_METADATA_ONLY = [
    *(aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor),
]
# torch builds these from `empty` and `copy_`, which is where transfers and allocations are seen.
_BUILT_BY_TORCH = ("_to_copy", "_unsafe_view", "copy", "full_like", "lift_fresh_copy")
_libraries = []  # A library takes its registrations with it when collected.


def install(device_module: ModuleType) -> None:
    is_lazy()  # Fixes the mode.
    ctypes.CDLL(settings.device_guard)
    torch._register_device_module("hpu", device_module)
    _register_builtin()
    _register_fused()
    _guard_compilers()
    _print_from_host()
    # After a graph break, Dynamo would otherwise trace the kernels themselves.
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    for kernel in (eager.run, eager.copy, _run_by_name, _unsafe_view, _on_metadata):
        eval_frame.set_code_exec_strategy(kernel.__code__, skip)


@cache
def _overload(name: str) -> OpOverload:
    namespace, _, short_name = name.partition("::")
    packet, _, overload = short_name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _on_metadata(op: OpOverload, /, *args, **kwargs):
    return op.redispatch(CPU_KERNEL, *args, **kwargs)


def _unsafe_view(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """`matmul` and `reshape` end in this, and what they return is a tensor in its own right."""
    result = _on_metadata(aten.view.default, tensor, shape)
    if fills_its_storage(result):
        allocation_of(result).shape = result.shape
    return result


def _run_by_name(name: str, /, *args, **kwargs):
    return eager.run(_overload(name), *args, **kwargs)


def _needs_kernel(name: str) -> bool:
    """Whether the op reaches the card whole, as a kernel or a CPU fallback, and not as torch's parts of it."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    family = registry.family(name)
    if family in _BUILT_BY_TORCH:
        return False
    if has_kernel("CPU") or name == "aten::one_hot":
        return True
    if family not in registry.ON_DEVICE:
        return False
    is_composed = has_kernel("CompositeExplicitAutograd") or has_kernel("CompositeExplicitAutogradNonFunctional")
    return is_composed and not _overload(name).is_view and torch.Tag.inplace_view not in _overload(name).tags


def _register_builtin() -> None:
    """Registers op by op, since a backend fallback written in Python fails while a dispatch mode is active."""
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d")}
    _libraries.extend(libraries.values())
    special = {
        "aten::copy_": eager.copy,
        "aten::_unsafe_view": _unsafe_view,
        "aten::_fused_sdp_choice": lambda *_, **__: int(SDPBackend.MATH),  # As the bridge chooses.
        **{op.name(): partial(_on_metadata, op) for op in _METADATA_ONLY},
    }
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short_name = name.partition("::")
        if namespace in libraries and (name in special or _needs_kernel(name)):
            libraries[namespace].impl(short_name, special.get(name, partial(_run_by_name, name)), "HPU")


def _register_fused() -> None:
    library = torch.library.Library("hpu", "DEF")
    _libraries.append(library)
    for schema in fused.schemas():
        library.define(schema)
        op = _overload("hpu::" + schema.partition("(")[0])
        library.impl(op, partial(eager.run, op), "HPU")
        library.impl(op, lambda *_, **__: refuse(9, "a fused op got a host tensor"), "CPU")
        torch.library.register_fake(op, partial(fused.fake, op), lib=library)


def _guard_compilers() -> None:
    def guarded(compile_graph: Callable, is_inductor: bool) -> Callable:
        def call(self, graph, inputs, **kwargs):
            if any(isinstance(value, torch.Tensor) and value.device.type == "hpu" for value in inputs):
                require(not is_lazy(), 3, "torch.compile does not work in lazy mode")
                require(not is_inductor, 3, "Inductor does not work on a Gaudi")
            return compile_graph(self, graph, inputs, **kwargs)

        return call

    for wrapper in (torch._TorchCompileWrapper, torch._TorchCompileInductorWrapper):
        wrapper.__call__ = guarded(wrapper.__call__, wrapper is torch._TorchCompileInductorWrapper)


def _print_from_host() -> None:
    """torch formats numbers in float64 on the tensor's own device, which the double refuses."""
    format_values = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = lambda tensor, indent: format_values(tensor.cpu(), indent)
