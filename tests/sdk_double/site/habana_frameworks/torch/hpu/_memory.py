from gaudi_double import card
from gaudi_double.refusal import typed

from ._device import Device


@typed
def memory_stats(device: Device = None) -> dict:
    card.acquire()
    card.require_own(device)
    return {"Limit": card.memory.limit, "InUse": card.memory.in_use, "MaxInUse": card.memory.peak}


def mem_get_info(device: Device = None) -> tuple[int, int]:
    stats = memory_stats(device)
    return stats["Limit"] - stats["InUse"], stats["Limit"]


def memory_reserved(device: Device = None) -> int:
    return memory_stats(device)["Limit"]


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["InUse"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["MaxInUse"]


def reset_peak_memory_stats(device: Device = None) -> None:
    card.memory.peak = memory_allocated(device)
