"""Whether a model's weights are quantised, and how."""

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.json_file import JsonFile


def read_quantization(file: JsonFile) -> None:
    if file.has("quantization_config"):
        method = file.section("quantization_config").values.get("quant_method")
        raise InputError(f"the checkpoint is quantised ({method!r}), which is not supported; use a bf16 or fp16 one")
