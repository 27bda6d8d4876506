from enum import IntEnum

from gaudi_double import card
from gaudi_double.settings import settings

synDeviceType = IntEnum("synDeviceType", ["synDeviceGaudi2", "synDeviceGaudi3"])


def _get_device_type() -> int:
    card.acquire()
    return synDeviceType[f"synDevice{settings.chip.title()}"]
