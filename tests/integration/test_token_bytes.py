"""The bytes of single tokens, which log-probabilities report, for each kind of tokenizer."""

from contextlib import closing

import pytest
import tokenizer_kinds as kinds
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kogen.text.token_bytes import bytes_of
from kogen.text.tokenizer import Tokenizer

TEXT = "the user said é東\N{OTTER} to\nthe end"


@pytest.mark.parametrize(
    "kind",
    [kinds.byte_level, kinds.prepending, pytest.param(kinds.sentence_piece, marks=pytest.mark.full), kinds.in_python],
)
def test_the_bytes_of_a_texts_tokens_join_to_the_text(tmp_path, kind):
    with closing(Tokenizer(kinds.save_tokenizer(tmp_path, kind))) as tokenizer:
        parts = [tokenizer.token_bytes(token) for token in tokenizer.encode(TEXT, add_special_tokens=False)]
        assert b"".join(parts).decode() in (TEXT, " " + TEXT) and b"\xf0" in parts
        assert tokenizer.token_bytes(tokenizer.encode("<|im_end|>", add_special_tokens=False)[-1]) == b"<|im_end|>"
        assert tokenizer.token_bytes(10**6) == b""


def test_the_byte_level_alphabet_is_that_of_transformers():
    for byte, name in bytes_to_unicode().items():
        assert bytes_of(0, name, lambda tokens: "\N{REPLACEMENT CHARACTER}") == bytes([byte])
