"""How a Whisper checkpoint wants its transcripts begun and sampled."""

from dataclasses import dataclass, replace

from hpu_runtime.core.errors import require_int
from hpu_runtime.core.json_file import JsonFile
from hpu_runtime.core.sampling_params import SamplingParams

# Far beyond any logit, yet small enough that float32 keeps the logits' order beside it.
_DECISIVE_BIAS = 1e3


@dataclass(frozen=True)
class TranscriptRules:
    start: int
    languages: list[int]  # none, for an English model
    task: list[int]  # what follows the language
    banned: list[int]
    banned_openings: list[int]

    @classmethod
    def read(cls, generation: JsonFile, config: JsonFile, vocab_size: int) -> "TranscriptRules":
        file = generation.with_defaults(**config.values)
        languages = list(file.section("lang_to_id").values.values()) if file.flag("is_multilingual", True) else []
        task = file.section("task_to_id").items("transcribe") * bool(languages) + file.items("no_timestamps_token_id")
        lists = languages, task, file.items("suppress_tokens"), file.items("begin_suppress_tokens")
        for token in (token for each in lists for token in each):
            require_int(f"a token id in {file.name}", token, 0, vocab_size - 1)
        return cls(file.integer("decoder_start_token_id", least=0, most=vocab_size - 1), *lists)

    @property
    def detection(self) -> SamplingParams:
        """Picks the likeliest language, after the start token alone."""
        return SamplingParams(temperature=0, max_tokens=1, logit_bias=dict.fromkeys(self.languages, _DECISIVE_BIAS))

    def apply(self, params: SamplingParams) -> SamplingParams:
        bias = {**dict.fromkeys(self.banned, -_DECISIVE_BIAS), **(params.logit_bias or {})}
        return replace(params, logit_bias=bias, min_tokens=max(params.min_tokens, int(bool(self.banned_openings))))
