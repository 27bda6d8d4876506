"""The Gaudi SDK's fused ops for the two parts of flat paged attention."""

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from torch import Tensor


def masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    # Causality and windows are in the mask: the op's own flags cannot express packing or cached context.
    softmax_mode = "fp32" if query.dtype == torch.bfloat16 else "None"
    heads_first = (x.transpose(0, 1)[None] for x in (query, key, value))
    mask = bias[None, None] if bias.dim() == 2 else bias[None]
    attended = FusedSDPA.apply(*heads_first, mask, 0.0, False, scale, softmax_mode, True)
    return attended[0].transpose(0, 1)


def block_factors(maxima: Tensor, sums: Tensor, groups: Tensor, mapping: Tensor) -> Tensor:
    # Filler counts as one more row, so that its factors are defined and finite.
    rows = mapping.shape[1] + 1
    return torch.ops.hpu.block_softmax_adjustment(maxima[..., None], sums[..., None], groups, rows)[..., 0]
