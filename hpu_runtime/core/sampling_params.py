"""How to choose tokens, and when to stop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hpu_runtime.core.errors import InputError, require_flag, require_int, require_number
from hpu_runtime.core.json_file import JsonFile

MAX_LOGPROBS = 20
_MOST_COMPLETIONS = 16_384
_NEUTRAL: Mapping[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(kw_only=True)
class SamplingParams:
    """The fields are vLLM's. Those from `temperature` to `repetition_penalty` default to the checkpoint's."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        for name, most, exclusive in (
            ("temperature", math.inf, False),
            ("top_p", 1, True),
            ("min_p", 1, False),
            ("repetition_penalty", math.inf, True),
        ):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), 0, most, exclusive=exclusive)
        for name, least, most in (
            ("top_k", -1, math.inf),
            ("seed", -(2**63), 2**64 - 1),
            ("max_tokens", 1, math.inf),
            ("logprobs", 0, MAX_LOGPROBS),
            ("prompt_logprobs", 0, MAX_LOGPROBS),
        ):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name), least, most)
        require_number("presence_penalty", self.presence_penalty, -2, 2)
        require_number("frequency_penalty", self.frequency_penalty, -2, 2)
        require_int("n", self.n, 1, _MOST_COMPLETIONS)
        require_int("min_tokens (which max_tokens bounds)", self.min_tokens, 0, self.max_tokens or math.inf)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "detokenize"):
            require_flag(name, getattr(self, name))
        self._check_collections()

    def _check_collections(self) -> None:
        if not isinstance(self.stop, Sequence | None) or not all(isinstance(s, str) and s for s in self.stop_strings):
            raise InputError("stop must be a string or a list of strings, none of them empty")
        if self.stop_strings and not self.detokenize:
            raise InputError("stop strings need text; leave detokenize on, or use stop_token_ids")
        if not isinstance(self.stop_token_ids, Sequence | None):
            raise InputError("stop_token_ids must be a list of token ids")
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        for token in self.stop_token_ids or ():
            require_int("an entry of stop_token_ids", token, 0)
        for token, bias in (self.logit_bias or {}).items():
            require_int("a key of logit_bias", token, 0)
            require_number(f"logit_bias[{token}]", bias, -math.inf)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


@dataclass(frozen=True)
class GenerationDefaults:
    """What a checkpoint says about sampling and stopping."""

    params: SamplingParams
    do_sample: bool
    end_token_ids: frozenset[int]
    max_new_tokens: int | None

    @classmethod
    def read(
        cls, generation: JsonFile, config: JsonFile, vocab_size: int, tokenizer_end: int | None
    ) -> "GenerationDefaults":
        ends = [
            *generation.items("eos_token_id"),
            *config.items("eos_token_id"),
            *config.section("text_config").items("eos_token_id"),
        ]
        try:
            params = SamplingParams(**{name: generation.values.get(name) for name in _NEUTRAL})  # type: ignore[arg-type]
            for token in ends:
                require_int("eos_token_id", token, -1)
        except InputError as error:
            raise InputError(f"in the checkpoint's {generation.name}, {error}") from error
        vocabulary = range(vocab_size)
        return cls(
            params,
            do_sample=generation.flag("do_sample", _asks_for_sampling(params)),
            end_token_ids=frozenset(t for t in (*ends, tokenizer_end) if t is not None and t in vocabulary),
            max_new_tokens=generation.integer("max_new_tokens") if generation.has("max_new_tokens") else None,
        )

    def resolve(self, params: SamplingParams) -> SamplingParams:
        """Fill every open field. Decoding is greedy unless the caller or the checkpoint asks for sampling."""
        values = {}
        for name, neutral in _NEUTRAL.items():
            given, default = getattr(params, name), getattr(self.params, name)
            values[name] = given if given is not None else default if default is not None else neutral
        if not (self.do_sample or _asks_for_sampling(params)):
            values["temperature"] = 0.0
        ends = () if params.ignore_eos else self.end_token_ids
        return replace(params, **values, stop_token_ids=sorted({*(params.stop_token_ids or ()), *ends}))


def _asks_for_sampling(params: SamplingParams) -> bool:
    options = (params.temperature, params.top_k, params.top_p, params.min_p, params.seed)
    return params.n > 1 or any(option is not None for option in options)
