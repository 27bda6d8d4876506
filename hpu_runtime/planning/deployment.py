"""A model on some cards under some limits: all that a plan depends on, apart from the traffic."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphs import Limits
from hpu_runtime.core.cache_layout import CacheLayout
from hpu_runtime.core.cache_spec import AttentionSpec, StateSpec
from hpu_runtime.core.errors import InputError, require_choice
from hpu_runtime.core.files import user_path
from hpu_runtime.core.hardware import CARDS
from hpu_runtime.core.json_file import JsonFile
from hpu_runtime.core.quantization_config import choose_quantization
from hpu_runtime.core.roofline import Roofline
from hpu_runtime.core.settings import Settings
from hpu_runtime.core.timings_file import Timings
from hpu_runtime.loading.checkpoint import read_config
from hpu_runtime.models.families import read_model_config
from hpu_runtime.planning.calibration import calibrate
from hpu_runtime.planning.presets import PRESETS

_logger = logging.getLogger("hpu_runtime")

SETTINGS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "enable_prefix_caching", "kernels"),
    *("gpu_memory_utilization", "num_gpu_blocks_override", "num_state_slots_override", "revision"),
    *("quantization", "kv_cache_dtype", "mamba_ssm_cache_dtype"),
)
_ITEMSIZE = 2
_GRAPH_SHARE = 0.1  # of the memory that the weights leave
_TRITON_SCAN_CHUNK, _STATIC_SCAN_CHUNK = 64, 128
_LAYERS_OF_BUILD_SECONDS = 32


class Deployment:
    """`model` is a folder or a hub id, of which only the config is read. The other keywords are those of `LLM`."""

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        preset: str | None = None,
        hardware: str = "gaudi2",
        tensor_parallel_size: int = 1,
        timings: str | Path | None = None,
        **settings: Any,
    ) -> None:
        if (model is None) == (preset is None):
            raise InputError(f"give either a model or a preset, which is one of: {', '.join(PRESETS)}")
        options = replace(Settings.from_keywords(settings, SETTINGS), tensor_parallel_size=tensor_parallel_size)
        require_choice("hardware", hardware, CARDS)
        card = CARDS[hardware]
        require_choice("kernels", options.kernels, ["auto", "static", "triton" if card.has_triton else "hpu"])
        if preset is not None:
            require_choice("preset", preset, PRESETS)
        file = JsonFile(preset, PRESETS[preset]) if preset else read_config(model or "", options.revision)
        self.name, self.hardware, self.cards = preset or str(model), hardware, tensor_parallel_size
        self.config = config = read_model_config(file)
        self.prefix_caching = options.enable_prefix_caching

        length, triton = config.longest_request(options.max_model_len), card.has_triton and options.kernels != "static"
        specs = config.rank_cache_specs(options.cache_format(length), self.cards)
        spans = [0 if triton else spec.block_span for spec in specs if isinstance(spec, AttentionSpec)]
        recurrent = any(isinstance(spec, StateSpec) for spec in specs)
        self.limits = Limits(
            length,
            options.max_num_seqs or card.max_num_seqs,
            options.max_num_batched_tokens or card.max_num_batched_tokens,
            options.block_size,
            None if None in spans else max(filter(None, spans), default=0),
            recurrent * (_TRITON_SCAN_CHUNK if triton else _STATIC_SCAN_CHUNK),
        )
        self.layout = CacheLayout(specs, self.limits, _ITEMSIZE)
        fp8 = choose_quantization(config.quantization, options.quantization) is not None
        self.roofline = Roofline(config, self.layout, card.rates, _ITEMSIZE, fp8, self.cards)
        self.weight_bytes = self.roofline.weight_bytes
        self._size_cache(options, card.memory_bytes)

        self.cost, self.mixed_passes = self.roofline.bucket_cost, triton
        self.build_seconds = card.build_seconds * len(config.blocks) / _LAYERS_OF_BUILD_SECONDS
        self.calibration_error: float | None = None
        if timings is not None:
            self._calibrate(user_path(timings))

    def _calibrate(self, path: Path) -> None:
        timed = Timings.read(path)
        if timed.model != self.config.fingerprint:
            raise InputError(
                f"{path} times another model ({timed.model}); run `hpu-runtime warmup --timings` on this one"
            )
        if (timed.block_size, timed.cards) != (self.limits.block_size, self.cards):
            raise InputError(f"{path} has block_size {timed.block_size} and {timed.cards} cards; plan for the same")
        if self.hardware not in timed.chip.lower():
            _logger.warning(
                "%s was timed on %r, but the memory is that of %s; set hardware to match",
                path,
                timed.chip,
                self.hardware,
            )
        self.cost, self.calibration_error = calibrate(self.cost, timed)
        self.mixed_passes = any(each.bucket.is_mixed for each in timed.buckets)
        self.build_seconds = sum(each.build_seconds for each in timed.buckets) / len(timed.buckets)

    def _size_cache(self, options: Settings, memory_bytes: float) -> None:
        layout, usable = self.layout, memory_bytes * options.gpu_memory_utilization
        if self.weight_bytes >= usable:
            raise InputError(
                f"the weights need {self.weight_bytes / 2**30:.0f} GiB a card, and {self.hardware} has "
                f"{usable / 2**30:.0f} GiB to give; raise tensor_parallel_size, or set quantization to fp8"
            )
        room = int((usable - self.weight_bytes) * (1 - _GRAPH_SHARE))
        slots = options.num_state_slots_override or layout.slots_within(room, self.prefix_caching)
        self.num_state_slots = slots if layout.state_bytes else 0
        state_bytes = self.num_state_slots * layout.state_bytes
        blocks = options.num_gpu_blocks_override or layout.blocks_within(room - state_bytes)
        self.num_blocks = blocks if layout.paged else 0
        self.cache_bytes = layout.paged_bytes(self.num_blocks) + state_bytes
        if self.weight_bytes + self.cache_bytes > memory_bytes or (layout.state_bytes and not slots):
            raise InputError(
                f"the weights and the cache need more than the {memory_bytes / 2**30:.0f} GiB of {self.hardware}; "
                "lower num_gpu_blocks_override or num_state_slots_override, or raise tensor_parallel_size"
            )
        if (longest := layout.longest_request(self.num_blocks)) < self.limits.max_model_len:
            raise InputError(
                f"the cache holds {longest} tokens, fewer than max_model_len ({self.limits.max_model_len}); "
                "lower max_model_len, or raise num_gpu_blocks_override or tensor_parallel_size"
            )
