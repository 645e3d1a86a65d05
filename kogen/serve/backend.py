"""What passes between the HTTP side and whatever holds the engines. All of it can be sent to another process."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol

from kogen.engine.logprobs import TokenLogprob
from kogen.engine.replies import FinishReason
from kogen.engine.reuse import CacheScope
from kogen.grammar.constraints import Constraint, ToolRule
from kogen.text.chats import Conversation
from kogen.text.deltas import Delta


@dataclass(frozen=True)
class Ask:
    """One reply that is asked for, through any of the APIs. Without `max_tokens` it may fill the context."""

    prompt: str | list[int] | Conversation
    max_tokens: int | None = None
    _: KW_ONLY
    sampling: dict[str, Any] = field(default_factory=dict)  # The `SamplingOptions` that it sets.
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    constraint: Constraint | None = None
    tool_rule: ToolRule | None = None
    echo: bool = False
    cache_scope: CacheScope = field(default_factory=CacheScope)
    prompt_field: str = "prompt"  # What its API calls the prompt, for errors.
    body_bytes: int = 0  # The smaller a request, the sooner its prompt is encoded.


@dataclass(frozen=True)
class Update:
    """What a reply has gained. The first has the `echo` of its prompt, and the last has the `finish_reason`.

    A chat's `logprobs` leave out its reasoning and the token that ends it. `choice` numbers a request's `Ask`s.
    """

    deltas: Sequence[Delta]
    token_ids: list[int]
    prompt_tokens: int
    cached_tokens: int
    finish_reason: FinishReason | None = None
    _: KW_ONLY
    stop_string: str | None = None
    reasoning_tokens: int = 0
    logprobs: Sequence[TokenLogprob] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()
    echo: str = ""
    choice: int = 0


@dataclass(frozen=True)
class About:
    """`batch` is that of each replica."""

    name: str
    device: str
    context: int
    batch: int
    has_tokenizer: bool
    replicas: int = 1


@dataclass(frozen=True)
class Health:
    """`ready` counts the replicas that can serve. `error` says what is wrong with the others."""

    ready: int
    error: str | None = None
    free_bytes: int | None = None


class Backend(Protocol):
    about: About

    def reply(self, ask: Ask) -> AsyncGenerator[Update, None]:
        """Raises `ApiError`. Closing it, or cancelling its reader, cancels the request."""

    async def count(self, asks: Sequence[Ask]) -> list[int]:
        """The tokens of each prompt, up to and with the first that fills the context. Raises `ApiError`."""

    async def health(self) -> Health: ...

    def close(self) -> None: ...
