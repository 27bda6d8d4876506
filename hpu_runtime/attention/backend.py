"""What an attention backend supplies: a metadata builder for the host, and kernels for the device."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from graphs import Bucket
from graphs.bucket import Ints
from hpu_runtime.core.arrays import padded, ramps
from hpu_runtime.core.cache_spec import AttentionSpec
from hpu_runtime.core.settings import BLOCK_SIZES
from hpu_runtime.core.step import Batch
from hpu_runtime.layers.context import MetadataBuilder
from hpu_runtime.platforms.interface import Platform
from hpu_runtime.platforms.kernels import Kernels

Metadata = TypeVar("Metadata")
Caches = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class PassAttention(Generic[Metadata]):
    """One cache group's metadata for a pass. Tokens lie in this order: the packed prompts, the decode rows."""

    slot_mapping: Tensor
    prompt_tokens: int
    prefill: Metadata | None
    decode: Metadata | None


@dataclass(frozen=True)
class Requests:
    """The requests of one half of a pass."""

    rows: Ints
    starts: Ints
    counts: Ints
    block_table: Ints


class AttentionBuilder(MetadataBuilder, Generic[Metadata]):
    def __init__(self, spec: AttentionSpec, dtype: torch.dtype, platform: Platform) -> None:
        self.spec = spec
        self.dtype = dtype

    def host_arrays(self, batch: Batch, bucket: Bucket) -> dict[str, Ints]:
        arrays: dict[str, Ints] = {}
        slots = []
        halves = (
            ("prefill", slice(0, batch.num_prompts), bucket.prompt_tokens, self.prefill_arrays),
            ("decode", slice(batch.num_prompts, None), bucket.decode_rows, self.decode_arrays),
        )
        for half, part, size, build in halves:
            if size:
                table = batch.block_tables[self.spec.group]
                requests = Requests(batch.rows[part], batch.starts[part], batch.counts[part], table)
                rows, positions = requests.rows, requests.starts
                if half == "prefill":
                    rows, positions = rows.repeat(requests.counts), ramps(positions, requests.counts)
                index, offset = np.divmod(positions, self.spec.block_size)
                blocks = table[rows, index]
                # Filler goes to slot 0, in the spare block.
                slots.append(padded(blocks * self.spec.block_size + offset, size))
                arrays |= {f"{half}.{name}": array for name, array in build(requests, bucket).items()}
        return {"slot_mapping": np.concatenate(slots), **arrays}

    def metadata(self, tensors: Mapping[str, Tensor], positions: Tensor, bucket: Bucket) -> PassAttention[Metadata]:
        slots = tensors["slot_mapping"].long()

        def half(prefix: str, part: slice) -> dict[str, Tensor]:
            named = {name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            return {**named, "slot_mapping": slots[part], "input_positions": positions[part]}

        split = bucket.prompt_tokens
        prefill = self.prefill_metadata(half("prefill.", slice(0, split))) if split else None
        decode = self.decode_metadata(half("decode.", slice(split, None))) if bucket.decode_rows else None
        return PassAttention(slots, split, prefill, decode)

    @abstractmethod
    def prefill_arrays(self, prompts: Requests, bucket: Bucket) -> dict[str, Ints]: ...

    @abstractmethod
    def decode_arrays(self, rows: Requests, bucket: Bucket) -> dict[str, Ints]: ...

    @abstractmethod
    def prefill_metadata(self, tensors: Mapping[str, Tensor]) -> Metadata: ...

    @abstractmethod
    def decode_metadata(self, tensors: Mapping[str, Tensor]) -> Metadata: ...


class UnpaddedBlocksBuilder(AttentionBuilder[Metadata]):
    """For kernels that read lengths from tensors, so that no shape depends on block counts."""

    @property
    def block_span(self) -> int:
        return 0

    def ragged_sizes(self, bucket: Bucket, longest_request_blocks: int) -> dict[str, int]:
        decode_blocks = min(longest_request_blocks, self.spec.block_span or longest_request_blocks)
        return {
            # One more for the spare block, which filler may list.
            "prefill.block_list": bucket.prompts * longest_request_blocks + 1,
            "decode.block_list": bucket.decode_rows * decode_blocks,
        }

    def list_blocks(self, requests: Requests) -> tuple[Ints, Ints, Ints]:
        """The block list, where each request's blocks begin in it, and the position at which they begin."""
        size = self.spec.block_size
        first = self.spec.first_visible(requests.starts) // size
        counts = (requests.starts + requests.counts + size - 1) // size - first
        block_list = requests.block_table[requests.rows.repeat(counts), ramps(first, counts)]
        return block_list, counts.cumsum() - counts, first * size


class AttentionImpl(ABC, Generic[Metadata]):
    """Queries are [tokens, heads, size], keys and values [tokens, kv_heads, size], caches [slots, kv_heads, size]."""

    def __init__(self, spec: AttentionSpec, scale: float, kernels: Kernels) -> None:
        self.spec = spec
        self.scale = scale
        self.platform = kernels.platform

    @abstractmethod
    def write(self, key: Tensor, value: Tensor, caches: Caches, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Store keys and values, and return them as they were stored."""

    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Caches, pass_: PassAttention[Metadata]
    ) -> Tensor:
        """Attend, after `write`."""


class AttentionBackend:
    name: ClassVar[str]
    impl: ClassVar[type[AttentionImpl[Any]]]
    builder: ClassVar[type[AttentionBuilder[Any]]]
    metadata: ClassVar[type]

    @classmethod
    def get_name(cls) -> str:
        return cls.name

    @classmethod
    def get_impl_cls(cls) -> type[AttentionImpl[Any]]:
        return cls.impl

    @classmethod
    def get_builder_cls(cls) -> type[AttentionBuilder[Any]]:
        return cls.builder

    @classmethod
    def get_metadata_cls(cls) -> type:
        return cls.metadata

    @staticmethod
    def get_supported_kernel_block_sizes() -> Sequence[int]:
        return BLOCK_SIZES
