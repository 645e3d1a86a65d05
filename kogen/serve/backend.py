"""What passes between the HTTP side and whatever holds the engines. All of it can be sent to another process."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from kogen.engine.reuse import CacheScope


@dataclass(frozen=True)
class Chat:
    """As a chat template takes them. `variables` are further ones for the template."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    one_call: bool = False


@dataclass(frozen=True)
class Ask:
    """One request. Without `max_tokens` the reply may fill the context."""

    prompt: str | list[int] | Chat
    max_tokens: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)  # The `SamplingOptions` that it sets.
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    cache_scope: CacheScope = field(default_factory=CacheScope, kw_only=True)
    body_bytes: int = field(default=0, kw_only=True)  # The smaller a request, the sooner its prompt is encoded.


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is a JSON object, as text."""

    name: str
    arguments: str


@dataclass(frozen=True)
class Update:
    """What a reply has gained. The last has the `finish_reason`, and any `calls`."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    cached_tokens: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    calls: Sequence[ToolCall] = ()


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

    async def health(self) -> Health: ...

    def close(self) -> None: ...
