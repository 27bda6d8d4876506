"""Fused RMSNorm and rotary embedding."""

import torch

from ..refusal import require
from .context import require_all


def rms_norm(data_in, gamma, epsilon, residual=None, addOneToWeight=False):
    dtypes = {tensor.dtype for tensor in (data_in, gamma, residual) if tensor is not None}
    require(len(dtypes) == 1, 15, "RMSNorm on mixed dtypes would return float32")
    require(gamma.shape == data_in.shape[-1:], 15, "RMSNorm's weight must be as long as the last dimension")
    x = data_in.float() if residual is None else data_in.float() + residual
    inverse = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * (gamma.float() + addOneToWeight)).to(data_in.dtype), inverse


def rotary(input, sin, cos, position_ids, offset, mode):
    require(input.dtype == sin.dtype == cos.dtype, 15, "rotary embedding on mixed dtypes would return float32")
    require(mode in (0, 1), 1, f"unknown rotary mode {mode}")
    require(offset == 0, 1, "a rotary offset is unverified")
    require(
        sin.shape == cos.shape and sin.shape[-1] == input.shape[-1], 15, "rotary tables must be as wide as the input"
    )
    if position_ids is not None:  # The input is then [batch, heads, tokens, width].
        sin, cos = sin.flatten(0, -2), cos.flatten(0, -2)
        require_all((position_ids >= 0) & (position_ids < len(sin)), 10, "a position is outside the rotary table")
        sin, cos = sin[position_ids].unsqueeze(1), cos[position_ids].unsqueeze(1)
    x = input.float()
    if mode == 0:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    else:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return (x * cos + turned * sin).to(input.dtype)
