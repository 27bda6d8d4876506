"""The Mamba2 mixer, which holds its own pools of state."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hpu_runtime.core.cache_spec import StateSpec
from hpu_runtime.core.mixer_config import MambaConfig
from hpu_runtime.layers.context import BuildContext, CachingLayer, Loadable, MetadataBuilder, Write, apply_writes
from hpu_runtime.layers.linear import Linear
from hpu_runtime.mamba.metadata import Mamba2MetadataBuilder
from hpu_runtime.mamba.operations import CONVOLUTION, GATED_NORM, SCAN
from hpu_runtime.mamba.static import Dynamics


class _Weights(Loadable):
    def __init__(self, context: BuildContext, spec: StateSpec, conv_bias: bool, name: str) -> None:
        super().__init__()
        self._name = name
        self.conv = context.weight(spec.conv_width, spec.conv_channels)
        self.conv_bias = context.weight(spec.conv_channels) if conv_bias else None
        self.a, self.d, self.dt_bias = (context.weight(spec.num_heads, dtype=torch.float32) for _ in range(3))
        self.norm = context.weight(spec.inner_size)

    def checkpoint_slices(self) -> Iterator[tuple[str, Tensor]]:
        targets = {
            "conv1d.weight": self.conv.t()[:, None],
            "conv1d.bias": self.conv_bias,
            "A_log": self.a,
            "D": self.d,
            "dt_bias": self.dt_bias,
            "norm.weight": self.norm,
        }
        return ((f"{self._name}.{name}", target) for name, target in targets.items() if target is not None)

    def finish_loading(self) -> None:
        self.a.copy_(-self.a.exp())


class MambaMixer(CachingLayer):
    spec: StateSpec

    def __init__(self, context: BuildContext, config: MambaConfig, hidden_size: int, name: str) -> None:
        super().__init__()
        self._context = context
        self._config = config
        spec = self.spec = config.cache_spec(context.cache)
        self._group = spec.group
        self._convolution = context.kernels.choose(CONVOLUTION, spec)
        self._scan = context.kernels.choose(SCAN, spec)
        self._norm = context.kernels.choose(GATED_NORM, spec)
        self._projected = [spec.inner_size, spec.conv_channels, spec.num_heads]
        self._convolved = [spec.inner_size, *[spec.num_groups * spec.state_size] * 2]
        self.in_proj = Linear(context, hidden_size, {f"{name}.in_proj": sum(self._projected)}, config.projection_bias)
        self.weights = _Weights(context, spec, config.conv_bias, name)
        self.out_proj = Linear(context, spec.inner_size, {f"{name}.out_proj": hidden_size}, config.projection_bias)
        self._pools: tuple[Tensor, ...] = ()

    def builder(self) -> MetadataBuilder:
        return Mamba2MetadataBuilder(self.spec, self._scan.chunk_size)

    def allocate(self, size: int) -> None:
        spec, zeros = self.spec, self._context.kernels.platform.zeros
        self._pools = (
            zeros((size, spec.conv_width - 1, spec.conv_channels), self._context.dtype),
            zeros((size, spec.num_heads, spec.head_dim, spec.state_size), getattr(torch, spec.ssm_dtype)),
        )

    @property
    def caches(self) -> tuple[Tensor, ...]:
        return self._pools

    def forward(self, hidden: Tensor, metadata: Mapping[str, Any], writes: list[Write]) -> Tensor:
        """In a compiled region, the new states are added to `writes`, for the caller to apply after it."""
        config, weights, pass_, (conv_pool, ssm_pool) = self._config, self.weights, metadata[self._group], self._pools
        gate, inputs, dt = self.in_proj(hidden).split(self._projected, 1)
        inputs, conv_writes = self._convolution.convolve(inputs, weights.conv, weights.conv_bias, conv_pool, pass_)
        x, b, c = inputs.split(self._convolved, 1)
        heads, groups = (-1, config.num_heads, config.head_dim), (-1, config.num_groups, config.state_size)
        dynamics = Dynamics(weights.a, weights.d, weights.dt_bias, config.dt_limits)
        y, ssm_writes = self._scan.scan(x.view(heads), dt, b.view(groups), c.view(groups), dynamics, ssm_pool, pass_)
        if torch.compiler.is_compiling():
            writes += conv_writes + ssm_writes
        else:  # held back, every layer's new states would be in memory at once
            apply_writes(conv_writes + ssm_writes)
        return self.out_proj(self._norm(y.flatten(1), gate, weights.norm, config.num_groups, config.norm_eps))
