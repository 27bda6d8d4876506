"""All of a graph's integer inputs in one tensor, so that a pass takes one upload."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from graphs.bucket import Ints
from hpu_runtime.platforms.interface import Platform

# Keeps every array 16-byte aligned. Triton would compile a kernel again for each alignment that it met.
_ALIGNMENT = 4


class InputBuffer:
    def __init__(self, platform: Platform, filler: Mapping[str, Ints], ragged_sizes: Mapping[str, int]) -> None:
        """Starts out holding `filler`, whose arrays give the sizes of all but the ragged ones."""
        self._platform = platform
        sizes = {name: ragged_sizes.get(name, len(array)) for name, array in filler.items()}
        self.spans: dict[str, tuple[int, int]] = {}
        end = 0
        # The largest array goes last, so that its unused end is not uploaded.
        for name in sorted(sizes, key=sizes.__getitem__):
            self.spans[name] = (end, end + sizes[name])
            end += -(-sizes[name] // _ALIGNMENT) * _ALIGNMENT
        self.tensor = platform.zeros((end,), torch.int32)
        self.upload(filler)

    def upload(self, arrays: Mapping[str, Ints]) -> None:
        staging = np.empty(len(self.tensor), np.int32)
        used = 0
        for name, (start, end) in self.spans.items():
            staging[start:end][: len(arrays[name])] = arrays[name]
            used = start + len(arrays[name])
        self._platform.upload(staging, self.tensor, used)


def split(tensor: Tensor, spans: Mapping[str, tuple[int, int]], prefix: str) -> dict[str, Tensor]:
    """Views of the arrays whose names start with `prefix`, named by the rest."""
    return {name[len(prefix) :]: tensor[start:end] for name, (start, end) in spans.items() if name.startswith(prefix)}
