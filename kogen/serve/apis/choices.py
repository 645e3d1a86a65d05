"""What OpenAI's two completion endpoints share: a request for several choices, and the frame around their replies."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Protocol

from kogen.grammar.constraints import Constraint
from kogen.serve.apis.answers import Usage, event, new_id
from kogen.serve.apis.fields import Count, Fields
from kogen.serve.apis.formats import NestedFormat
from kogen.serve.apis.history import check_count
from kogen.serve.apis.request import ApiRequest, Stops
from kogen.serve.backend import About, Ask, Update
from kogen.serve.refusals import ApiError

MAX_CHOICES = 256
_DONE = b"data: [DONE]\n\n"


class Choice(Protocol):
    """Writes the fields of one choice that depend on the endpoint."""

    def whole(self, updates: Sequence[Update]) -> dict[str, Any]: ...

    def chunk(self, update: Update, first: bool) -> dict[str, Any]: ...


class _StreamOptions(Fields):
    IGNORED = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(ApiRequest):
    """`ID_PREFIX` starts a reply's id. `OBJECT` and `CHUNK` name a whole reply and an event."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK: ClassVar[str]
    IGNORED: ClassVar[tuple[str, ...]] = (*ApiRequest.IGNORED, "metadata")

    n: Count = 1
    best_of: Literal[1] = 1
    stop: Stops = []
    response_format: NestedFormat | None = None
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False

    def _constraint(self) -> Constraint | None:
        return self.response_format.constraint("response_format") if self.response_format else None

    def _repeated(self, ask: Ask) -> list[Ask]:
        """With a seed, each choice gets the next one, so that they differ and can be had again."""
        check_count(self.n, MAX_CHOICES, "choices", "n")
        if (seed := ask.sampling.get("seed")) is None:
            return [ask] * self.n
        return [replace(ask, sampling={**ask.sampling, "seed": (seed + number) % 2**64}) for number in range(self.n)]


class ChoicesAnswer:
    def __init__(
        self, request: ChoicesRequest, model: str, about: About, prompts: int, new_choice: Callable[[], Choice]
    ) -> None:
        self._request, self._shows_ids = request, request.return_token_ids or not about.has_tokenizer
        self._head = {"id": new_id(request.ID_PREFIX), "created": int(time.time()), "model": model}
        self._choices = [new_choice() for _ in range(prompts * request.n)]
        self._usage, self._begun, self._unfinished = Usage(), set[int](), len(self._choices)
        self._opened = 0  # The choices that a stream has shown.

    def whole(self, updates: Sequence[Update]) -> dict[str, Any]:
        replies: list[list[Update]] = [[] for _ in self._choices]
        for update in updates:
            self._count(update)
            replies[update.choice].append(update)
        choices = [self._framed(one.whole(reply), reply) for one, reply in zip(self._choices, replies, strict=True)]
        return {**self._head, "object": self._request.OBJECT, "choices": choices, "usage": self._usage_fields()}

    def events(self, update: Update) -> bytes:
        """The official client fails unless choices first appear in order, so an empty chunk opens any that is late."""
        self._count(update)
        first = update.choice >= self._opened
        news = update.deltas or update.echo or update.logprobs or update.prompt_logprobs or update.finish_reason
        if not (first or news or self._shows_ids):
            return b""
        late = [Update((), [], 0, 0, choice=choice) for choice in range(self._opened, update.choice)]
        self._opened = max(self._opened, update.choice + 1)
        events = b"".join(self._chunk(one, first) for one in (*late, update))
        if self._unfinished:
            return events
        if self._request.stream_options.include_usage:
            events += event({**self._head, "object": self._request.CHUNK, "choices": [], "usage": self._usage_fields()})
        return events + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.openai_body())

    def _count(self, update: Update) -> None:
        """A prompt counts once, however many choices it has."""
        self._usage.add(update, with_prompt=update.choice not in self._begun and update.choice % self._request.n == 0)
        self._begun.add(update.choice)
        self._unfinished -= update.finish_reason is not None

    def _chunk(self, update: Update, first: bool) -> bytes:
        choice, options = self._choices[update.choice].chunk(update, first), self._request.stream_options
        chunk = {**self._head, "object": self._request.CHUNK, "choices": [self._framed(choice, [update])]}
        if options.include_usage:
            chunk["usage"] = self._usage_fields() if options.continuous_usage_stats else None
        return event(chunk)

    def _framed(self, fields: dict[str, Any], updates: Sequence[Update]) -> dict[str, Any]:
        choice = {"index": updates[-1].choice, "logprobs": None, "finish_reason": updates[-1].finish_reason, **fields}
        if self._shows_ids:
            choice["token_ids"] = [token for update in updates for token in update.token_ids]
        return choice

    def _usage_fields(self) -> dict[str, Any]:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
