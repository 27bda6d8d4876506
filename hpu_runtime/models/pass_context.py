"""What blocks are handed: the stream between them, and what the prologue makes once for all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hpu_runtime.layers.context import Write

# The last sublayer's output and the residual stream. The next norm adds them, in the same kernel.
Stream = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class PassContext:
    positions: Tensor
    angles: Mapping[str, tuple[Tensor, Tensor]]  # cosines and sines, by the `repr` of a rotary setting
    metadata: Mapping[str, Any]  # by cache group
    twins: Tensor  # for routing
    deep_features: Sequence[Tensor] = ()  # of pictures, added after the first blocks; zeros for text
    # Layers leave here what must be written after their region.
    writes: list[Write] = field(default_factory=list)
