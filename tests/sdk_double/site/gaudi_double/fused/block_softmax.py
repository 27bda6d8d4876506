"""The two halves of a softmax over blocks of keys."""

import math

import torch
import torch.nn.functional as F

from ..refusal import require
from ..settings import settings
from ..values import saturate
from .context import UNDEFINED, require_all

_EMPTY_BLOCK = "a block has a usage of 0, or scores that are not finite"


def block_softmax(attn, block_bias, block_ind, output_scale, output_dtype, fp8_exp):
    require(attn.dim() == 5 and block_bias.dim() == 5, 15, "block_softmax takes 5-D scores and bias")
    require_all(block_ind >= -1, 10, "a block indicator is below -1")
    padding = (block_ind == -1).view(-1, 1, 1, 1, 1)
    scores = attn.float() + block_bias
    maxes = scores.amax(-1, keepdim=True)
    require_all(maxes.isfinite() | padding, 15, _EMPTY_BLOCK)
    weights = (scores - maxes).exp().masked_fill(padding, 0)
    lanes = 1 if settings.chip == "GAUDI2" else 256 // attn.element_size()

    def statistic(values):
        flat = values.masked_fill(padding, UNDEFINED).flatten(1)
        return F.pad(flat, (0, -flat.shape[1] % lanes), value=UNDEFINED).to(attn.dtype)

    output = saturate(weights * output_scale, output_dtype or attn.dtype)
    return output, statistic(maxes), statistic(weights.sum(-1, keepdim=True))


def adjustment(block_maxes, block_sums, block_groups, batch_size, out_shape, attn_fused_mult, **options):
    require(not options["is_staged"], 1, "the semantics of the staged adjustment are unverified")
    require(out_shape is not None or block_maxes.dim() == 5, 15, "without out_shape, block_maxes must be 5-D")
    alike = block_maxes.dtype == block_sums.dtype and block_maxes.shape == block_sums.shape
    require(alike, 15, "block maxima and sums differ in dtype or shape")
    require(block_maxes.dtype in (torch.float32, torch.bfloat16), 15, "block statistics must be bf16 or fp32")
    require(block_groups.shape == block_maxes.shape[:1], 15, "block_groups must have one entry a block")
    require_all(
        (block_groups >= -1) & (block_groups < batch_size), 10, "a block's group is outside -1 to batch_size - 1"
    )
    shape = list(out_shape or block_maxes.shape)
    if attn_fused_mult is not None:
        shape[-1] = 1
    maxes, sums = (values.flatten(1)[:, : math.prod(shape[1:])].float() for values in (block_maxes, block_sums))
    padding = (block_groups == -1)[:, None]
    require_all((maxes.isfinite() & (sums > 0)) | padding, 15, _EMPTY_BLOCK)

    groups = (block_groups.long()[:, None] + 1).expand_as(maxes)  # Padding forms group 0.
    per_group = torch.zeros(batch_size + 1, maxes.shape[1])
    weights = (maxes - per_group.scatter_reduce(0, groups, maxes, "amax", include_self=False).gather(0, groups)).exp()
    factors = weights / per_group.scatter_add(0, groups, weights * sums).gather(0, groups)
    factors = factors.masked_fill(padding, UNDEFINED).view(shape)
    if attn_fused_mult is not None:
        factors = factors * attn_fused_mult
    return saturate(factors * options["output_scale"], options["output_dtype"] or block_maxes.dtype)
