"""What `launch.environment` asked for, and the two data files."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    chip: str
    sdk: str
    torch_build: str
    torch_version: str
    card: str
    memory: int
    block_size: int
    faults: dict[str, str]
    report: str | None
    device_guard: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.sdk.split(".")[:3])


settings = Settings(**json.loads(os.environ["GAUDI_DOUBLE"]))


@cache
def data_file(name: str) -> dict:
    return json.loads((Path(__file__).parents[2] / "data" / name).read_text())


@cache
def is_lazy() -> bool:
    return os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"


def flag(name: str, default: bool = False) -> bool:
    return os.environ.get(name, str(default)).lower() in ("1", "true", "on", "yes")
