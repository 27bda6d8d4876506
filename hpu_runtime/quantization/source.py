"""Fills fp8 weights from a checkpoint: as they are stored, or by quantising 16-bit ones."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hpu_runtime.core.quantization_config import QuantizationConfig
from hpu_runtime.quantization import fp8

_SCALE_SUFFIXES = ("_scale", "_scale_inv", "_weight_scale")  # "inv" is a misnomer: each multiplies the stored value
_INPUT_SCALES = ("input_scale", "activation_scale")


def has_scale(weight: str, names: Collection[str]) -> bool:
    return any(weight + suffix in names for suffix in _SCALE_SUFFIXES)


@dataclass(frozen=True)
class Fp8Source:
    """Its methods yield what `Loadable.checkpoint_slices` does, and finish a tensor once the loader has filled it."""

    config: QuantizationConfig
    limit: float  # the device's largest fp8 number
    stored: Collection[str] | None = None  # the checkpoint's tensors, if they are fp8 already

    @property
    def scheme(self) -> fp8.Fp8Scheme:
        """As it runs. Tensor scales are repeated for each channel, so that fused layers each keep their own."""
        return fp8.Fp8Scheme("block" if self.config.weights == "block" else "channel")

    @property
    def has_input_scales(self) -> bool:
        return self.stored is not None and self.config.activations == "static"

    def weight(
        self, name: str, weight: Tensor, scale: Tensor, transposed: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """`weight` is [..., outputs, inputs]. `scale` has the scheme's shape, or a row for each output."""

        def as_stored(tensor: Tensor) -> Tensor:
            return tensor.mT if transposed else tensor

        *stack, outputs, inputs = weight.shape
        scheme = self.scheme if self.stored is None else fp8.Fp8Scheme(self.config.weights)
        scales = scale.new_empty((*stack, *scheme.scale_shape(outputs, inputs)))
        source = torch.empty_like(weight, dtype=torch.float32) if self.stored is None else weight
        yield name, as_stored(source)
        if self.stored is not None:
            spellings = [name + suffix for suffix in _SCALE_SUFFIXES]
            name = next((each for each in spellings if each in self.stored), spellings[0])
            yield name, as_stored(scales)
        if weight.is_meta:
            return
        # One expert at a time, which bounds the temporaries.
        for index in range(len(weight)) if stack else [...]:
            narrow, own = source[index], scales[index]
            if self.stored is None:
                narrow, own = fp8.quantize_weight(narrow, scheme)
            fp8.require_scale(name, own, own.shape)
            narrow, own = fp8.fit_range(narrow, own, self.limit)
            if scheme.weights == "block" and scale.shape[-2] == outputs:
                own = own.repeat_interleave(fp8.BLOCK, 0)[:outputs]
            weight[index], scale[index] = narrow, own

    def input_scale(self, layer: str, largest: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Raises `largest` to the layer's scale. Layers that share an input take the largest, so that none clips."""
        name = next((f"{layer}.{each}" for each in _INPUT_SCALES if f"{layer}.{each}" in (self.stored or ())), None)
        name, scale = name or f"{layer}.{_INPUT_SCALES[0]}", torch.empty_like(largest)
        yield name, scale
        if not scale.is_meta:
            fp8.require_scale(name, scale, scale.shape)
            largest.copy_(largest.maximum(scale * (1 if self.limit >= fp8.FP8_MAX else 2)))
