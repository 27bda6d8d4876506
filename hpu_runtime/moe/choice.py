"""The table of experts implementations."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hpu_runtime.moe.experts import Experts
from hpu_runtime.moe.routing import Routing
from hpu_runtime.moe.spec import ExpertsSpec, ExpertWeights, Projection
from hpu_runtime.platforms.kernels import Implementation, Kernels, Operation, Trial, triton_objection

Factory = Callable[[ExpertsSpec, Kernels], Experts]


def _implementation(target: str, needs_triton: bool = False, label: str = "") -> Implementation:
    plain = Implementation(f"hpu_runtime.moe.{target}", label=label)

    def objection(kernels: Kernels, spec: ExpertsSpec) -> str | None:
        return (triton_objection(kernels) if needs_triton else None) or plain.load()(spec, kernels).objection()

    return replace(plain, objection=objection)


def _trial_spec(spec: ExpertsSpec) -> ExpertsSpec:
    return ExpertsSpec(num_experts=4, top_k=2, hidden_size=spec.hidden_size, inner_size=128, activation=spec.activation)


def _trial_inputs(spec: ExpertsSpec, dtype: torch.dtype, generator: torch.Generator) -> list[Tensor]:
    shapes = (6, spec.hidden_size), *_trial_spec(spec).weight_shapes
    x, up, down = (torch.randn(shape, generator=generator) for shape in shapes)
    factors, ids = torch.rand(6, 4, generator=generator).topk(2)
    return [x.to(dtype), (up * spec.hidden_size**-0.5).to(dtype), down.to(dtype), factors, ids.int()]


def _trial_call(experts: Experts, x: Tensor, up: Tensor, down: Tensor, factors: Tensor, ids: Tensor) -> Tensor:
    return experts(x, ExpertWeights(Projection(up), Projection(down)), Routing(factors, ids))


EXPERTS: Operation[Factory] = Operation(
    "moe",
    {
        "hpu": _implementation("hpu_experts:HpuExperts", label="mixture_of_experts"),
        "cuda": _implementation("fallback:TritonOrCutlassExperts", needs_triton=True),
        "triton": _implementation("triton_experts:TritonExperts", needs_triton=True),
        "cutlass": _implementation("cutlass_experts:CutlassExperts", needs_triton=True),
        "ragged": _implementation("static_experts:RaggedExperts"),
        "static": _implementation("static_experts:StaticExperts"),
    },
    Trial(_trial_inputs, _trial_call, bind=lambda factory, spec, kernels: factory(_trial_spec(spec), kernels)),
)


def choose_experts(spec: ExpertsSpec, kernels: Kernels) -> Experts:
    """The best implementation for the case. If there is none, the error lists each one's reason."""
    return kernels.choose(EXPERTS, spec)(spec, kernels)
