"""Metadata for the Gaudi form of attention: one flat block list for the whole batch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

# A prompt mask with more elements than this is not kept; each tile of queries makes its own rows.
_LARGEST_KEPT_MASK = 2**26


@dataclass(frozen=True, kw_only=True)
class HPUAttentionMetadataV1:
    """One phase of one cache group. All raggedness is in tensor values, and no index is negative.

    A filler entry of the block list names block 0, and the group one past the last sequence.
    """

    is_prompt: bool
    block_size: int
    window: int | None
    dtype: torch.dtype
    slot_mapping: Tensor  # [tokens]
    input_positions: Tensor  # [tokens]
    seq_lens_tensor: Tensor  # [sequences], the cached tokens and the new ones
    context_lens_tensor: Tensor  # [sequences], the cached tokens
    block_list: Tensor  # [blocks]; for prompts, the cached context only
    block_groups: Tensor  # [blocks], the sequence that reads each
    block_usage: Tensor  # [blocks], its valid tokens, at least 1
    block_positions: Tensor  # [blocks], the position of its first token
    query_start_loc: Tensor | None = None  # prompts: [sequences + 1]
    seq_idx: Tensor | None = None  # prompts: [tokens], the sequence of each; filler has a number of its own
    block_mapping: Tensor | None = None  # decode: [blocks, sequences], one-hot, zero for filler
    attn_bias: Tensor | None = None  # 0 or -inf; decode: [blocks, block_size]; prompts: see `prompt_bias`

    @classmethod
    def make_prefill_metadata(
        cls,
        *,
        block_size: int,
        dtype: torch.dtype,
        window: int | None = None,
        slot_mapping: Tensor,
        input_positions: Tensor,
        query_start_loc: Tensor,
        context_lens_tensor: Tensor,
        block_list: Tensor,
        block_groups: Tensor,
        block_usage: Tensor,
        block_positions: Tensor,
    ) -> "HPUAttentionMetadataV1":
        tokens = input_positions.shape[0]
        ended = query_start_loc[None, 1:] <= _indices(tokens, query_start_loc)[:, None]
        metadata = cls(
            is_prompt=True,
            block_size=block_size,
            window=window,
            dtype=dtype,
            slot_mapping=slot_mapping,
            input_positions=input_positions,
            seq_lens_tensor=context_lens_tensor + query_start_loc[1:] - query_start_loc[:-1],
            context_lens_tensor=context_lens_tensor,
            block_list=block_list,
            block_groups=block_groups,
            block_usage=block_usage,
            block_positions=block_positions,
            query_start_loc=query_start_loc,
            seq_idx=ended.to(torch.int32).sum(1, dtype=torch.int32),
        )
        if tokens * (metadata.num_blocks() * block_size + tokens) > _LARGEST_KEPT_MASK:
            return metadata
        return replace(metadata, attn_bias=metadata.prompt_bias(0, tokens))

    @classmethod
    def make_decode_metadata(
        cls,
        *,
        block_size: int,
        dtype: torch.dtype,
        window: int | None = None,
        slot_mapping: Tensor,
        input_positions: Tensor,
        block_list: Tensor,
        block_groups: Tensor,
        block_usage: Tensor,
        block_positions: Tensor,
    ) -> "HPUAttentionMetadataV1":
        offsets = _indices(block_size, block_usage)[None, :]
        visible = offsets < block_usage[:, None]
        if window is not None:
            query_positions = torch.cat((input_positions, input_positions.new_zeros(1))).index_select(0, block_groups)
            visible = visible & (offsets > (query_positions - block_positions - window)[:, None])
        rows = _indices(input_positions.shape[0], block_groups)
        return cls(
            is_prompt=False,
            block_size=block_size,
            window=window,
            dtype=dtype,
            slot_mapping=slot_mapping,
            input_positions=input_positions,
            seq_lens_tensor=input_positions + 1,
            context_lens_tensor=input_positions,
            block_list=block_list,
            block_groups=block_groups,
            block_usage=block_usage,
            block_positions=block_positions,
            block_mapping=(block_groups[:, None] == rows[None, :]).to(dtype),
            attn_bias=_bias(visible, torch.float32),
        )

    def seq_len(self) -> int:
        """The padded query length: the packed row for prompts, 1 for decode."""
        return self.input_positions.shape[0] if self.is_prompt else 1

    def num_blocks(self) -> int:
        return self.block_list.shape[0]

    def prompt_bias(self, start: int, stop: int) -> Tensor:
        """The mask of queries `start` to `stop`, over the listed blocks and then the first `stop` new keys."""
        context = self.num_blocks() * self.block_size
        if self.attn_bias is not None:
            return self.attn_bias[start:stop, : context + stop]
        assert self.seq_idx is not None
        owners, positions = self.seq_idx[:stop], self.input_positions[:stop]
        if context:
            offsets = _indices(self.block_size, positions)[None, :]
            nobody = self.context_lens_tensor.shape[0] + 1
            context_owners = torch.where(offsets < self.block_usage[:, None], self.block_groups[:, None], nobody)
            owners = torch.cat((context_owners.flatten(), owners))
            positions = torch.cat(((self.block_positions[:, None] + offsets).flatten(), positions))
        query_positions = self.input_positions[start:stop, None]
        visible = (self.seq_idx[start:stop, None] == owners[None, :]) & (query_positions >= positions[None, :])
        if self.window is not None:
            visible = visible & (query_positions - self.window < positions[None, :])
        return _bias(visible, self.dtype)


def _indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def _bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, torch.zeros(1, dtype=dtype, device=visible.device), -torch.inf)
