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
    """Causal attention over the paged cache. A `window` of W sees the token itself and the W - 1 before it."""

    key_cache: Tensor
    value_cache: Tensor

    def __init__(
        self,
        context: BuildContext,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        scale: float | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        if window is not None and window >= context.max_model_len:
            window = None
        self._context = context
        self._spec = AttentionSpec(num_heads, num_kv_heads, head_dim, context.block_size, window)
        self._backend = context.kernels.choose(ATTENTION, self._spec)
        self._impl = self._backend.get_impl_cls()(self._spec, scale or head_dim**-0.5, context.kernels)
        self.group = self._spec.group
        self.block_bytes = 2 * context.block_size * num_kv_heads * head_dim * context.dtype.itemsize

    def builder(self) -> MetadataBuilder:
        return self._backend.get_builder_cls()(self._spec, self._context.dtype, self._context.kernels.platform)

    def allocate(self, num_blocks: int) -> None:
        shape = (num_blocks * self._spec.block_size, self._spec.num_kv_heads, self._spec.head_dim)
        # Two allocations: Gaudi's compiler loses in-place writes to views of a shared one.
        self.key_cache = self._context.kernels.platform.zeros(shape, self._context.dtype)
        self.value_cache = self._context.kernels.platform.zeros(shape, self._context.dtype)

    @property
    def caches(self) -> tuple[Tensor, Tensor]:
        return self.key_cache, self.value_cache

    def forward(self, query: Tensor, key: Tensor, value: Tensor, metadata: Mapping[str, Any]) -> Tensor:
        pass_ = metadata[self.group]
        # All writes come first: a prompt may read what its neighbour in the pass writes.
        key, value = self._impl.write(key, value, self.caches, pass_.slot_mapping)
        return self._impl.attend(query, key, value, self.caches, pass_)
