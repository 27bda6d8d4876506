"""How each family's config.json describes the shared decoder. Nothing here imports torch."""

from collections.abc import Callable, Mapping

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.json_file import JsonFile
from hpu_runtime.core.model_config import ModelConfig
from hpu_runtime.core.quantization_config import read_quantization
from hpu_runtime.models.families import granite, llama, qwen

# By architecture: the model type, which alone names a config that was saved without its model, and the reader.
_FAMILIES: Mapping[str, tuple[str, Callable[[JsonFile], ModelConfig]]] = {
    "GraniteForCausalLM": ("granite", granite.granite),
    "GraniteMoeForCausalLM": ("granitemoe", granite.granite_moe),
    "LlamaForCausalLM": ("llama", llama.llama),
    "MinistralForCausalLM": ("ministral", llama.mistral),
    "MistralForCausalLM": ("mistral", llama.mistral),
    "MixtralForCausalLM": ("mixtral", llama.mixtral),
    "Qwen2ForCausalLM": ("qwen2", qwen.qwen2),
    "Qwen3ForCausalLM": ("qwen3", qwen.qwen3),
    "Qwen3MoeForCausalLM": ("qwen3_moe", qwen.qwen3_moe),
}


def read_model_config(file: JsonFile) -> ModelConfig:
    found = file.items("architectures") or file.items("model_type")
    names = [str(each).lower() for each in found]
    for architecture, (model_type, read) in _FAMILIES.items():
        if architecture.lower() in names or model_type in names:
            read_quantization(file)
            return read(file)
    raise InputError(
        f"the architecture in {file.name}, {found or 'none'}, is not supported; use one of: {', '.join(_FAMILIES)}"
    )
