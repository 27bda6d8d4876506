"""Devices, behind one interface."""

from hpu_runtime.core.errors import require_choice
from hpu_runtime.platforms.cpu import CpuPlatform
from hpu_runtime.platforms.cuda import CudaPlatform
from hpu_runtime.platforms.interface import Platform

_PLATFORMS: dict[str, type[Platform]] = {"cuda": CudaPlatform, "cpu": CpuPlatform}


def open_platform(device: str = "auto") -> Platform:
    """The platform of that name, or the first one that is present."""
    require_choice("device", device, ["auto", *_PLATFORMS])
    if device == "auto":
        device = next(name for name, platform in _PLATFORMS.items() if platform.is_present())
    return _PLATFORMS[device]()


__all__ = ["Platform", "open_platform"]
