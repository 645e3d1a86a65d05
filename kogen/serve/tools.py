"""The ways in which models write tool calls, and the finding of calls in a reply."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kogen.engine.text import StopFilter
from kogen.serve.backend import Call


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments, after `opening`. A template that has `sign` teaches it.

    If it is `listed`, one opening has a list of calls. If it is `bare`, a reply may also be a call with no opening.
    """

    sign: str
    opening: str
    closing: str = ""
    listed: bool = False
    bare: bool = False

    def write(self, functions: Sequence[Any]) -> str:
        values = [functions] if self.listed else functions
        return "\n".join(self.opening + json.dumps(value, ensure_ascii=False) + self.closing for value in values)


FORMATS = {
    "Qwen": CallFormat("<tool_call>", "<tool_call>", "</tool_call>"),
    "Granite": CallFormat("<|tool_call|>", "<|tool_call|>", listed=True),
    "Mistral": CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", listed=True),
    "Llama 3": CallFormat("<|start_header_id|>ipython", "<|python_tag|>", bare=True),
}
_NOT_JSON = ("<function=", "<arg_key>", "[ARGS]")  # Some templates have the same openings, and another syntax after.


def find_format(template: str) -> CallFormat | None:
    if any(sign in template for sign in _NOT_JSON):
        return None
    return next((form for form in FORMATS.values() if form.sign in template), None)


class CallReader:
    """Passes a reply's text until a call may begin, and holds the rest until the reply ends.

    What is no well-formed call of one of `names` stays text. The result does not depend on how the text was split.
    """

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._before = StopFilter([form.opening])
        self._unsent = ""
        self._holding = self._begun = False

    def push(self, text: str) -> str:
        self._unsent += text
        if self._holding or (self._form.bare and not self._begun and self._unsent.lstrip().startswith("{")):
            self._holding = True
            return ""
        self._before.push(text)
        self._holding = self._before.stopped
        end = self._unsent.index(self._form.opening) if self._holding else len(self._unsent) - len(self._before.held)
        sent = self._unsent[:end].rstrip()  # Space before a call belongs to the call.
        self._unsent, self._begun = self._unsent[len(sent) :], self._begun or bool(sent)
        return sent

    def finish(self) -> tuple[str, list[Call]]:
        form, text, rest, calls = self._form, "", self._unsent, list[Call]()
        while form.bare and not self._begun and (found := self._read(rest.removeprefix(";") if calls else rest)):
            calls, rest = calls + found[0], found[1]
        while form.opening in rest:
            before, _, rest = rest.partition(form.opening)
            if found := self._read(rest):
                text, calls, rest = text + before.rstrip(), calls + found[0], found[1]
            else:
                text += before + form.opening
        return (text + rest).rstrip() if calls else text + rest, calls

    def _read(self, text: str) -> tuple[list[Call], str] | None:
        """The calls that `text` starts with, and what follows them."""
        text, calls = text.lstrip(), []
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            for item in value if isinstance(value, list) else [value]:
                if not (isinstance(item, dict) and isinstance(item.get("name"), str) and item["name"] in self._names):
                    return None
                arguments = item.get("arguments", item.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if not isinstance(arguments, dict):
                    return None
                calls.append(Call(item["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
        except (ValueError, RecursionError):
            return None
        rest = text[end:]
        if self._form.closing and rest.lstrip().startswith(self._form.closing):
            rest = rest.lstrip().removeprefix(self._form.closing)
        return (calls, rest) if calls else None
