"""Collects what the parsers find as deltas, and applies the stop strings to the answer."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from kogen.io.documents import nests_deeper
from kogen.text.deltas import CallArguments, CallEnd, CallStart, Delta, Reasoning, Text
from kogen.text.formats import TOOL_NAME, ReplyFormat
from kogen.text.streaming import StopFilter

_MAX_DEPTH = 60  # A request may have 64 levels, and some APIs send a call back inside several of their own.


class Malformed(Exception):
    """What began as a call is none."""


class _Trimmer:
    """Holds back the space at the end of a text until more follows."""

    def __init__(self) -> None:
        self.held: list[str] = []

    def push(self, text: str) -> str:
        if not (shown := text.rstrip()):
            self.held.append(text)
            return ""
        before, self.held = "".join(self.held), [text[len(shown) :]]
        return before + shown


class Output:
    """The space around the reasoning is no part of it, nor that around calls a part of the answer.

    Once it has `stopped`, it takes no more.
    """

    def __init__(self, form: ReplyFormat, stops: Sequence[str]) -> None:
        self.stopped = self.in_reasoning = self.has_text = False
        self.may_stop = True
        self.before_answer = False  # While the parser skips space after the reasoning, or the header of a message.
        self.stops = StopFilter(stops)
        self._form = form
        self._deltas: list[Delta] = []
        self._reasoning, self._text = _Trimmer(), _Trimmer()
        self._has_reasoning = self._has_calls = False
        self._trims_reasoning = not form.continues

    def take(self) -> tuple[Delta, ...]:
        deltas = tuple(self._deltas)
        self._deltas.clear()
        return deltas

    def text(self, text: str) -> None:
        self.has_text = True
        self._answer(self._text.push(text) if self._form.calls else text)

    def reasoning(self, text: str) -> None:
        if text := text.lstrip() if self._trims_reasoning else text:
            self._trims_reasoning = False
            if shown := self._reasoning.push(text):
                self._has_reasoning = True
                self._add(Reasoning(shown))

    def end_reasoning(self) -> None:
        self.in_reasoning, self._trims_reasoning = False, True
        self._reasoning.held = ["\n\n"] if self._has_reasoning else []

    def start_call(self, name: str) -> None:
        self._release()
        self._add(CallStart(name))

    def arguments(self, text: str) -> None:
        if self._deltas and isinstance(last := self._deltas[-1], CallArguments):
            text = last.text + text
            self._deltas.pop()
        self._add(CallArguments(text))

    def end_call(self, complete: bool) -> None:
        self._add(CallEnd(complete))
        if complete:
            self._has_calls, self._text.held = True, []
            self.stopped |= not self._form.parallel_calls

    def finish(self) -> None:
        if not self._has_calls:
            self._answer("".join(self._text.held))
        self._release()

    def _answer(self, text: str) -> None:
        if not self.stopped:
            if text := self.stops.push(text, self.may_stop):
                self._add(Text(text))
            self.stopped = self.stops.stopped

    def _release(self) -> None:
        """What might have been the start of a stop string is none."""
        if held := self.stops.release():
            self._add(Text(held))

    def _add(self, delta: Delta) -> None:
        if not self.stopped:
            self._deltas.append(delta)


class Call:
    """One call. It goes out once it has a name and the start of its arguments, but their last brace only when whole."""

    def __init__(self, output: Output) -> None:
        self.name = ""
        self._output, self._parts, self._started = output, list[str](), False

    @property
    def has_arguments(self) -> bool:
        return bool(self._parts)

    def set_name(self, name: object) -> None:
        if self.name or not (isinstance(name, str) and re.fullmatch(TOOL_NAME, name)):
            raise Malformed
        self.name = name
        self._send("".join(self._parts))

    def add(self, text: str) -> None:
        """More of the arguments' JSON, without the last brace."""
        self._parts.append(text)
        self._send(text)

    def complete(self) -> None:
        if not self.has_arguments:
            self.add("{")
        if not self.name or nests_deeper(parse_json("".join(self._parts) + "}"), _MAX_DEPTH):
            raise Malformed
        self._send("}")
        self._output.end_call(True)
        self._started = False

    def abandon(self) -> None:
        if self._started:
            self._output.end_call(False)

    def _send(self, text: str) -> None:
        if self.name and text:
            if not self._started:
                self._output.start_call(self.name)
                self._started = True
            self._output.arguments(text)


def parse_json(text: str) -> Any:
    """Only what any client can read and send back: no NaN, half a character, or key that hides an earlier value."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise Malformed from None
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if any(members[key] != value for key, value in pairs if len(members) < len(pairs)):
        raise Malformed
    return members
