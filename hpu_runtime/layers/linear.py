"""Linear layers and the embedding."""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpu_runtime.layers.context import BuildContext, Loadable
from hpu_runtime.platforms.kernels import Implementation, Kernels, Operation


class StaticMatmul:
    @staticmethod
    def pack(weight: Tensor) -> Tensor:
        return weight

    @staticmethod
    def apply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)


class OneDnnMatmul(StaticMatmul):
    """Plain `F.linear` repacks the weight on every call, which takes most of a small batch's time."""

    @staticmethod
    def pack(weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight, 32)

    @staticmethod
    def apply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _onednn_objection(kernels: Kernels, case: object) -> str | None:
    if kernels.platform.name != "cpu" or kernels.dtype != torch.float32:
        return "needs float32 on the CPU"
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "needs an x86 build of torch with oneDNN"
    return None


LINEAR: Operation[type[StaticMatmul]] = Operation(
    "linear",
    {
        "onednn": Implementation(f"{__name__}:OneDnnMatmul", _onednn_objection),
        "static": Implementation(f"{__name__}:StaticMatmul"),
    },
)


class Linear(Loadable):
    """One matmul for the checkpoint's layers in `parts` (name to width), whose outputs lie side by side."""

    def __init__(self, context: BuildContext, inputs: int, parts: Mapping[str, int], bias: bool = False) -> None:
        super().__init__()
        self._parts = parts
        self._matmul = context.kernels.choose(LINEAR)
        self.weight = context.weight(sum(parts.values()), inputs)
        self.bias = context.weight(sum(parts.values())) if bias else None

    def checkpoint_slices(self) -> Iterator[tuple[str, Tensor]]:
        for kind, parameter in self.named_parameters():
            for name, rows in zip(self._parts, parameter.split(list(self._parts.values())), strict=True):
                yield f"{name}.{kind}", rows

    def finish_loading(self) -> None:
        self.weight = nn.Parameter(self._matmul.pack(self.weight.data), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self._matmul.apply(x, self.weight, self.bias)


class Embedding(Loadable):
    def __init__(self, context: BuildContext, name: str, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self._name = name
        self._matmul = context.kernels.choose(LINEAR)
        self.weight = context.weight(vocab_size, hidden_size)

    def checkpoint_slices(self) -> Iterator[tuple[str, Tensor]]:
        yield f"{self._name}.weight", self.weight

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.weight.index_select(0, token_ids)

    def project(self, hidden: Tensor) -> Tensor:
        """Logits, for a model whose head is tied to its embedding."""
        return self._matmul.apply(hidden, self.weight, None)
