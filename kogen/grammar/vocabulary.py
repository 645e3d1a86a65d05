"""A model's vocabulary as llguidance needs it. It runs in the loader."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper

from kogen.grammar.translation import Translator
from kogen.text.token_bytes import bytes_of


class _Exact:
    """A tokenizer whose tokens always spell the very text that it was given.

    llguidance forces the tokens of a text that must come next. A model's own tokenizer may normalise that text, or find
    a special token in it, and the grammar would then refuse its own tokens. Such a text is spelt byte by byte.
    """

    bos_token_id = None

    def __init__(self, own: LLTokenizer, backend: tokenizers.Tokenizer) -> None:
        self._own, self.eos_token_id = own, own.eos_token
        self.tokens = [own.decode_bytes([token]) for token in range(own.vocab_size)]
        self._special = {token for token in range(own.vocab_size) if own.is_special_token(token)}
        self.special_token_ids = sorted(self._special)
        self.special: dict[str, int] = {}
        for number, added in backend.get_added_tokens_decoder().items():
            if number in self._special:
                self.special[added.content] = number
            else:  # The normaliser may have changed what it decodes to.
                self.tokens[number] = bytes_of(
                    number, added.content, partial(backend.decode, skip_special_tokens=False)
                )
        self._bytes = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._own.tokenize_bytes(text)
        if self._special.isdisjoint(tokens) and b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return [self._bytes[byte] for byte in text if byte in self._bytes]


def index_vocabulary(tokenizer_json: str, vocabulary: int, end_tokens: Sequence[int]) -> Translator:
    """The model's `vocabulary` may be padded, or may lack the tokenizer's last tokens. Raises `ValueError`."""
    backend, ends = tokenizers.Tokenizer.from_str(tokenizer_json), list(end_tokens)
    size = max(vocabulary, 1 + max(backend.get_vocab().values()))
    exact = _Exact(LLTokenizer(tokenizer_json, n_vocab=size, eos_token=ends, slices=[]), backend)
    return Translator(LLTokenizer(TokenizerWrapper(exact), eos_token=ends), exact.special)
