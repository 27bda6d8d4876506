"""Text to token ids and back, through the checkpoint's own tokenizer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.json_file import JsonFile

_PROCESSOR_TEMPLATE = "chat_template.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer  # seconds of imports, which token-only use does without

        try:
            self.transformers = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise InputError(
                f"cannot load the tokenizer in {folder} ({error}); download it again, or set skip_tokenizer_init"
            ) from error
        if (folder / _PROCESSOR_TEMPLATE).exists() and not (folder / "chat_template.jinja").exists():
            # The tokenizer's own template may know nothing of pictures.
            self.transformers.chat_template = JsonFile.read(folder / _PROCESSOR_TEMPLATE).values.get("chat_template")
        # Prompts are measured against max_model_len, with a better message than the tokenizer's warning.
        self.transformers.model_max_length = 2**62

    @classmethod
    def find(cls, folder: Path) -> "Tokenizer | None":
        return cls(folder) if any((folder / name).exists() for name in _VOCABULARY_FILES) else None

    @property
    def end_token_id(self) -> int | None:
        return self.transformers.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"character {error.start} is not valid Unicode; save the text as UTF-8") from error
        return self.transformers.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.transformers.decode(
            token_ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        if not (self.transformers.chat_template or options.get("chat_template")):
            raise InputError("the checkpoint has no chat template; give plain text to generate() instead")
        try:
            return self.transformers.apply_chat_template(list(messages), tokenize=False, **options)
        except Exception as error:  # a template may raise anything
            raise InputError(f"the checkpoint's chat template refused the messages ({error}); reshape them") from error
