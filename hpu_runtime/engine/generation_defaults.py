"""What a checkpoint says about sampling and stopping."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hpu_runtime.core.errors import InputError, require_int
from hpu_runtime.core.json_file import JsonFile
from hpu_runtime.core.sampling_params import SamplingParams

_NEUTRAL: Mapping[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class GenerationDefaults:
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
