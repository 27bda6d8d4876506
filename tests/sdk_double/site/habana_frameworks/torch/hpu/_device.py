import warnings

import torch
from gaudi_double import card, transfers
from gaudi_double.refusal import typed
from gaudi_double.settings import settings

Device = torch.device | str | int | None


def init() -> None:
    card.acquire()


def is_initialized() -> bool:
    return card.acquired


def is_available() -> bool:
    return settings.card != "no_driver"


def device_count() -> int:
    return int(is_available())


def current_device() -> int:
    card.acquire()
    return 0


@typed
def set_device(device: Device) -> None:
    card.require_own(device)


def synchronize() -> None:
    transfers.wait()


def _describe(device: Device, description: str) -> str:
    if not is_available():
        warnings.warn("Device not available", stacklevel=4)
        return ""
    card.acquire()
    card.require_own(device)
    return description


@typed
def get_device_name(device: Device = None) -> str:
    return _describe(device, settings.chip)


@typed
def get_device_properties(device: Device = None) -> str:
    return _describe(device, f"(a test double of {settings.chip} with {settings.memory} bytes)")


@typed
def get_device_capability(device: Device = None) -> str:
    return _describe(device, settings.sdk)
