"""The Gaudi SDK's fused ops for the two parts of flat paged attention, and for encoders."""

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from torch import Tensor

from hpu_runtime.attention import encoder


def masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    # Causality and windows are in the mask: the op's own flags cannot express packing or cached context.
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return _fused(query, key, value, bias[None, None] if bias.dim() == 2 else bias[None], scale)[0].transpose(0, 1)


def encoder_attention(query: Tensor, key: Tensor, value: Tensor, segments: encoder.Segments | None) -> Tensor:
    return encoder.attend(query, key, value, segments, _fused)


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
    softmax_mode = "fp32" if query.dtype == torch.bfloat16 else "None"
    return FusedSDPA.apply(query, key, value, mask, 0.0, False, scale or query.shape[-1] ** -0.5, softmax_mode, True)


def block_factors(maxima: Tensor, sums: Tensor, groups: Tensor, mapping: Tensor) -> Tensor:
    # Filler counts as one more row, so that its factors are defined and finite.
    rows = mapping.shape[1] + 1
    return torch.ops.hpu.block_softmax_adjustment(maxima[..., None], sums[..., None], groups, rows)[..., 0]
