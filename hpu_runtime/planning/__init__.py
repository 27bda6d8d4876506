"""Fit bucket plans to traffic and compare them, with no device and no weights. Every time from here is modelled."""

from hpu_runtime.planning.deployment import Deployment
from hpu_runtime.planning.export import PeerBuckets, fit_peer_buckets
from hpu_runtime.planning.plans import fit_plan, read_plan, write_plan
from hpu_runtime.planning.simulation import Outcome, simulate
from hpu_runtime.planning.trace_file import read_trace
from hpu_runtime.planning.traffic import Trace, TraceRequest

__all__ = [
    "Deployment",
    "Outcome",
    "PeerBuckets",
    "Trace",
    "TraceRequest",
    "fit_peer_buckets",
    "fit_plan",
    "read_plan",
    "read_trace",
    "simulate",
    "write_plan",
]
