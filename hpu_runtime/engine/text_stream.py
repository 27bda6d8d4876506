"""Output tokens to text, a piece at a time."""

from collections.abc import Sequence

from hpu_runtime.loading.tokenizer import Tokenizer

_CONTEXT_TOKENS = 5
# A character takes at most four tokens, so more than this that still end badly are not a character.
_MOST_HELD_TOKENS = 16


class TextStream:
    """A token's text depends on its neighbours, so each piece is decoded after the one before and cut from it."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        # A context that begins inside a character would spoil a whole run of byte tokens.
        contexts = [list(prompt[-_CONTEXT_TOKENS - more :]) for more in range(4)]
        self._context = next((each for each in contexts if "\ufffd" not in tokenizer.decode(each)), [])
        self._held: list[int] = []

    def feed(self, token_ids: Sequence[int], last: bool) -> str:
        """The new text. Half a character is held back, unless these are the `last` tokens."""
        self._held += token_ids
        before = self._tokenizer.decode(self._context, self._skip_special_tokens)
        piece = self._tokenizer.decode(self._context + self._held, self._skip_special_tokens)[len(before) :]
        if not last and len(self._held) < _MOST_HELD_TOKENS and (not piece or piece.endswith("\ufffd")):
            return ""
        self._context, self._held = self._held if piece else self._context, []
        return piece
