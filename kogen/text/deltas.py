"""What the tokens of a reply add to it: reasoning, answer text, or a part of a tool call."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """`CallArguments` follow, at least one of them at once, and then a `CallEnd`."""

    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the JSON object that holds the open call's arguments."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """A call that is not `complete` was malformed or cut off.

    Its arguments then lack their last brace, so they are no JSON, and what the model wrote follows as `Text`.
    """

    complete: bool = True


Delta = Reasoning | Text | CallStart | CallArguments | CallEnd


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Parts:
    """What all the deltas of a reply add up to. `tool_calls` has only the complete ones."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]

    @classmethod
    def of(cls, deltas: Iterable[Delta]) -> Self:
        text, reasoning, calls = list[str](), list[str](), list[ToolCall]()
        name, arguments = "", list[str]()
        for delta in deltas:
            match delta:
                case Text():
                    text.append(delta.text)
                case Reasoning():
                    reasoning.append(delta.text)
                case CallStart():
                    name, arguments = delta.name, []
                case CallArguments():
                    arguments.append(delta.text)
                case CallEnd(complete=True):
                    calls.append(ToolCall(name, json.loads("".join(arguments))))
        return cls("".join(text), "".join(reasoning), calls)
