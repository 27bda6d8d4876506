"""The gated MLP."""

from torch import Tensor, nn

from hpu_runtime.layers.activation import GATED_SILU
from hpu_runtime.layers.context import BuildContext
from hpu_runtime.layers.linear import Linear


class MLP(nn.Module):
    def __init__(self, context: BuildContext, name: str, hidden: int, inner: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_and_up = Linear(context, hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias)
        self._activate = context.kernels.choose(GATED_SILU)
        self.down = Linear(context, inner, {f"{name}.down_proj": hidden}, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self._activate(self.gate_and_up(x)))
