"""Incremental text with a SentencePiece-style tokenizer: byte fallback, and a leading space that is dropped."""

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from hpu_runtime.engine.text_stream import TextStream
from hpu_runtime.loading.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "\u2581"]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "\u2581")
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("tokenizer")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return Tokenizer(folder)


@pytest.mark.parametrize("prompt", ["a", "a🙂🙂", "a鑫淼\n", "🙂🙂🙂é"])
@pytest.mark.parametrize("output", ["\na", "🎉🎉 a", " a b"])
def test_the_pieces_join_into_the_text(tokenizer, prompt, output):
    tokens = tokenizer.encode(output)
    stream = TextStream(tokenizer, tokenizer.encode(prompt), True)
    assert "".join(stream.feed([token], index == len(tokens) - 1) for index, token in enumerate(tokens)) == output
    assert TextStream(tokenizer, tokenizer.encode(prompt), True).feed(tokens, True) == output
