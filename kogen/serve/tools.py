"""The ways in which models write tool calls, and the finding of calls in a reply."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kogen.serve.backend import Call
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
        self._sent = self._unsent = ""
        self._holding = False

    def push(self, text: str) -> str:
        self._unsent += text
        if self._holding or (self._form.bare and not self._sent and self._unsent.lstrip().startswith("{")):
            self._holding = True
            return ""
        self._before.push(text)
        self._holding, opening = self._before.stopped, self._opening.search(self._unsent)
        end = opening.start() if opening else len(self._unsent) - len(self._before.held)
        sent = self._unsent[:end].rstrip()  # Space before a call belongs to the call.
        self._sent, self._unsent = self._sent + sent, self._unsent[len(sent) :]
        return sent

    def finish(self) -> tuple[str, list[Call]]:
        thought = max(0, self._thought_length() - len(self._sent))
        text, rest, calls = self._unsent[:thought], self._unsent[thought:], list[Call]()
        while self._form.bare and not self._sent and (found := self._read(rest.removeprefix(";") if calls else rest)):
            calls, rest = calls + found[0], found[1]
        while opening := self._opening.search(rest):
            before, rest = rest[: opening.start()], rest[opening.end() :]
            if found := self._read(rest):
                text, calls, rest = text + before.rstrip(), calls + found[0], found[1]
            else:
                text += before + opening[0]
        return (text + rest).rstrip() if calls else text + rest, calls

    def _thought_length(self) -> int:
        whole = self._sent + self._unsent
        thought, end, _ = whole.partition(_THOUGHT)
        return len(thought + end) if self._thinking or whole.lstrip().startswith(THINK) else 0

    def _read(self, text: str) -> tuple[list[Call], str] | None:
        """The calls that `text` starts with, and what follows them."""
        text, calls = text.lstrip(), []
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            for item in value if isinstance(value, list) else [value]:
                if not (isinstance(item, dict) and isinstance(item.get("name"), str) and item["name"] in self._names):
                    return None
                # Arguments under another key must not be taken for none.
                none: Any = {} if item.keys() <= {"name", "type", "id"} else None
                given = item.get("arguments", item.get("parameters", none))
                # As strictly as when the client sends the call back.
                arguments = parse_object(given if isinstance(given, str) else json.dumps(given), "arguments")
                calls.append(Call(item["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
        except (ValueError, TypeError, RecursionError, ApiError):
            return None
        rest = text[end:]
        if self._form.closing and rest.lstrip().startswith(self._form.closing):
            rest = rest.lstrip().removeprefix(self._form.closing)
        return (calls, rest) if calls else None
