"""Paged attention over packed prompts and decode rows, with every shape fixed by a bucket."""

from hpu_runtime.attention.backend import AttentionBackend, PassAttention
from hpu_runtime.attention.layer import Attention
from hpu_runtime.attention.metadata import HPUAttentionMetadataV1
from hpu_runtime.attention.static import HPUAttentionBackendV1

__all__ = ["Attention", "AttentionBackend", "HPUAttentionBackendV1", "HPUAttentionMetadataV1", "PassAttention"]
