"""Whether a model's weights are quantised, and how."""

from dataclasses import dataclass

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.json_file import JsonFile


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    pass


def read_quantization(file: JsonFile) -> QuantizationConfig | None:
    if file.has("quantization_config"):
        method = file.section("quantization_config").values.get("quant_method")
        raise InputError(f"the checkpoint is quantised ({method!r}), which is not supported; use a bf16 or fp16 one")
    return None


def choose_quantization(stored: QuantizationConfig | None, setting: str | None) -> QuantizationConfig | None:
    """What runs, given the checkpoint's and the user's `quantization`."""
    if setting is not None:
        raise InputError(f"quantization is {setting!r}, which is not supported; omit it")
    return stored
