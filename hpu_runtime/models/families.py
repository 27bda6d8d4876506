"""How each family's config.json describes the shared decoder. Nothing here imports torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.json_file import JsonFile
from hpu_runtime.core.model_config import ModelConfig, read_windows
from hpu_runtime.core.moe_config import MoeConfig, RoutingConfig


def _llama(file: JsonFile) -> ModelConfig:
    bias = file.flag("attention_bias")
    config = ModelConfig.read(file, default_positions=2048)
    return replace(config, qkv_bias=bias, output_bias=bias, mlp_bias=file.flag("mlp_bias"))


def _granite(file: JsonFile) -> ModelConfig:
    return replace(
        _llama(file),
        attention_scale=file.number("attention_multiplier", 1.0),
        embedding_scale=file.number("embedding_multiplier", 1.0),
        residual_scale=file.number("residual_multiplier", 1.0),
        logits_divisor=file.number("logits_scaling", 1.0),
    )


def _mistral(file: JsonFile) -> ModelConfig:
    config = ModelConfig.read(file, default_positions=131_072)
    return replace(config, windows=read_windows(file, len(config.windows)))


def _qwen(file: JsonFile, default_head_dim: int | None) -> ModelConfig:
    config = ModelConfig.read(file, default_positions=32_768, default_head_dim=default_head_dim)
    if not file.flag("use_sliding_window"):
        return config
    return replace(config, windows=read_windows(file, len(config.windows), file.integer("max_window_layers", 28, 0)))


def _qwen2(file: JsonFile) -> ModelConfig:
    return replace(_qwen(file, None), qkv_bias=True)


def _qwen3(file: JsonFile) -> ModelConfig:
    bias = file.flag("attention_bias")
    return replace(_qwen(file, 128), qkv_bias=bias, output_bias=bias, qk_norm=True)


def _with_experts(
    config: ModelConfig, file: JsonFile, inner_size: int, layers: Iterable[int], renormalize: bool = True
) -> ModelConfig:
    experts = file.integer("num_experts" if file.has("num_experts") else "num_local_experts")
    routing = RoutingConfig(num_experts=experts, top_k=file.integer("num_experts_per_tok"), renormalize=renormalize)
    return replace(config, moe=MoeConfig(routing=routing, inner_size=inner_size, layers=frozenset(layers)))


def _granite_moe(file: JsonFile) -> ModelConfig:
    config = _granite(file)
    return _with_experts(config, file, config.intermediate_size, range(len(config.windows)))


def _mixtral(file: JsonFile) -> ModelConfig:
    config = ModelConfig.read(file, default_positions=131_072, default_eps=1e-5, default_theta=1e6)
    if file.has("sliding_window"):
        config = replace(config, windows=read_windows(file, len(config.windows)))
    return _with_experts(config, file, config.intermediate_size, range(len(config.windows)))


def _qwen3_moe(file: JsonFile) -> ModelConfig:
    config, bias = ModelConfig.read(file, default_positions=32_768), file.flag("attention_bias")
    windows = read_windows(file, len(config.windows)) if file.flag("use_sliding_window") else config.windows
    config = replace(config, windows=windows, qkv_bias=bias, output_bias=bias, qk_norm=True)
    step, dense = file.integer("decoder_sparse_step", 1), file.items("mlp_only_layers")
    layers = [layer for layer in range(step - 1, len(windows), step) if layer not in dense]
    return _with_experts(config, file, file.integer("moe_intermediate_size"), layers, file.flag("norm_topk_prob"))


_FAMILIES: Mapping[str, Callable[[JsonFile], ModelConfig]] = {
    "GraniteForCausalLM": _granite,
    "GraniteMoeForCausalLM": _granite_moe,
    "LlamaForCausalLM": _llama,
    "MinistralForCausalLM": _mistral,
    "MistralForCausalLM": _mistral,
    "MixtralForCausalLM": _mixtral,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen3ForCausalLM": _qwen3,
    "Qwen3MoeForCausalLM": _qwen3_moe,
}


def read_model_config(file: JsonFile) -> ModelConfig:
    # A config that was saved without its model names only the model type.
    names = file.items("architectures") or [f"{file.values.get('model_type')}ForCausalLM"]
    for name, read in _FAMILIES.items():
        if name.lower() in (str(each).lower().replace("_", "") for each in names):
            return read(file)
    found = file.items("architectures") or file.items("model_type") or "none"
    raise InputError(f"the architecture in {file.name}, {found}, is not supported; use one of: {', '.join(_FAMILIES)}")
