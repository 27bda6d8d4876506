"""The scales of an fp8 cache, from the checkpoint if it has them."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from hpu_runtime.layers.context import BuildContext, Loadable
from hpu_runtime.quantization import fp8

_SPELLINGS = (
    ("k_scale", "v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("kv_scale",),
)


class CacheScales(Loadable):
    """Holds the keys' scale and the values'. Both are 1 unless the attention sublayer `name` stores its own."""

    def __init__(self, context: BuildContext, name: str) -> None:
        super().__init__()
        self._name = name
        self._stored: list[str] = []
        self._stretch = fp8.scale_growth(context.kernels.platform.traits.fp8_limit)
        self.scales = context.weight(2, dtype=torch.float32)

    def note_checkpoint(self, names: Collection[str]) -> None:
        spellings = ([f"{self._name}.{part}" for part in parts] for parts in _SPELLINGS)
        self._stored = next((each for each in spellings if any(name in names for name in each)), [])

    def checkpoint_slices(self) -> Iterator[tuple[str, Tensor]]:
        return zip(self._stored, self.scales.split(1), strict=False)

    def finish_loading(self) -> None:
        scales = torch.ones(2)
        if self._stored:
            scales = self.scales.cpu()[: len(self._stored)].expand(2) * self._stretch
            fp8.require_scale(" or ".join(self._stored), scales, (2,))
        self.scales.copy_(scales)
