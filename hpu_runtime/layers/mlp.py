"""The MLP, gated or plain."""

from torch import Tensor, nn

from hpu_runtime.core.feed_forward_config import MlpConfig
from hpu_runtime.layers.activation import ACTIVATE
from hpu_runtime.layers.context import BuildContext
from hpu_runtime.layers.linear import Linear


class MLP(nn.Module):
    def __init__(self, context: BuildContext, config: MlpConfig, hidden_size: int, name: str) -> None:
        super().__init__()
        self._activation, self._gated = config.activation, config.gated
        width = config.inner_size * (1 + config.gated) // len(config.inputs)
        self.up = Linear(context, hidden_size, {f"{name}.{part}": width for part in config.inputs}, config.bias)
        self._activate = context.kernels.choose(ACTIVATE)
        self.down = Linear(context, config.inner_size, {f"{name}.{config.output}": hidden_size}, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self._activate(self.up(x), self._activation, self._gated))
