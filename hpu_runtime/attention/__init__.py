"""Paged attention over packed prompts and decode rows, with every shape fixed by a bucket."""

from hpu_runtime.attention.backend import AttentionBackend, Expansion, PassAttention
from hpu_runtime.attention.layer import Attention
from hpu_runtime.attention.metadata import HPUAttentionMetadataV1
from hpu_runtime.attention.static import HPUAttentionBackendV1
from hpu_runtime.core.cache_spec import AttentionSpec

__all__ = [
    "Attention",
    "AttentionBackend",
    "AttentionSpec",
    "Expansion",
    "HPUAttentionBackendV1",
    "HPUAttentionMetadataV1",
    "PassAttention",
]
