"""Finds the marks in a text, and encodes a text so that it has none. There is a class for each kind of tokenizer."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from kogen.errors import RequestError


@dataclass(frozen=True)
class Found:
    """A mark in a text. Its span includes any space that it strips."""

    token: int
    start: int
    end: int


class Speller:
    """For a tokenizer that is written in Python."""

    def __init__(self, tokenizer: Any, marks: Mapping[int, str]) -> None:
        self._tokenizer, self._marks = tokenizer, marks
        self._added = tokenizer.added_tokens_decoder
        self._unknown = tokenizer.unk_token_id

    def fold(self, text: str) -> str:
        return text.lower()

    def find(self, text: str) -> list[Found]:
        """The marks among the tokens of `text`."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
        found, position = [], 0
        for token in ids:
            if token in self._marks and token != self._unknown:
                added, pattern = self._added.get(token), re.escape(self._marks[token])
                if match := re.compile(pattern + (r"\s*" if added and added.rstrip else "")).search(text, position):
                    before = text[position : match.start()]
                    start = position + len(before.rstrip() if added and added.lstrip else before)
                    found.append(Found(token, start, position := match.end()))
        return found

    def spell(self, text: str, after: int | None) -> list[int]:
        """Ids for `text` with no mark among them. It follows the mark `after`, or starts the prompt."""
        kept = {token.content: number for number, token in self._added.items() if number not in self._marks}
        pattern = "|".join(map(re.escape, sorted(kept, key=len, reverse=True)))
        ids = []
        for part in re.split(f"({pattern})", text) if kept else [text]:
            if part in kept:
                ids.append(kept[part])
                continue
            pieces = self._tokenizer.tokenize(part, split_special_tokens=True)
            for token in self._tokenizer.convert_tokens_to_ids(pieces):
                ids += [token] if token == self._unknown else self._taken_apart(token)
        return ids

    def _taken_apart(self, token: int) -> list[int]:
        """A mark that the base vocabulary has too is spelled by its characters, or else by their bytes."""
        if token not in self._marks:
            return [token]
        parts: list[int | None] = []
        for character in self._tokenizer.convert_ids_to_tokens(token):
            own = self._plain_id(character)
            parts += [own] if own is not None else [self._plain_id(f"<0x{byte:02X}>") for byte in character.encode()]
        if None in parts and self._unknown is None:
            mark = self._marks[token]
            raise RequestError(f"a message has {mark!r}, which this tokenizer cannot encode as text; leave it out")
        return [self._unknown if part is None else part for part in parts]

    def _plain_id(self, piece: str) -> int | None:
        token: int | None = self._tokenizer.convert_tokens_to_ids(piece)
        return None if token in self._marks or token == self._unknown else token


class BackendSpeller(Speller):
    """For a tokenizer that the tokenizers library backs, as nearly all are."""

    def __init__(self, tokenizer: Any, marks: Mapping[int, str]) -> None:
        super().__init__(tokenizer, marks)
        backend = tokenizer.backend_tokenizer
        self._backend, self._normalizer = backend, backend.normalizer
        if self._unknown is None and (name := getattr(backend.model, "unk_token", None)):
            self._unknown = backend.token_to_id(name)
        # The same tokenizer without the marks. Its added tokens get ids of their own.
        self._plain = plain = tokenizers.Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        kept = {number: token for number, token in self._added.items() if number not in marks}
        # Text is encoded differently at the start of a prompt, so a stand-in for the mark before it goes first.
        self._stand_ins = {normalized: secrets.token_hex(16) for normalized in (False, True)}
        stand_ins = [tokenizers.AddedToken(text, normalized=flag) for flag, text in self._stand_ins.items()]
        plain.add_tokens([*kept.values(), *stand_ins])
        self._own_ids = {plain.token_to_id(token.content): number for number, token in kept.items()}

    def fold(self, text: str) -> str:
        if self._normalizer is None:
            return text.lower()
        # Between two digits, the text is spared what a normaliser does to the ends of a prompt.
        normal: str = self._normalizer.normalize_str(f"0{text}0")
        return normal.partition("0")[2].removesuffix("0").lower()

    def find(self, text: str) -> list[Found]:
        # A post-processor adds no token here, but may trim spaces from the spans.
        processor, self._backend.post_processor = self._backend.post_processor, None
        try:
            encoded = self._backend.encode(text, add_special_tokens=False)
        finally:
            self._backend.post_processor = processor
        spans = zip(encoded.ids, encoded.offsets, strict=True)
        return [self._located(token, text, *span) for token, span in spans if self._is_mark(token, text, span)]

    def spell(self, text: str, after: int | None) -> list[int]:
        if after is None:
            before = ""
        else:
            before = self._stand_ins[self._added[after].normalized] if after in self._added else self._marks[after]
        text = before + text
        encoded, ids = self._plain.encode(text, add_special_tokens=False), []
        for token, span in zip(encoded.ids, encoded.offsets, strict=True):
            if span[1] <= len(before) and before:
                continue
            if token in self._own_ids:
                ids.append(self._own_ids[token])
            else:
                ids += self._taken_apart(token) if self._is_mark(token, text, span) else [token]
        return ids

    def _located(self, token: int, text: str, start: int, end: int) -> Found:
        """A mark may strip a space that the normaliser put beside a character. That character is no part of it."""
        before, mark, after = text[start:end].partition(self._marks[token])
        if not mark:
            return Found(token, start, end)
        return Found(token, start + len(before.rstrip()), end - len(after.lstrip()))

    def _is_mark(self, token: int, text: str, span: tuple[int, int]) -> bool:
        """The unknown token also stands for characters that the vocabulary lacks."""
        return token in self._marks and (token != self._unknown or self._marks[token] in text[span[0] : span[1]])
