"""The plan that an engine runs with, and the cost model that covers its steps."""

from pathlib import Path

import torch

from graphs import CostModel, Plan, default_plan
from hpu_runtime.core.cache_layout import CacheLayout
from hpu_runtime.core.cache_spec import AttentionSpec
from hpu_runtime.core.errors import InputError
from hpu_runtime.core.model_config import ModelConfig
from hpu_runtime.core.settings import Settings
from hpu_runtime.platforms.interface import Traits

# A listed block is read, written as a gathered copy, and read again; masked attention runs below the matmul rate.
_BLOCK_TRANSFERS = 4
_ATTENTION_SLOWDOWN = 2


def choose_plan(
    config: ModelConfig, settings: Settings, layout: CacheLayout, traits: Traits, dtype: torch.dtype
) -> tuple[CostModel, Plan]:
    limits, plan = layout.limits, settings.plan
    specs = config.cache_specs(settings.cache_format(limits.max_model_len))
    pair_flops = sum(4 * spec.num_heads * spec.head_dim for spec in specs if isinstance(spec, AttentionSpec))
    weights_seconds = config.layer_parameters * dtype.itemsize / traits.bytes_per_second
    cost = CostModel(
        per_pass=weights_seconds + len(config.blocks) * traits.launch_seconds,
        per_token=2 * config.layer_parameters / traits.flops,
        # An attention that ignores block counts skips the padding, so the bucket does not change its time.
        per_pair=0 if limits.block_span == 0 else _ATTENTION_SLOWDOWN * pair_flops / traits.flops,
        per_block=_BLOCK_TRANSFERS * sum(layout.unit_bytes[group] for group in layout.paged) / traits.bytes_per_second,
        block_size=limits.block_size,
    )
    if isinstance(plan, str | Path):
        raise InputError("plan must be a graphs.Plan")
    if plan is None:
        plan = default_plan(limits, cost, settings.graph_budget, traits.mixed_passes)
    elif limits.block_span == 0:
        plan = plan.without_blocks()
    plan.check(limits)
    return cost, plan
