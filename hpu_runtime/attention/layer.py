"""The attention layer, which holds its own cache."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hpu_runtime.attention.backend import AttentionBackend
from hpu_runtime.core.cache_spec import AttentionSpec
from hpu_runtime.layers.context import BuildContext, CachingLayer, MetadataBuilder
from hpu_runtime.platforms.kernels import (
    Implementation,
    Kernels,
    Operation,
    cpu_objection,
    hpu_objection,
    triton_objection,
)

_LARGEST_TRITON_HEAD = 256


def _triton_objection(kernels: Kernels, spec: AttentionSpec) -> str | None:
    if spec.head_dim > _LARGEST_TRITON_HEAD:
        return f"needs heads of at most {_LARGEST_TRITON_HEAD}"
    return triton_objection(kernels)


ATTENTION: Operation[type[AttentionBackend]] = Operation(
    "attention",
    {
        "hpu": Implementation("hpu_runtime.attention.static:HPUAttentionBackendV1", hpu_objection),
        "triton": Implementation("hpu_runtime.attention.triton_backend:TritonAttentionBackend", _triton_objection),
        "ragged": Implementation("hpu_runtime.attention.cpu_backend:CpuAttentionBackend", cpu_objection),
        "static": Implementation("hpu_runtime.attention.static:HPUAttentionBackendV1"),
    },
)


class Attention(CachingLayer):
    """Attention over the paged cache, in the form that `spec` describes."""

    spec: AttentionSpec
    key_cache: Tensor
    value_cache: Tensor

    def __init__(self, context: BuildContext, spec: AttentionSpec, scale: float | None = None) -> None:
        super().__init__()
        self._context = context
        self.spec = spec
        self._group = spec.group
        self._backend = context.kernels.choose(ATTENTION, spec)
        self._impl = self._backend.get_impl_cls()(spec, scale or spec.head_dim**-0.5, context.kernels)

    def builder(self) -> MetadataBuilder:
        return self._backend.get_builder_cls()(self.spec, self._context.dtype, self._context.kernels.platform)

    def allocate(self, size: int) -> None:
        shape = (size * self.spec.block_size, self.spec.num_kv_heads, self.spec.head_dim)
        # Two allocations: Gaudi's compiler loses in-place writes to views of a shared one.
        self.key_cache = self._context.kernels.platform.zeros(shape, self._context.dtype)
        self.value_cache = self._context.kernels.platform.zeros(shape, self._context.dtype)

    @property
    def caches(self) -> tuple[Tensor, Tensor]:
        return self.key_cache, self.value_cache

    def forward(self, query: Tensor, key: Tensor, value: Tensor, metadata: Mapping[str, Any]) -> Tensor:
        pass_ = metadata[self._group]
        # All writes come first: a prompt may read what its neighbour in the pass writes.
        key, value = self._impl.write(key, value, self.caches, pass_.slot_mapping)
        return self._impl.attend(query, key, value, self.caches, pass_)
