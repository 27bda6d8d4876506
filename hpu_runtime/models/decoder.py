"""The pre-norm decoder that Llama and its relatives share: a prologue, blocks and an epilogue."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hpu_runtime.attention import Attention
from hpu_runtime.core.model_config import ModelConfig
from hpu_runtime.layers.context import BuildContext
from hpu_runtime.layers.linear import Embedding, Linear
from hpu_runtime.layers.mlp import MLP
from hpu_runtime.layers.norm import RMSNorm
from hpu_runtime.layers.rotary import ROTARY, RotaryTable
from hpu_runtime.moe import MoE

# The last sublayer's output and the residual stream. The next norm adds them, in the same kernel.
Stream = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class PassContext:
    """What the prologue makes once for all blocks."""

    cos: Tensor
    sin: Tensor
    metadata: Mapping[str, Any]
    twins: Tensor  # for routing


class SelfAttention(nn.Module):
    def __init__(self, context: BuildContext, config: ModelConfig, name: str, window: int | None) -> None:
        super().__init__()
        self._heads = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        size = config.head_dim
        parts = {f"{name}.{part}_proj": heads * size for part, heads in zip("qkv", self._heads, strict=True)}
        self.qkv = Linear(context, config.hidden_size, parts, config.qkv_bias)
        self.query_norm, self.key_norm = (
            RMSNorm(context, f"{name}.{part}_norm", size, config.norm_eps) if config.qk_norm else nn.Identity()
            for part in "qk"
        )
        self._rotate = context.kernels.choose(ROTARY, size)
        self.attend = Attention(context, config.num_heads, config.num_kv_heads, size, config.attention_scale, window)
        self.output = Linear(
            context, config.num_heads * size, {f"{name}.o_proj": config.hidden_size}, config.output_bias
        )

    def forward(self, x: Tensor, context: PassContext) -> Tensor:
        query, key, value = self.qkv(x).unflatten(1, (sum(self._heads), -1)).split(self._heads, dim=1)
        query, key = self._rotate(self.query_norm(query), self.key_norm(key), context.cos, context.sin)
        return self.output(self.attend(query, key, value, context.metadata).flatten(1))


class Block(nn.Module):
    def __init__(self, context: BuildContext, config: ModelConfig, index: int) -> None:
        super().__init__()
        name, window = f"model.layers.{index}", config.windows[index]
        self._residual_scale = config.residual_scale
        self.attention_norm = RMSNorm(context, f"{name}.input_layernorm", config.hidden_size, config.norm_eps)
        self.attention = SelfAttention(context, config, f"{name}.self_attn", window)
        self.mlp_norm = RMSNorm(context, f"{name}.post_attention_layernorm", config.hidden_size, config.norm_eps)
        self.mlp: MLP | MoE
        if config.moe and index in config.moe.layers:
            self.mlp = MoE(context, config.moe, config.hidden_size, name)
        else:
            self.mlp = MLP(context, f"{name}.mlp", config.hidden_size, config.intermediate_size, config.mlp_bias)

    def forward(self, stream: Stream, context: PassContext) -> Stream:
        x, residual = self.attention_norm.of_sum(*stream, self._residual_scale)
        x, residual = self.mlp_norm.of_sum(self.attention(x, context), residual, self._residual_scale)
        return self.mlp(x, context.twins) if isinstance(self.mlp, MoE) else self.mlp(x), residual


class Decoder(nn.Module):
    # Old checkpoints carry their rotary tables, which are computed here instead.
    harmless_extras = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
    # A checkpoint with a tied head may store it anyway.
    tied_copies = (("lm_head.weight", "model.embed_tokens.weight"),)

    def __init__(self, context: BuildContext, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(
            context, "model.embed_tokens", config.vocab_size, config.hidden_size, config.tie_word_embeddings
        )
        self.rotary = RotaryTable(context, config.rope, config.head_dim)
        self.blocks = nn.ModuleList(Block(context, config, index) for index in range(len(config.windows)))
        self.norm = RMSNorm(context, "model.norm", config.hidden_size, config.norm_eps)
        self.head = None
        if not config.tie_word_embeddings:
            self.head = Linear(context, config.hidden_size, {"lm_head": config.vocab_size})

    def prologue(
        self, token_ids: Tensor, positions: Tensor, twins: Tensor, metadata: Mapping[str, Any]
    ) -> tuple[Stream, PassContext]:
        embedded = self.embedding(token_ids)
        if self.config.embedding_scale != 1:
            embedded = embedded * self.config.embedding_scale
        cos, sin = self.rotary(positions)
        return (torch.zeros_like(embedded), embedded), PassContext(cos, sin, metadata, twins)

    def epilogue(self, stream: Stream) -> Tensor:
        return self.norm.of_sum(*stream, self.config.residual_scale)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.embedding.project(hidden) if self.head is None else self.head(hidden)
        return logits if self.config.logits_divisor == 1 else logits / self.config.logits_divisor
