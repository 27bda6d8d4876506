"""fp8 checkpoints in the published formats, and transformers with the same roundings as their oracle."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn


def _compressed(weights, inputs):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": fp8 | inputs}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


# The config, the weights' granularity, and whether the activations' scales are stored.
FORMATS = {
    "fp8-static": ({"quant_method": "fp8", "activation_scheme": "static"}, "tensor", True),
    "fp8-block": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, "block", False),
    "compressed-tensor": (_compressed({"strategy": "tensor"}, {"dynamic": False}), "tensor", True),
    "compressed-channel": (
        _compressed({"strategy": "channel"}, {"dynamic": True, "strategy": "token"}),
        "channel",
        False,
    ),
    "compressed-block": (
        _compressed(
            {"strategy": "block", "block_structure": [128, 128]},
            {"dynamic": True, "strategy": "group", "group_size": 128},
        ),
        "block",
        False,
    ),
    "modelopt": ({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}, "tensor", True),
}
INPUT_SCALE = 1 / 16
_PROJECTION = r"(_proj|_proj_with_mqa|\.w[123])\.weight$"


def quantize(weight, granularity):
    """The fp8 weight, its scales, and the values that they stand for. Scales differ as much as in real models."""
    rows, columns = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (128, 128)}[granularity]
    scale = torch.tensor([[part.abs().max() / 448 for part in band.split(columns, 1)] for band in weight.split(rows)])
    spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    narrow = (weight / spread).clamp(-448, 448).to(FP8)
    return narrow, scale.squeeze() if granularity == "tensor" else scale, narrow.float() * spread


def round_inputs(x, group=None, scale=None, limit=448):
    groups = x.unflatten(-1, (-1, group or x.shape[-1]))
    scale = scale or groups.abs().amax(-1, keepdim=True) / limit
    return ((groups / scale).clamp(-limit, limit).to(FP8).to(x.dtype) * scale).flatten(-2)


def tensors_of(folder):
    return {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def save(source, folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    shutil.copy(source / "generation_config.json", folder)
    return folder


def publish(checkpoint, root, name, ignored="$^"):
    """The fp8 checkpoint's folder, and a transformers model with the values of its weights."""
    config, granularity, static = FORMATS[name]
    stored = tensors_of(checkpoint.folder)
    values = dict(stored)
    for key in [key for key in stored if re.search(_PROJECTION, key) and not re.search(ignored, key)]:
        stored[key], scale, values[key] = quantize(stored[key], granularity)
        stored[key + ("_scale_inv" if name == "fp8-block" else "_scale")] = scale
        if static:
            smaller = "k_proj" in key  # layers that share an input must take the largest
            stored[key.removesuffix("weight") + "input_scale"] = torch.tensor(INPUT_SCALE / (1 + 99 * smaller))
    folder = save(checkpoint.folder, root / "fp8", stored, quantization_config=None if name == "modelopt" else config)
    if name == "modelopt":
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    wide = save(checkpoint.folder, root / "wide", values)
    return folder, transformers.AutoModelForCausalLM.from_pretrained(wide, attn_implementation="eager")
