"""The CPU. It runs the same padded passes, directly: there is nothing to capture."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import psutil
import torch
from torch import Tensor

from hpu_runtime.platforms.interface import Graph, Platform, Traits

_CACHE_BYTES = 2 * 2**30
_WORKSPACE_BYTES = 2**29


class CpuPlatform(Platform):
    name = "cpu"
    traits = Traits(
        max_num_seqs=64,
        max_num_batched_tokens=512,
        runs_ahead=False,
        mixed_passes=False,
        flops=1.5e11,
        bytes_per_second=2e10,
        launch_seconds=2e-4,
    )
    device = torch.device("cpu")

    @staticmethod
    def is_present() -> bool:
        return True

    def describe(self) -> str:
        return f"cpu ({torch.get_num_threads()} threads)"

    def auto_dtype(self, checkpoint_dtype: str | None) -> torch.dtype:
        # Most CPUs emulate 16-bit matmuls, at a tenth of the speed.
        return torch.float32

    def room(self, utilization: float) -> int:
        return int(psutil.virtual_memory().available)

    def cache_budget(self, room: int, one_request: int) -> int:
        # The machine has other uses for its memory.
        return min(room, max(min(_CACHE_BYTES, room // 4), one_request))

    def graph_memory(self, largest: Iterable[Graph], count: int) -> int:
        # Running the largest passes to measure them would take longer than the rest of start-up.
        return _WORKSPACE_BYTES

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # NumPy's zeros cost neither time nor memory until a page is written.
        return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(*shape)

    def upload(self, source: np.ndarray, target: Tensor, used: int | None = None) -> None:
        target.numpy()[:used] = source[:used]

    def download(self, source: Tensor) -> Callable[[], np.ndarray]:
        copy = source.numpy().copy()
        return lambda: copy

    def synchronize(self) -> None:
        pass
