"""How attention's heads are shared among the ranks."""

from dataclasses import replace
from typing import NamedTuple

from hpu_runtime.core.cache_spec import AttentionSpec
from hpu_runtime.core.piece import length
from hpu_runtime.platforms.ranks import Ranks


class OwnHeads(NamedTuple):
    queries: slice
    keys: slice  # with fewer key heads than ranks, several ranks keep the same one
    spec: AttentionSpec

    @classmethod
    def of(cls, spec: AttentionSpec, ranks: Ranks) -> "OwnHeads":
        queries = ranks.share(spec.num_heads, "attention heads")
        keys = ranks.share(spec.num_kv_heads, "key-value heads", repeatable=True)
        places = (queries.start, spec.num_heads) if spec.alibi else None
        return cls(
            queries, keys, replace(spec, num_heads=length(queries), num_kv_heads=length(keys), alibi_heads=places)
        )
