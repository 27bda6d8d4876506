"""Buckets, the plans that list them, and the graphs built for them. Knows no model and no device."""

from graphs.bucket import Bucket, Limits
from graphs.cost import CostModel
from graphs.cover import Coverer, Pass
from graphs.fit import default_plan
from graphs.graph_set import GraphSet, SealedError
from graphs.padding import worst_padding
from graphs.plan import Plan, PlanError

__all__ = [
    "Bucket",
    "CostModel",
    "Coverer",
    "GraphSet",
    "Limits",
    "Pass",
    "Plan",
    "PlanError",
    "SealedError",
    "default_plan",
    "worst_padding",
]
