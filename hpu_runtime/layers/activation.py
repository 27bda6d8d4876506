"""The gated activation of an MLP."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from hpu_runtime.platforms.kernels import Implementation, Operation, triton_objection


def gated_silu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


GATED_SILU: Operation[Callable[[Tensor], Tensor]] = Operation(
    "activation",
    {
        "triton": Implementation("hpu_runtime.layers.triton_layers:gated_silu", triton_objection),
        "static": Implementation(f"{__name__}:gated_silu"),
    },
)
