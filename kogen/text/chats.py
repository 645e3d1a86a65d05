"""A conversation as a chat template takes it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from kogen.errors import RequestError

Message = Mapping[str, Any]
INSTRUCTING_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates and clients differ. The first is kogen's.
THINKING_SWITCHES = ("enable_thinking", "thinking")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


class Rejected(RequestError):
    """The template raised an error for a chat."""


class Unsupported(RequestError):
    """The chat template cannot do what the `option` of a conversation asks."""

    def __init__(self, message: str, option: str = "messages") -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True)
class Conversation:
    """`variables` are further ones for the template, such as `documents`. `reasoning_effort` is one of `EFFORTS`.

    Without `parallel_calls`, the reply ends after its first call.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    parallel_calls: bool = True

    def to_json(self) -> str:
        """The values of its fields, as a list."""
        try:
            return json.dumps(list(vars(self).values()), ensure_ascii=False, default=plain)
        except (TypeError, ValueError, RecursionError) as cause:
            raise RequestError(f"chat messages must hold only what JSON can: {cause}") from None


def with_developer_as_system(chat: Conversation) -> Conversation:
    messages = [{**one, "role": "system"} if one["role"] == "developer" else one for one in chat.messages]
    return replace(chat, messages=messages)


def plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    if callable(dump := getattr(value, "model_dump", None)):  # A tool call, as OpenAI's client returns it.
        return dump()
    raise TypeError(f"one has a {type(value).__name__}")
