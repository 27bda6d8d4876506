"""Drives one attention layer through real metadata and a captured graph, beside a float64 loop."""

import numpy as np
import torch

from hpu_runtime.attention import Attention
from hpu_runtime.core.cache_spec import AttentionSpec, CacheFormat
from hpu_runtime.core.step import Batch
from hpu_runtime.layers.context import BuildContext
from hpu_runtime.platforms.kernels import Kernels
from hpu_runtime.runner.input_buffer import InputBuffer, split


def dense_attention(query, key, value, first, window):
    """Float64 attention of the queries at positions `first` onwards, one head and token at a time."""
    query, key, value = (x.double().numpy() for x in (query, key, value))
    out = np.zeros_like(query)
    group = query.shape[1] // key.shape[1]
    for token, head in np.ndindex(query.shape[:2]):
        position = first + token
        seen = slice(0 if window is None else max(0, position - window + 1), position + 1)
        scores = key[seen, head // group] @ query[token, head] / np.sqrt(query.shape[2])
        weights = np.exp(scores - scores.max())
        out[token, head] = weights @ value[seen, head // group] / weights.sum()
    return torch.from_numpy(out)


class Rig:
    """Sequence `i` has row `i + 1`, random queries, keys and values for `lengths[i]` tokens, and shuffled blocks."""

    def __init__(
        self, platform, kernels, lengths, *, block_size=16, window=None, heads=(6, 2, 24), dtype=torch.float32, spare=3
    ):
        self.platform, self.window, self.block_size, self.dtype, self.heads = platform, window, block_size, dtype, heads
        context = BuildContext(Kernels(platform, dtype, kernels), CacheFormat(block_size, max(lengths)))
        self.layer = Attention(context, AttentionSpec(*heads, block_size, window))
        self.builder = self.layer.builder()
        needed = [-(-length // block_size) for length in lengths]
        self.layer.allocate(1 + sum(needed) + spare)
        ids = iter(np.random.default_rng(0).permutation(sum(needed) + spare) + 1)
        self.table = np.zeros((len(lengths) + 1, max(needed)), np.int32)
        for row, count in enumerate(needed, 1):
            self.table[row, :count] = [next(ids) for _ in range(count)]
        generator = torch.Generator().manual_seed(0)
        self.qkv = [
            [torch.randn(length, h, heads[2], generator=generator).to(dtype) for h in (heads[0], heads[1], heads[1])]
            for length in lengths
        ]
        self._graphs = {}

    def slots(self, sequence, start, stop):
        index, offset = np.divmod(np.arange(start, stop), self.block_size)
        return torch.from_numpy(self.table[sequence + 1, index].astype(np.int64) * self.block_size + offset)

    def preload(self, sequence, stop, start=0):
        """Put a sequence's keys and values into the cache directly."""
        for cache, source in zip(self.layer.caches, self.qkv[sequence][1:], strict=True):
            cache.index_copy_(
                0, self.slots(sequence, start, stop).to(cache.device), source[start:stop].to(cache.device)
            )

    def run(self, bucket, prompts=(), decodes=(), filler=0.0):
        """`prompts` holds (sequence, start, count) and `decodes` (sequence, position). Returns each one's output."""
        pieces = [*prompts, *((sequence, position, 1) for sequence, position in decodes)]
        places = [*np.cumsum([0, *(count for *_, count in prompts)])[:-1]]
        places += range(bucket.prompt_tokens, bucket.prompt_tokens + len(decodes))
        replay, inputs, tensors, out = self._graphs.get(bucket) or self._graphs.setdefault(
            bucket, self._capture(bucket)
        )
        positions = np.zeros(bucket.tokens, np.int32)
        sources = [torch.full(tensor.shape, filler).to(self.dtype) for tensor in tensors]
        for (sequence, start, count), place in zip(pieces, places, strict=True):
            positions[place : place + count] = np.arange(start, start + count)
            for source, values in zip(sources, self.qkv[sequence], strict=True):
                source[place : place + count] = values[start : start + count]
        for tensor, source in zip(tensors, sources, strict=True):
            tensor.copy_(source)
        inputs.upload(self._arrays(bucket, pieces, len(prompts), positions))
        replay()
        result = out.cpu().double()
        return [result[place : place + count] for (*_, count), place in zip(pieces, places, strict=True)]

    def expected(self, sequence, start, count=1):
        query, key, value = self.qkv[sequence]
        return dense_attention(query[start : start + count], key, value, start, self.window)

    def check(self, bucket, prompts=(), decodes=(), tolerance=2e-5, **options):
        for piece, actual in zip([*prompts, *decodes], self.run(bucket, prompts, decodes, **options), strict=True):
            torch.testing.assert_close(actual, self.expected(*piece), atol=tolerance, rtol=0)

    def _arrays(self, bucket, pieces, num_prompts, positions):
        sequences, starts, counts = np.array(pieces, np.int64).reshape(-1, 3).T
        batch = Batch(sequences + 1, starts, counts, num_prompts, {self.layer.group: self.table})
        arrays = self.builder.host_arrays(batch, bucket)
        assert all((array >= 0).all() for array in arrays.values())
        return {"positions": positions, **{f"layer/{name}": array for name, array in arrays.items()}}

    def _capture(self, bucket):
        arrays = self._arrays(bucket, [], 0, np.zeros(bucket.tokens, np.int32))
        ragged_sizes = {f"layer/{k}": v for k, v in self.builder.ragged_sizes(bucket, self.table.shape[1]).items()}
        inputs = InputBuffer(self.platform, arrays, ragged_sizes)
        heads, kv_heads, size = self.heads
        *tensors, out = (
            self.platform.zeros((bucket.tokens, h, size), self.dtype) for h in (heads, kv_heads, kv_heads, heads)
        )

        def graph():
            positions = split(inputs.tensor, inputs.spans, "")["positions"]
            metadata = self.builder.metadata(split(inputs.tensor, inputs.spans, "layer/"), positions, bucket)
            out.copy_(self.layer(*tensors, {self.layer.group: metadata}))

        return self.platform.capture(graph), inputs, tensors, out
