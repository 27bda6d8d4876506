"""Linear layers and the embedding."""

from collections.abc import Callable, Collection, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpu_runtime.layers.context import BuildContext, Loadable
from hpu_runtime.platforms.kernels import Implementation, Kernels, Operation, cpu_objection


class StaticMatmul(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def _packing_objection(kernels: Kernels, case: object) -> str | None:
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "needs an x86 build of torch with oneDNN"
    return cpu_objection(kernels) or (None if kernels.dtype == torch.float32 else "needs float32")


# Each turns a loaded weight and bias into a function of the input.
LINEAR: Operation[Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]] = Operation(
    "linear",
    {
        "packed": Implementation("hpu_runtime.layers.cpu_matmul:pack", _packing_objection),
        "static": Implementation(f"{__name__}:StaticMatmul"),
    },
)


class Linear(Loadable):
    """One matmul for the checkpoint's layers in `parts` (name to width), whose outputs lie side by side."""

    def __init__(
        self, context: BuildContext, inputs: int, parts: Mapping[str, int], bias: bool | Collection[str] = False
    ) -> None:
        """`bias` may name the parts that have one."""
        super().__init__()
        self._parts = parts
        self._biased = parts.keys() if bias is True else bias or ()
        self._prepare = context.kernels.choose(LINEAR)
        self.weight = context.weight(sum(parts.values()), inputs)
        self.bias = context.weight(sum(parts.values())) if bias else None

    def checkpoint_slices(self) -> Iterator[tuple[str, Tensor]]:
        for kind, parameter in self.named_parameters():
            for name, rows in zip(self._parts, parameter.split(list(self._parts.values())), strict=True):
                if kind == "weight" or name in self._biased:
                    yield f"{name}.{kind}", rows
                else:
                    rows.zero_()

    def dense_weight(self) -> Tensor:
        """The [outputs, inputs] weight in the model's dtype. Call it in `finish_loading`, before the matmul is made."""
        return self.weight

    def finish_loading(self) -> None:
        self.matmul = self._prepare(self.weight, self.bias)
        del self.weight, self.bias  # the matmul keeps them, in its own form

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul(x)


class Embedding(Loadable):
    """With `tied`, it is the model's head as well: `project` gives logits."""

    def __init__(self, context: BuildContext, name: str, vocab_size: int, hidden_size: int, tied: bool) -> None:
        super().__init__()
        self._name = name
        self._prepare = context.kernels.choose(LINEAR) if tied else None
        self.weight = context.weight(vocab_size, hidden_size)

    def checkpoint_slices(self) -> Iterator[tuple[str, Tensor]]:
        yield f"{self._name}.weight", self.weight

    def finish_loading(self) -> None:
        if self._prepare is not None:
            self.project = self._prepare(self.weight, None)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.weight.index_select(0, token_ids)
