"""The measured times of a card's buckets, which calibrate the cost model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphs import Bucket
from hpu_runtime.core.files import replacing, require_format
from hpu_runtime.core.json_file import JsonFile
from hpu_runtime.core.plan_file import bucket_fields, read_buckets

_FORMAT, _VERSION = "hpu-runtime-timings", 1
_TIMES = ("run_seconds", "build_seconds")


@dataclass(frozen=True)
class Timing:
    bucket: Bucket
    run_seconds: float
    build_seconds: float


@dataclass(frozen=True)
class Timings:
    model: str  # its fingerprint
    chip: str
    block_size: int
    cards: int
    buckets: Sequence[Timing]

    @classmethod
    def read(cls, path: Path) -> "Timings":
        file = JsonFile.read(path, remedy="make it again with `hpu-runtime warmup --timings`")
        require_format(file, _FORMAT, _VERSION)
        buckets = [
            Timing(bucket, *map(JsonFile(f"the bucket '{bucket}' of {file.name}", entry).number, _TIMES))
            for bucket, entry in zip(read_buckets(file, _TIMES), file.items("buckets"), strict=True)
        ]
        model, chip = (str(file.values.get(key)) for key in ("model", "chip"))
        return cls(model, chip, file.integer("block_size"), file.integer("cards"), buckets)

    def write(self, path: Path) -> None:
        buckets = [bucket_fields(each.bucket) | {key: getattr(each, key) for key in _TIMES} for each in self.buckets]
        content = {"format": _FORMAT, "version": _VERSION, **vars(self), "buckets": buckets}
        with replacing(path) as draft:
            draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
