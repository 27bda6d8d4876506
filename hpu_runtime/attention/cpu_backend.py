"""Attention at each request's true length, for the CPU: it captures nothing, so padding would only cost time."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from graphs import Bucket
from graphs.bucket import Ints
from hpu_runtime.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    Caches,
    PassAttention,
    Requests,
    UnpaddedBlocksBuilder,
)
from hpu_runtime.core.arrays import padded

# Decode rows share a call while the longest is within this ratio of the shortest.
_LENGTH_RATIO = 1.4
# Bounds the mask of a prompt on cached context.
_TILE_TOKENS = 512


@dataclass(frozen=True)
class Call:
    """Some requests that attend together: one prompt, or decode rows of like length."""

    tokens: slice
    slots: Tensor  # of each request's keys, joined
    bias: Tensor | None = None  # decode


@dataclass(frozen=True)
class CpuAttentionMetadata:
    calls: list[Call]
    order: Tensor | None = None  # decode: the real rows, shortest first; the calls count in this order


class CpuAttentionBuilder(UnpaddedBlocksBuilder[CpuAttentionMetadata]):
    def prefill_arrays(self, prompts: Requests, bucket: Bucket) -> dict[str, Ints]:
        return self._arrays(prompts, bucket.prompts)

    def decode_arrays(self, rows: Requests, bucket: Bucket) -> dict[str, Ints]:
        return self._arrays(rows, bucket.decode_rows)

    def _arrays(self, requests: Requests, capacity: int) -> dict[str, Ints]:
        """Each request's visible keys, as an interval of the listed blocks' slots."""
        block_list, offsets, origins = self.list_blocks(requests)
        shifts = offsets * self.spec.block_size - origins
        return {
            "counts": padded(requests.counts, capacity),
            "starts": padded(self.spec.first_visible(requests.starts) + shifts, capacity),
            "stops": padded(requests.starts + requests.counts + shifts, capacity),
            "block_list": block_list,
        }

    def prefill_metadata(self, tensors: Mapping[str, Tensor]) -> CpuAttentionMetadata:
        calls, first = [], 0
        for count, start, stop in zip(*(tensors[name].tolist() for name in ("counts", "starts", "stops")), strict=True):
            if not count:
                break
            calls.append(Call(slice(first, first + count), self._slots(tensors, torch.arange(start, stop))))
            first += count
        return CpuAttentionMetadata(calls)

    def decode_metadata(self, tensors: Mapping[str, Tensor]) -> CpuAttentionMetadata:
        lengths, order = (tensors["stops"] - tensors["starts"]).sort()
        lengths, order = lengths[lengths > 0], order[lengths > 0]
        calls, first = [], 0
        while first < len(order):
            end = int(torch.searchsorted(lengths, lengths[first] * _LENGTH_RATIO + 8))
            starts, stops = (tensors[name][order[first:end], None] for name in ("starts", "stops"))
            keys = starts + torch.arange(int(lengths[end - 1]))
            # A shorter row repeats its own last key, masked, so that it touches nobody else's memory.
            slots = self._slots(tensors, torch.minimum(keys, stops - 1).flatten())
            calls.append(
                Call(slice(first, end), slots, torch.where(keys < stops, 0, -torch.inf).to(self.dtype)[:, None, None])
            )
            first = end
        return CpuAttentionMetadata(calls, order)

    def _slots(self, tensors: Mapping[str, Tensor], keys: Tensor) -> Tensor:
        size = self.spec.block_size
        return tensors["block_list"][keys // size] * size + keys % size


class CpuAttentionImpl(AttentionImpl[CpuAttentionMetadata]):
    def write(self, key: Tensor, value: Tensor, caches: Caches, slots: Tensor) -> tuple[Tensor, Tensor]:
        caches[0].index_copy_(0, slots, key)
        caches[1].index_copy_(0, slots, value)
        return key, value

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Caches, pass_: PassAttention[CpuAttentionMetadata]
    ) -> Tensor:
        out = query.new_zeros(query.shape)
        for call in pass_.prefill.calls if pass_.prefill else ():
            keys, values = self._fetch(caches, call, 1)
            self._prefill(query[call.tokens], keys, values, out[call.tokens])
        if pass_.decode and pass_.decode.calls and pass_.decode.order is not None:
            rows = pass_.decode.order + pass_.prompt_tokens
            # The heads that share keys stand in for the tokens of a prompt, so the keys are read once.
            queries = query.index_select(0, rows).view(len(rows), key.shape[1], -1, key.shape[2])
            attended = [self._decode(queries[call.tokens], caches, call) for call in pass_.decode.calls]
            out.index_copy_(0, rows, torch.cat(attended).flatten(1, 2))
        return out

    def _prefill(self, query: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        context, window = keys.shape[2] - len(query), self.spec.window
        tile = _TILE_TOKENS if context or window else len(query)
        for start in range(0, len(query), tile):
            queries = query[None, start : start + tile].transpose(1, 2)
            stop, bias = context + start + queries.shape[2], None
            if context or window:
                hidden = query.new_full((queries.shape[2], stop), -torch.inf)
                bias = hidden.triu(context + start + 1) + (hidden.tril(context + start - window) if window else 0)
            attended = self._attend(queries, keys[:, :, :stop], values[:, :, :stop], bias)
            out[start : start + tile] = attended[0].transpose(0, 1)

    def _decode(self, queries: Tensor, caches: Caches, call: Call) -> Tensor:
        keys, values = self._fetch(caches, call, len(queries))
        return self._attend(queries, keys, values, call.bias)

    def _fetch(self, caches: Caches, call: Call, requests: int) -> Caches:
        shape = (requests, -1, self.spec.num_kv_heads, self.spec.head_dim)
        keys, values = (cache.index_select(0, call.slots).view(shape).transpose(1, 2) for cache in caches)
        return keys, values

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        return F.scaled_dot_product_attention(
            queries, keys, values, bias, is_causal=bias is None, scale=self.scale, enable_gqa=True
        )


class CpuAttentionBackend(AttentionBackend):
    name = "CPU_ATTN"
    impl = CpuAttentionImpl
    builder = CpuAttentionBuilder
    metadata = CpuAttentionMetadata
