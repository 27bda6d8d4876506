"""Run language models through a small, planned set of static graphs."""

from typing import TYPE_CHECKING, Any

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.outputs import CompletionOutput, Logprob, RequestOutput, Stats
from hpu_runtime.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_runtime.engine.llm import LLM

__all__ = ["LLM", "CompletionOutput", "InputError", "Logprob", "RequestOutput", "SamplingParams", "Stats"]


def __getattr__(name: str) -> Any:
    # LLM needs torch, which takes seconds to import and which --help and bucket planning do without.
    if name == "LLM":
        from hpu_runtime.engine.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
