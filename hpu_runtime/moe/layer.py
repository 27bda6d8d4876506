"""The MoE layer: a router, routed experts and perhaps a shared one."""

from collections.abc import Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpu_runtime.core.feed_forward_config import MoeConfig
from hpu_runtime.layers.context import BuildContext, Loadable
from hpu_runtime.layers.mlp import MLP
from hpu_runtime.moe.choice import choose_experts
from hpu_runtime.moe.routing import route
from hpu_runtime.moe.spec import ExpertsSpec, ExpertWeights, Projection

# The spellings of published checkpoints, and of transformers 5. The first of each is assumed if none is found.
_MODULES = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
_STACKED = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
    ("experts.up_proj", "experts.down_proj"),
)
_ONE_BY_ONE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class _Weights(Loadable):
    def __init__(self, context: BuildContext, config: MoeConfig, spec: ExpertsSpec, layer: str) -> None:
        super().__init__()
        self._layer = layer
        self._stored: Collection[str] = ()
        self._gated, self._inputs_first = spec.gated, config.inputs_first
        router_dtype = torch.float32 if config.float32_router else None
        self.router = context.weight(spec.num_experts, spec.hidden_size, dtype=router_dtype)
        self.up, self.down = (context.weight(*shape) for shape in spec.weight_shapes)
        self.bias = context.weight(spec.num_experts, dtype=torch.float32) if config.routing.correction_bias else None

    def note_checkpoint(self, names: Collection[str]) -> None:
        self._stored = names

    def checkpoint_slices(self) -> Iterator[tuple[str, Tensor]]:
        spellings = [(f"{self._layer}.{module}", router) for module in _MODULES for router in _ROUTERS]
        prefix, router = next((each for each in spellings if ".".join(each) in self._stored), spellings[0])
        yield f"{prefix}.{router}", self.router
        if self.bias is not None:
            yield f"{prefix}.gate.e_score_correction_bias", self.bias
        for parts in _ONE_BY_ONE:
            if any(f"{prefix}.experts.0.{part}.weight" in self._stored for part in parts):
                for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
                    names = (f"{prefix}.experts.{expert}.{part}.weight" for part in parts[not self._gated :])
                    yield from zip(names, (*up.chunk(1 + self._gated), down), strict=True)
                return
        stacked = next((pair for pair in _STACKED if f"{prefix}.{pair[0]}" in self._stored), _STACKED[0])
        for name, weight in zip(stacked, (self.up, self.down), strict=True):
            yield f"{prefix}.{name}", weight.mT if self._inputs_first else weight


class MoE(nn.Module):
    """`layer` is the name in the checkpoint of the block that holds it."""

    def __init__(self, context: BuildContext, config: MoeConfig, hidden_size: int, layer: str) -> None:
        super().__init__()
        self._routing = routing = config.routing
        spec = ExpertsSpec(
            num_experts=routing.num_experts,
            top_k=routing.top_k,
            hidden_size=hidden_size,
            inner_size=config.inner_size,
            activation=config.activation,
            weights_on_input=config.weights_on_input,
        )
        self.experts = choose_experts(spec, context.kernels)
        self.weights = _Weights(context, config, spec, layer)
        self.shared = None
        if config.shared:
            self.shared = MLP(context, config.shared, hidden_size, f"{layer}.{config.shared_name}")

    def forward(self, x: Tensor, twins: Tensor | None = None) -> Tensor:
        """`twins` is as in `route`."""
        weights = self.weights
        routing = route(F.linear(x.to(weights.router.dtype), weights.router), self._routing, weights.bias, twins)
        out = self.experts(x, ExpertWeights(Projection(weights.up), Projection(weights.down)), routing)
        return out if self.shared is None else out + self.shared(x)

    def describe(self, tokens: int) -> str:
        """What runs a pass of so many tokens, and why."""
        experts, reason = self.experts.select(min(tokens, self.experts.spec.chunk_tokens))
        return f"{experts.name}: {reason}"
