"""Everything that is decided before the device is given any memory: kernels, model, limits and plan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from graphs import CostModel, Limits, Plan, default_plan
from hpu_runtime.core.errors import InputError
from hpu_runtime.core.model_config import ModelConfig
from hpu_runtime.core.settings import DTYPES, Settings
from hpu_runtime.layers.context import BuildContext, CachingLayer, MetadataBuilder
from hpu_runtime.models.decoder import Decoder
from hpu_runtime.moe import MoE
from hpu_runtime.platforms.interface import Platform, Traits
from hpu_runtime.platforms.kernels import Kernels

# A listed block is read, written as a gathered copy, and read again; masked attention runs below the matmul rate.
_BLOCK_TRANSFERS = 4
_ATTENTION_SLOWDOWN = 2


@dataclass(frozen=True)
class Blueprint:
    kernels: Kernels
    model: Decoder
    groups: Mapping[str, Sequence[CachingLayer]]
    builders: Mapping[str, MetadataBuilder]
    limits: Limits
    cost: CostModel
    plan: Plan

    @classmethod
    def draw(cls, config: ModelConfig, settings: Settings, platform: Platform, checks: bool = False) -> "Blueprint":
        """`checks` runs the self-check even on a platform that does not ask for it."""
        max_model_len = settings.max_model_len or config.rope.max_positions
        if max_model_len > config.rope.max_positions:
            raise InputError(
                f"max_model_len is {max_model_len}, but the model has {config.rope.max_positions} positions; lower it"
            )
        auto = settings.dtype == "auto"
        dtype = platform.auto_dtype(config.dtype) if auto else getattr(torch, DTYPES[settings.dtype])
        kernels = Kernels(platform, dtype, settings.kernels, checks)
        kernels.check_replay(config.head_dim)
        model = Decoder(BuildContext(kernels, settings.block_size, max_model_len), config)
        groups = defaultdict(list)
        for layer in model.modules():
            if isinstance(layer, CachingLayer):
                groups[layer.group].append(layer)
        builders = {group: layers[0].builder() for group, layers in groups.items()}
        spans = [builder.block_span for builder in builders.values()]
        limits = Limits(
            max_model_len,
            settings.max_num_seqs or platform.traits.max_num_seqs,
            settings.max_num_batched_tokens or platform.traits.max_num_batched_tokens,
            settings.block_size,
            None if None in spans else max(filter(None, spans), default=0),
        )
        cost = _cost_model(config, limits, platform.traits, dtype)
        plan = settings.plan
        if plan is None:
            plan = default_plan(limits, cost, settings.graph_budget, platform.traits.mixed_passes)
        elif limits.block_span == 0:
            plan = plan.without_blocks()
        plan.check(limits)
        return cls(kernels, model, dict(groups), builders, limits, cost, plan)

    @property
    def block_bytes(self) -> int:
        return sum(layer.block_bytes for layers in self.groups.values() for layer in layers)

    def bucket_choices(self) -> dict[str, str]:
        """For each bucket, the experts that run it and why."""
        layer = next((layer for layer in self.model.modules() if isinstance(layer, MoE)), None)
        return {str(bucket): layer.describe(bucket.tokens) for bucket in self.plan.buckets} if layer else {}

    def allocate_caches(self, usable_blocks: int) -> None:
        for layers in self.groups.values():
            for layer in layers:
                layer.allocate(usable_blocks + 1)


def _cost_model(config: ModelConfig, limits: Limits, traits: Traits, dtype: torch.dtype) -> CostModel:
    layers = len(config.windows)
    block_bytes = 2 * layers * limits.block_size * config.num_kv_heads * config.head_dim * dtype.itemsize
    pair_flops = 4 * layers * config.num_heads * config.head_dim
    return CostModel(
        per_pass=config.layer_parameters * dtype.itemsize / traits.bytes_per_second + layers * traits.launch_seconds,
        per_token=2 * config.layer_parameters / traits.flops,
        # An attention that ignores block counts skips the padding, so the bucket does not change its time.
        per_pair=0 if limits.block_span == 0 else _ATTENTION_SLOWDOWN * pair_flops / traits.flops,
        per_block=_BLOCK_TRANSFERS * block_bytes / traits.bytes_per_second,
        block_size=limits.block_size,
    )
