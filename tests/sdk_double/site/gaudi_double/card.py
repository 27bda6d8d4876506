"""The one card of this process: acquiring it, and its memory."""

import os
from dataclasses import dataclass

import torch

from .refusal import require
from .settings import data_file, flag, is_lazy, settings

DEVICE = torch.device("hpu", 0)
FP8_MAX = data_file("gaudi-ops.json")["constants"]["float8_e4m3fn_max"][settings.chip]
LAZY_COLLECTIVES = flag("PT_HPU_ENABLE_LAZY_COLLECTIVES")
acquired = False


@dataclass
class Memory:
    limit: int
    in_use: int = 0
    peak: int = 0

    def take(self, size: int) -> None:
        if self.in_use + size > self.limit:
            raise RuntimeError(
                f"Allocation failed for size::{size}: the card has {self.limit - self.in_use} bytes free"
            )
        self.in_use += size
        self.peak = max(self.peak, self.in_use)

    def give_back(self, size: int) -> None:
        self.in_use -= size


memory = Memory(settings.memory)


def acquire() -> None:
    global acquired
    if settings.card == "no_driver":
        raise RuntimeError("Device acquire failed. No devices found.")
    if settings.card == "busy":
        raise RuntimeError("Device acquire failed.")
    require((os.environ.get("PT_HPU_LAZY_MODE", "0") != "0") == is_lazy(), 3, "PT_HPU_LAZY_MODE changed after import")
    unchanged = flag("PT_HPU_ENABLE_LAZY_COLLECTIVES") == LAZY_COLLECTIVES
    require(unchanged, 3, "PT_HPU_ENABLE_LAZY_COLLECTIVES changed after import")
    acquired = True


def require_own(device: torch.device | str | int | None) -> None:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    require(not index, 3, f"a process owns one card, which is device 0 to it, not {index}")
