"""`/v1/completions`: plain prompts."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kogen.engine.logprobs import TokenLogprob
from kogen.serve.apis.answers import Answer, finite, token_name
from kogen.serve.apis.choices import MAX_CHOICES, ChoicesAnswer, ChoicesRequest
from kogen.serve.apis.history import check_count
from kogen.serve.apis.request import TopCount
from kogen.serve.backend import About, Ask, Update
from kogen.serve.refusals import ApiError
from kogen.text.deltas import Text

_DEFAULT_TOKENS = 16


class TextCompletion(ChoicesRequest):
    PROMPT_FIELD, ID_PREFIX, OBJECT, CHUNK = "prompt", "cmpl-", "text_completion", "text_completion"

    prompt: Any
    max_tokens: int = Field(_DEFAULT_TOKENS, ge=0)
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda top: None if top is False else top)] = None
    suffix: Literal[""] = ""

    def asks(self) -> list[Ask]:
        prompts = self._prompts()
        check_count(len(prompts) * self.n, MAX_CHOICES, "choices", "prompt" if len(prompts) > 1 else "n")
        for prompt in prompts:
            if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(one) is int for one in prompt))):
                raise ApiError("prompt must be text or a list of token ids, or a list of those", "prompt")
        logprobs = {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}
        ask = self._ask("", self.max_tokens, self.stop, self._constraint(), None, **logprobs)
        return [one for prompt in prompts for one in self._repeated(replace(ask, prompt=prompt, echo=self.echo))]

    def answer(self, model: str, about: About) -> Answer:
        return ChoicesAnswer(self, model, about, len(self._prompts()), lambda: _TextChoice(self.logprobs is not None))

    def _prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]


class _TextChoice:
    def __init__(self, shows_logprobs: bool) -> None:
        self._shows_logprobs = shows_logprobs
        self._decoder, self._characters = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def chunk(self, update: Update, first: bool) -> dict[str, Any]:
        return self.whole([update])

    def whole(self, updates: Sequence[Update]) -> dict[str, Any]:
        echo, read = updates[0].echo, updates[0].prompt_logprobs
        text = echo + "".join(delta.text for update in updates for delta in update.deltas if isinstance(delta, Text))
        if not self._shows_logprobs:
            return {"text": text}
        offsets = self._offsets(read)
        if read:  # A tokenizer may add a token or a space that the prompt's text does not start with.
            offsets = [max(0, offset - self._characters + len(echo)) for offset in offsets]
            self._characters = len(echo)
        made = [token for update in updates for token in update.logprobs]
        tokens = [*read, *made]
        logprobs = {
            "tokens": [_name(token) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [_likeliest(token) for token in tokens],
            "text_offset": offsets + self._offsets(made),
        }
        return {"text": text, "logprobs": logprobs}

    def _offsets(self, tokens: Sequence[TokenLogprob]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._characters)
            self._characters += len(self._decoder.decode(token.bytes))
        return offsets


def _name(token: TokenLogprob) -> str:
    """Names are keys here, so a part of a character is named by its bytes, as OpenAI names it."""
    if token.text.encode() == token.bytes:
        return token_name(token)
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def _likeliest(token: TokenLogprob) -> dict[str, float | None] | None:
    """With the token itself. Of two that have the same text, the likelier stays."""
    if token.logprob is None:
        return None
    found: dict[str, float | None] = {}
    for other in (*token.top, token):
        found.setdefault(_name(other), finite(other.logprob))
    return found
