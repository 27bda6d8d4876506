"""The forms that a prompt may take, checked and turned into token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpu_runtime.core.errors import InputError, require_int
from hpu_runtime.core.sampling_params import SamplingParams
from hpu_runtime.loading.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any] | list[int]

# Text that is longer than this for each allowed token is refused without being tokenized.
_MOST_CHARACTERS_A_TOKEN = 128


@dataclass(frozen=True)
class PromptReader:
    tokenizer: Tokenizer | None
    vocab_size: int
    max_model_len: int

    def read(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        """The prompt's text, if it has one, and its token ids."""
        if isinstance(prompt, list):
            return None, self._checked(prompt)
        fields: Mapping[str, Any] = {"prompt": prompt} if isinstance(prompt, str) else prompt
        keys = set(fields) if isinstance(fields, Mapping) else set()
        if keys and keys <= {"prompt_token_ids", "prompt"} and fields.get("prompt_token_ids") is not None:
            text, token_ids = fields.get("prompt"), fields["prompt_token_ids"]
        elif keys == {"prompt"} and isinstance(fields["prompt"], str):
            text, token_ids = fields["prompt"], self._encode(fields["prompt"], add_special_tokens=True)
        elif "messages" in keys and keys <= {"messages", "chat_template_kwargs"}:
            if not isinstance(options := fields.get("chat_template_kwargs") or {}, Mapping):
                raise InputError("chat_template_kwargs must be a dict")
            options = {"add_generation_prompt": True, **options}
            text = self._need_tokenizer("chat").render_chat(_plain_messages(fields["messages"]), options)
            token_ids = self._encode(text, add_special_tokens=False)  # the template wrote them
        else:
            raise InputError("it must be a string, or a dict with one of prompt, prompt_token_ids and messages")
        return text, self._checked(token_ids)

    def check(self, params: SamplingParams) -> None:
        """Refuse the options that this model cannot honour, and any that were changed to a bad value."""
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, or one a prompt, not {type(params).__name__}")
        params.check()
        if params.stop_strings:
            self._need_tokenizer("stop strings")
        for name, tokens in (("stop_token_ids", params.stop_token_ids), ("logit_bias", params.logit_bias)):
            require_int(f"a token id in {name} (the vocabulary bounds it)", max(tokens or [0]), 0, self.vocab_size - 1)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self.max_model_len * _MOST_CHARACTERS_A_TOKEN:
            raise self._too_long(f"{len(text)} characters")
        return self._need_tokenizer("text").encode(text, add_special_tokens) if text else []

    def _checked(self, token_ids: Any) -> list[int]:
        if hasattr(token_ids, "tolist"):  # NumPy's and torch's
            token_ids = token_ids.tolist()
        if not isinstance(token_ids, Sequence) or isinstance(token_ids, str | bytes):
            raise InputError("prompt_token_ids must be a list of whole numbers")
        if not token_ids:
            raise InputError("it is empty; give at least one token")
        if len(token_ids) >= self.max_model_len:
            raise self._too_long(f"{len(token_ids)} tokens")
        if not all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, token_ids))):
            raise InputError("prompt_token_ids must be a flat list of whole numbers")
        for token in (min(token_ids), max(token_ids)):
            if not 0 <= token < self.vocab_size:
                raise InputError(f"token id {token} is outside the vocabulary; use ids from 0 to {self.vocab_size - 1}")
        return list(map(int, token_ids))

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"it is too long: {size} leave no room for output within max_model_len ({self.max_model_len} tokens); "
            "shorten it, or raise max_model_len"
        )

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"no tokenizer is loaded for {purpose}; use token ids, or a checkpoint with a tokenizer")
        return self.tokenizer


def _plain_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("messages is empty or not a list; give a list of dicts with a role and content")
    plain = []
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError("each message must be a dict with a role and content")
        content = message.get("content", "") if "tool_calls" in message else message.get("content")
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str) and "tool_calls" not in message:
            raise InputError("a message's content must be a string or a list of text parts; this model reads only text")
        plain.append({**message, "content": content or ""})
    if not any(message["content"] for message in plain):
        raise InputError("it is empty; give a message with some content")
    return plain
