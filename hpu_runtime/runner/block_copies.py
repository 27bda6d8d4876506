"""Copies between the blocks of one cache group, as a small graph."""

from collections.abc import Sequence

import numpy as np
import torch

from hpu_runtime.core.arrays import ramps
from hpu_runtime.core.cache_spec import SPARE
from hpu_runtime.layers.context import CachingLayer
from hpu_runtime.platforms.interface import Graph, Platform


class BlockCopier:
    PAIRS = 8

    def __init__(self, layers: Sequence[CachingLayer], platform: Platform, block_size: int) -> None:
        self._layers = layers
        self._platform = platform
        self._block_size = block_size
        self._slots = platform.zeros((2 * self.PAIRS * block_size,), torch.int32)

    def graph(self) -> Graph:
        self.upload([])
        slots, layers, write_rows = self._slots, self._layers, self._platform.write_rows

        def graph() -> None:
            sources, targets = slots.long().chunk(2)
            for layer in layers:
                for cache in layer.caches:
                    write_rows(cache, targets, cache.index_select(0, sources))

        return graph

    def upload(self, pairs: Sequence[tuple[int, int]]) -> None:
        blocks = np.array([*pairs, *[(SPARE, SPARE)] * (self.PAIRS - len(pairs))]).T.ravel()
        slots = ramps(blocks * self._block_size, np.full_like(blocks, self._block_size))
        self._platform.upload(slots.astype(np.int32), self._slots)
