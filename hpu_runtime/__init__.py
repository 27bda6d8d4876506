"""Run language models through a small, planned set of static graphs."""

import importlib
from typing import TYPE_CHECKING, Any

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.outputs import CompletionOutput, Logprob, RequestOutput, Stats
from hpu_runtime.core.sampling_params import SamplingParams
from hpu_runtime.core.version import __version__

if TYPE_CHECKING:
    from hpu_runtime.engine.llm import LLM
    from hpu_runtime.engine.warmup import warmup

__all__ = [
    "LLM",
    "CompletionOutput",
    "InputError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "Stats",
    "__version__",
    "warmup",
]
# These need torch, which takes seconds to import and which --help and bucket planning do without.
_NEED_TORCH = {"LLM": "hpu_runtime.engine.llm", "warmup": "hpu_runtime.engine.warmup"}


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        importlib.import_module("hpu_runtime.platforms")  # first, as it imports torch with care
        return getattr(importlib.import_module(_NEED_TORCH[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
