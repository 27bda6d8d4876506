"""How a mixture of experts chooses its experts, and their sizes."""

from dataclasses import dataclass

from hpu_runtime.core.errors import InputError, require_choice, require_int, require_number

_MOST_EXPERTS = 4096


@dataclass(frozen=True, kw_only=True)
class RoutingConfig:
    num_experts: int
    top_k: int
    scoring: str = "softmax"  # or "sigmoid"
    renormalize: bool = True
    # Experts lie in `groups` equal groups, and are chosen from the best `top_groups` of them.
    groups: int = 1
    top_groups: int = 1
    correction_bias: bool = False  # a learned bias steers the choice, but not the weights
    scale: float = 1.0

    def __post_init__(self) -> None:
        require_int("the number of experts", self.num_experts, 1, _MOST_EXPERTS)
        require_choice("the router's scoring", self.scoring, ["softmax", "sigmoid"])
        require_number("the router's scale", self.scale, 0, exclusive=True)
        require_int("the number of expert groups", self.groups, 1, self.num_experts)
        require_int("the number of chosen groups", self.top_groups, 1, self.groups)
        if self.num_experts % self.groups:
            raise InputError(f"{self.num_experts} experts do not form {self.groups} equal groups; change either")
        require_int("the number of experts a token", self.top_k, 1, self.num_experts // self.groups * self.top_groups)


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    routing: RoutingConfig
    inner_size: int
    layers: frozenset[int]  # the others have a dense MLP
    shared_inner_size: int = 0  # of the expert that every token visits
