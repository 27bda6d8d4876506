"""The values that the card cannot hold."""

import torch
from torch import Tensor

from .card import FP8_MAX
from .refusal import refuse, require
from .settings import is_lazy

_INT32 = torch.iinfo(torch.int32)


def check_storable(host: Tensor) -> None:
    if host.dtype == torch.float64:
        refuse(9, "float64 would silently become float32")
    elif host.dtype == torch.int64 and is_lazy() and host.numel():
        low, high = (bound.item() for bound in host.aminmax())
        require(_INT32.min <= low and high <= _INT32.max, 9, "lazy mode stores int64 as int32, which this overflows")
    elif host.dtype == torch.float8_e4m3fn:
        require(not (host.float().abs() > FP8_MAX).any(), 14, f"an FP8 value is beyond this chip's ±{FP8_MAX:g}")


def saturate(host: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast as the card does: torch on the CPU need not clamp what overflows an FP8 format."""
    if host.dtype == torch.float8_e4m3fn:  # It may be a view of bytes that were never checked.
        check_storable(host)
    limit = {torch.float8_e4m3fn: FP8_MAX, torch.float8_e5m2: torch.finfo(torch.float8_e5m2).max}.get(dtype)
    if limit is None or host.dtype == dtype:
        return host.to(dtype)
    return host.float().clamp(-limit, limit).to(dtype)
