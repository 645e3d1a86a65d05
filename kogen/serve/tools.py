"""The ways in which models write tool calls, and the finding of calls in a reply."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kogen.serve.backend import ToolCall
from kogen.serve.bodies import parse_object
from kogen.serve.refusals import ApiError
from kogen.text.streaming import StopFilter


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments, after an opening. A template that has `sign` teaches it.

    If it is `listed`, one opening has a list of calls. If it is `bare`, a reply may also be a call with no opening.
    """

    sign: str
    openings: tuple[str, ...]
    closing: str = ""
    listed: bool = False
    bare: bool = False

    def write(self, functions: Sequence[Any]) -> str:
        values = [functions] if self.listed else functions
        return "\n".join(self.openings[0] + json.dumps(value, ensure_ascii=False) + self.closing for value in values)


FORMATS = {
    "Qwen": CallFormat("<tool_call>", ("<tool_call>",), "</tool_call>"),
    "Granite": CallFormat("<|tool_call|>", ("<|tool_call|>", "<tool_call>"), listed=True),  # 3.1 writes the second.
    "Mistral": CallFormat("[TOOL_CALLS]", ("[TOOL_CALLS]",), listed=True),
    "Llama 3": CallFormat("<|start_header_id|>ipython", ("<|python_tag|>",), bare=True),
}
_NOT_JSON = ("<function=", "<arg_key>", "[ARGS]")  # Some templates have the same openings, and another syntax after.
THINK, _THOUGHT = "<think>", "</think>"
_NOT_SPACE = re.compile(r"\S")
_MOST_MALFORMED = 64  # Each can cost a scan of the whole reply, so after this many the rest stays text.


def find_format(template: str) -> CallFormat | None:
    if any(sign in template for sign in _NOT_JSON):
        return None
    return next((form for form in FORMATS.values() if form.sign in template), None)


class CallReader:
    """Passes a reply's text until a call may begin, and holds the rest until the reply ends.

    What is no well-formed call of one of `names` stays text, as does a call that the model only thinks about.
    `thinking` says that the prompt has opened a thought. The result does not depend on how the text was split.
    """

    def __init__(self, form: CallFormat, names: Collection[str], thinking: bool = False) -> None:
        self._form, self._names, self._thinking = form, names, thinking
        self._before, self._opening = StopFilter(form.openings), re.compile("|".join(map(re.escape, form.openings)))
        self._pieces: list[str] = []
        self._space: list[str] = []  # What is held because it is space, which belongs to a call if one follows.
        self._sent = 0  # Characters.
        self._begun = self._holding = False

    def push(self, text: str) -> str:
        self._pieces.append(text)
        if not self._begun and text.strip():
            self._begun, self._holding = True, self._form.bare and text.lstrip().startswith("{")
        if self._holding:
            return ""
        passed = self._before.push(text)
        self._holding = self._before.stopped
        if not (shown := passed.rstrip()):
            self._space.append(passed)
            return ""
        sent, self._space = "".join(self._space) + shown, [passed[len(shown) :]]
        self._sent += len(sent)
        return sent

    def finish(self) -> tuple[str, list[ToolCall]]:
        whole = "".join(self._pieces)
        at = max(self._sent, self._thought_length(whole))
        texts, calls, malformed = [whole[self._sent : at]], list[ToolCall](), 0
        while self._form.bare and not self._sent:
            start = at + 1 if calls and whole.startswith(";", at) else at
            if not (found := self._read(whole, start)):
                break
            calls += found[0]
            at = found[1]
        while malformed < _MOST_MALFORMED and (opening := self._opening.search(whole, at)):
            if found := self._read(whole, opening.end()):
                texts.append(whole[at : opening.start()].rstrip())
                calls += found[0]
                at = found[1]
            else:
                texts.append(whole[at : opening.end()])
                at, malformed = opening.end(), malformed + 1
        text = "".join(texts) + whole[at:]
        return text.rstrip() if calls else text, calls

    def _thought_length(self, whole: str) -> int:
        thought, end, _ = whole.partition(_THOUGHT)
        return len(thought + end) if self._thinking or whole.lstrip().startswith(THINK) else 0

    def _read(self, text: str, start: int) -> tuple[list[ToolCall], int] | None:
        """The calls at `start`, and where they end."""
        calls = []
        try:
            value, end = json.JSONDecoder().raw_decode(text, _after_space(text, start))
            for item in value if isinstance(value, list) else [value]:
                if not (isinstance(item, dict) and isinstance(item.get("name"), str) and item["name"] in self._names):
                    return None
                # Arguments under another key must not be taken for none.
                none: Any = {} if item.keys() <= {"name", "type", "id"} else None
                given = item.get("arguments", item.get("parameters", none))
                # As strictly as when the client sends the call back.
                arguments = parse_object(given if isinstance(given, str) else json.dumps(given), "arguments")
                calls.append(ToolCall(item["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
        except (ValueError, TypeError, RecursionError, ApiError):
            return None
        if self._form.closing and text.startswith(self._form.closing, closing := _after_space(text, end)):
            end = closing + len(self._form.closing)
        return (calls, end) if calls else None


def _after_space(text: str, start: int) -> int:
    found = _NOT_SPACE.search(text, start)
    return found.start() if found else len(text)
