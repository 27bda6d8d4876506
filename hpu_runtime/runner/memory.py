"""The memory budget: weights first, then the graphs, and the cache takes the rest."""

import logging
from collections.abc import Hashable
from dataclasses import astuple, dataclass

from torch import nn

from graphs import Bucket
from hpu_runtime.core.errors import InputError
from hpu_runtime.core.settings import Settings
from hpu_runtime.loading.weights import weight_bytes
from hpu_runtime.platforms import Platform
from hpu_runtime.runner.runner import Runner

_logger = logging.getLogger("hpu_runtime")

# The cache's shape is part of every Gaudi recipe, so small changes in free memory should not change it.
_SIGNIFICANT_BITS = 6
_SMALLER_PASSES = "raise gpu_memory_utilization, or lower max_num_batched_tokens, max_num_seqs or max_model_len"
OUT_OF_MEMORY = (
    "lower gpu_memory_utilization, num_gpu_blocks_override or max_num_batched_tokens to leave room for the graphs"
)


@dataclass(frozen=True)
class Capacity:
    """What a scheduler may hand out."""

    num_blocks: int  # ids 1 to this
    max_model_len: int


def require_room_for_weights(model: nn.Module, platform: Platform, settings: Settings) -> None:
    needed, room = weight_bytes(model), platform.room(settings.gpu_memory_utilization)
    if needed > room:
        raise InputError(
            f"the weights need {_size(needed)} of memory, but {platform.describe()} has {_size(room)} to give; "
            "use a smaller model or a 16-bit dtype, free some memory, or raise gpu_memory_utilization"
        )


def size_cache(runner: Runner, settings: Settings, from_manifest: bool) -> Capacity:
    blueprint, platform = runner.blueprint, runner.platform
    limits, block_bytes = blueprint.limits, blueprint.block_bytes
    reserve = _probe(runner, settings.gpu_memory_utilization) if settings.num_gpu_blocks_override is None else 0
    room = platform.room(settings.gpu_memory_utilization) - reserve
    one_request = -(-limits.max_model_len // limits.block_size)
    blocks = settings.num_gpu_blocks_override
    if blocks is None:
        blocks = platform.cache_budget(room, one_request * block_bytes if settings.max_model_len else 0) // block_bytes
        blocks = min(blocks, 2**31 // limits.block_size - 1)  # slots are int32
        dropped_bits = max(blocks.bit_length() - _SIGNIFICANT_BITS, 0)
        blocks = max(blocks >> dropped_bits << dropped_bits, min(blocks, one_request))
    elif blocks * block_bytes > room:
        asker, remedy = "num_gpu_blocks_override", "lower it, or raise gpu_memory_utilization"
        if from_manifest:
            asker, remedy = "the manifest in cache_dir", "free some memory, or use another cache_dir"
        raise InputError(
            f"{asker} asks for {_size(blocks * block_bytes)} of cache, but the weights leave {_size(room)}; {remedy}"
        )
    if blocks < 1:
        raise InputError(f"the graphs need {_size(reserve)}, which leaves no memory for the cache; {_SMALLER_PASSES}")
    longest = min(blocks * limits.block_size, limits.max_model_len)
    if longest < limits.max_model_len:
        cause = f"the cache holds {longest} tokens, fewer than max_model_len ({limits.max_model_len})"
        if settings.max_model_len:
            more = "num_gpu_blocks_override" if settings.num_gpu_blocks_override else "gpu_memory_utilization"
            raise InputError(f"{cause}; lower max_model_len, or raise {more}")
        _logger.warning("%s, so requests are limited to that; set max_model_len to choose a limit", cause)
    return Capacity(blocks, longest)


def _probe(runner: Runner, utilization: float) -> int:
    """The bytes that the graphs will need, measured on a scratch cache."""
    runner.blueprint.allocate_caches(1)
    keys = list(runner.graphs)
    return runner.platform.graph_memory(
        (runner.uncaptured[key]() for key in _largest(keys)), len(keys), runner.platform.room(utilization)
    )


def _largest(keys: list[Hashable]) -> list[Hashable]:
    """The graphs that may need the most memory: the buckets that no other contains, and the widest sampler."""
    buckets = [key for key in keys if isinstance(key, Bucket)]

    def contained(bucket: Bucket) -> bool:
        return any(other != bucket and all(map(int.__le__, astuple(bucket), astuple(other))) for other in buckets)

    return [*(bucket for bucket in buckets if not contained(bucket)), keys[len(buckets)]]


def _size(size: int) -> str:
    return f"{max(size, 0) / 2**30:.2f} GiB"
