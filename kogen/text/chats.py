"""A conversation as a chat template takes it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kogen.errors import RequestError

Message = Mapping[str, Any]
INSTRUCTING_ROLES = ("system", "developer")


class Rejected(RequestError):
    """The template raised an error for a chat."""


@dataclass(frozen=True)
class Conversation:
    """`variables` are further ones for the template, such as `documents`."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        try:
            return json.dumps([self.messages, self.tools, self.variables], ensure_ascii=False, default=_plain)
        except (TypeError, ValueError, RecursionError) as cause:
            raise RequestError(f"chat messages must hold only what JSON can: {cause}") from None


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    if callable(dump := getattr(value, "model_dump", None)):  # A tool call, as OpenAI's client returns it.
        return dump()
    raise TypeError(f"one has a {type(value).__name__}")
