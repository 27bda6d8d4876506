"""Attention in plain torch with static shapes, in the form that suits Gaudi."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from graphs import Bucket
from graphs.bucket import Ints
from hpu_runtime.attention.backend import (
    AttentionBackend,
    AttentionBuilder,
    AttentionImpl,
    Caches,
    PassAttention,
    Requests,
)
from hpu_runtime.attention.metadata import HPUAttentionMetadataV1
from hpu_runtime.attention.parts import BLOCK_FACTORS, MASKED_ATTENTION
from hpu_runtime.core.arrays import padded
from hpu_runtime.core.cache_spec import SPARE, AttentionSpec
from hpu_runtime.platforms.kernels import Kernels

# A tile of prompt queries has at most this many scores, and this many tokens.
_TILE_SCORES = 2**28
_TILE_TOKENS = 1024
# Small enough that a dot product of two such vectors is finite in float32.
_LARGEST_VALUE = 2.0**50


class HPUAttentionBuilder(AttentionBuilder[HPUAttentionMetadataV1]):
    @property
    def block_span(self) -> int | None:
        return self.spec.block_span

    def prefill_arrays(self, prompts: Requests, bucket: Bucket) -> dict[str, Ints]:
        edges = np.concatenate(([0], np.cumsum(prompts.counts)))
        return {
            "query_start_loc": padded(edges, bucket.prompts + 1, edges[-1]),
            "context_lens_tensor": padded(prompts.starts, bucket.prompts),
            **self._list_blocks(prompts, prompts.starts, bucket.prompts, bucket.context_blocks),
        }

    def decode_arrays(self, rows: Requests, bucket: Bucket) -> dict[str, Ints]:
        return self._list_blocks(rows, rows.starts + 1, bucket.decode_rows, bucket.decode_blocks)

    def _list_blocks(self, requests: Requests, cached: Ints, sequences: int, capacity: int) -> dict[str, Ints]:
        size = self.spec.block_size
        if self.block_span is not None:
            capacity = min(capacity, sequences * self.block_span)
        first = self.spec.first_visible(requests.starts) // size
        counts = (cached + size - 1) // size - first
        ends = counts.cumsum()
        listed = int(ends[-1]) if len(ends) else 0
        # This runs for every block of every decode step, so it makes few passes, in int32 and in place.
        arrays = np.empty((4, capacity), np.int32)
        arrays[:, listed:] = [[SPARE], [sequences], [1], [0]]
        blocks, groups, usage, positions = arrays[:, :listed]
        groups[:] = np.arange(len(counts), dtype=np.int32).repeat(counts)
        shifts = first + counts - ends
        entries = (requests.rows * requests.block_table.shape[1] + shifts).repeat(counts)
        entries += np.arange(listed)
        requests.block_table.take(entries, out=blocks, mode="wrap")  # the default mode copies
        np.add(
            (shifts * size).astype(np.int32).repeat(counts),
            np.arange(0, listed * size, size, dtype=np.int32),
            out=positions,
        )
        usage[:] = size
        usage[ends[counts > 0] - 1] = (cached[counts > 0] - 1) % size + 1
        return dict(zip(("block_list", "block_groups", "block_usage", "block_positions"), arrays, strict=True))

    def prefill_metadata(self, tensors: Mapping[str, Tensor]) -> HPUAttentionMetadataV1:
        return HPUAttentionMetadataV1.make_prefill_metadata(
            block_size=self.spec.block_size, dtype=self.dtype, window=self.spec.window, **tensors
        )

    def decode_metadata(self, tensors: Mapping[str, Tensor]) -> HPUAttentionMetadataV1:
        return HPUAttentionMetadataV1.make_decode_metadata(
            block_size=self.spec.block_size, dtype=self.dtype, window=self.spec.window, **tensors
        )


class HPUAttentionImpl(AttentionImpl[HPUAttentionMetadataV1]):
    def __init__(self, spec: AttentionSpec, scale: float, kernels: Kernels) -> None:
        super().__init__(spec, scale, kernels)
        heads = replace(spec, window=None)
        self._masked_attention = kernels.choose(MASKED_ATTENTION, heads)
        self._block_factors = kernels.choose(BLOCK_FACTORS, heads)

    def write(self, key: Tensor, value: Tensor, caches: Caches, slots: Tensor) -> tuple[Tensor, Tensor]:
        key, value = _bounded(key), _bounded(value)
        caches[0].index_copy_(0, slots, key)
        caches[1].index_copy_(0, slots, value)
        return key, value

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Caches, pass_: PassAttention[HPUAttentionMetadataV1]
    ) -> Tensor:
        query = _bounded(query)
        split = pass_.prompt_tokens
        halves = []
        if pass_.prefill is not None:
            halves.append(self._prefill(query[:split], key[:split], value[:split], caches, pass_.prefill))
        if pass_.decode is not None:
            halves.append(self._decode(query[split:], caches, pass_.decode))
        return halves[0] if len(halves) == 1 else torch.cat(halves)

    def _prefill(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Caches, meta: HPUAttentionMetadataV1
    ) -> Tensor:
        tokens = query.shape[0]
        if meta.num_blocks():
            key, value = (
                torch.cat((self._fetch(cache, meta).flatten(0, 1), new))
                for cache, new in zip(caches, (key, value), strict=True)
            )
        context = key.shape[0] - tokens
        tile = min(_TILE_TOKENS, max(16, _TILE_SCORES // (self.spec.num_heads * key.shape[0]) // 16 * 16))
        tiles = []
        for start in range(0, tokens, tile):
            stop = min(start + tile, tokens)
            seen = slice(context + stop)
            tiles.append(
                self._masked_attention(
                    query[start:stop], key[seen], value[seen], meta.prompt_bias(start, stop), self.scale
                )
            )
        return torch.cat(tiles)

    def _decode(self, query: Tensor, caches: Caches, meta: HPUAttentionMetadataV1) -> Tensor:
        """Attend within each listed block, then weigh the blocks of each row against one another."""
        assert meta.block_mapping is not None and meta.attn_bias is not None
        blocks, kv_heads, size = meta.num_blocks(), self.spec.num_kv_heads, self.spec.head_dim
        keys, values = (self._fetch(cache, meta).transpose(1, 2).flatten(0, 1) for cache in caches)
        queries = (meta.block_mapping @ query.flatten(1)).view(blocks * kv_heads, -1, size)
        scores = self.platform.matmul_float32(queries, keys.transpose(1, 2)).unflatten(0, (blocks, kv_heads))
        scores = scores * self.scale + meta.attn_bias[:, None, None, :]
        maxima = scores.amax(-1, keepdim=True)
        weights = (scores - maxima).exp()
        sums = weights.sum(-1, keepdim=True)
        attended = torch.bmm((weights / sums).to(query.dtype).flatten(0, 1), values)
        shares = self._block_factors(maxima, sums, meta.block_groups, meta.block_mapping) * sums
        attended = (attended * shares.flatten(0, 1)).to(query.dtype)
        return (meta.block_mapping.transpose(0, 1) @ attended.view(blocks, -1)).view(query.shape)

    def _fetch(self, cache: Tensor, meta: HPUAttentionMetadataV1) -> Tensor:
        return cache.unflatten(0, (-1, meta.block_size)).index_select(0, meta.block_list)


def _bounded(x: Tensor) -> Tensor:
    """Requests meet in matmuls, where 0 x inf is NaN, so nothing infinite may enter one."""
    limit = min(_LARGEST_VALUE, torch.finfo(x.dtype).max / 2)
    return x.nan_to_num().clamp(-limit, limit)


class HPUAttentionBackendV1(AttentionBackend):
    """The Gaudi form of attention, which runs on every platform."""

    name = "HPU_ATTN_V1"
    impl = HPUAttentionImpl
    builder = HPUAttentionBuilder
    metadata = HPUAttentionMetadataV1
