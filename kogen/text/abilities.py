"""Finds out what a chat template shows of a conversation, by rendering small ones. It runs in a worker."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from kogen.text.chats import REASONING_KEYS, Conversation, Message, Rejected
from kogen.text.formats import HERMES, NUMBERED_ID, find_calls, find_reasoning
from kogen.text.rendering import Renderer

_NAME, _KEY, _VALUE, _RESULT, _TEXT = (f"q{number}x7310598" for number in range(5))  # No template has these.
_USER = {"role": "user", "content": "0"}
_SYSTEM, _ASSISTANT = {"role": "system", "content": _TEXT}, {"role": "assistant", "content": "0"}
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "0"}}, "required": [_KEY]}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "0", "parameters": _PARAMETERS}}


class Abilities:
    """Of the template `source`. Each is found when a chat first needs it."""

    def __init__(self, renderer: Renderer, source: str, special: list[str]) -> None:
        self._renderer, self.source = renderer, source
        self.own_calls, self.reasoning = find_calls(source), find_reasoning(source, special)
        self.calls = self.own_calls or HERMES
        self._efforts: dict[str, bool] = {}

    @cached_property
    def inputs(self) -> set[str]:
        return self._renderer.inputs(self.source)

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._written([_USER], _TOOL)

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Those with neither a description nor parameters."""
        return _NAME in self._written([_USER], {"type": "function", "function": {"name": _NAME}})

    @cached_property
    def shows_definitions(self) -> bool:
        """What the schema of a tool's parameters refers to."""
        properties = {_KEY: {"$ref": "#/$defs/0", "description": "0"}}
        parameters = {**_PARAMETERS, "properties": properties, "$defs": {"0": {"type": "string", "enum": [_VALUE]}}}
        function = {"name": _NAME, "description": "0", "parameters": parameters}
        return _VALUE in self._written([_USER], {"type": "function", "function": function})

    @cached_property
    def shows_system(self) -> bool:
        return _TEXT in self._written([_SYSTEM, _USER])

    @cached_property
    def keeps_system(self) -> bool:
        """Some show it only with a user's message that is the last of all."""
        return _TEXT in self._written([_SYSTEM, _USER, _ASSISTANT])

    @cached_property
    def takes_users_in_a_row(self) -> bool:
        return bool(self._written([_USER, _USER]))

    @cached_property
    def takes_empty_replies(self) -> bool:
        return bool(self._written([_USER, {**_ASSISTANT, "content": ""}, _USER]))

    @cached_property
    def takes_user_after_results(self) -> bool:
        return bool(self._round(1, self.arguments == "text", then=[_USER]))

    @cached_property
    def arguments(self) -> Literal["mapping", "text"] | None:
        """The form in which it shows a call's arguments, if it does at all."""
        as_mapping = self._round(1, as_text=False)
        if _VALUE in as_mapping and f"{{'{_KEY}'" not in as_mapping:  # That would be Python's spelling, and not JSON.
            return "mapping"
        return "text" if _VALUE in self._round(1, as_text=True) else None

    @cached_property
    def shows_results(self) -> bool:
        """A template that knows nothing of tools may print any role, even one that the model has never seen."""
        knows_tools = self.own_calls or self.arguments or re.search("""["']tool["']""", self.source)
        return bool(knows_tools) and _RESULT in self._round(1, self.arguments == "text")

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return f"{_VALUE}1" in self._round(2, self.arguments == "text")

    @cached_property
    def takes_text_with_reasoning(self) -> bool:
        """In a message that also has a call."""
        both = {"content": _TEXT, **dict.fromkeys(REASONING_KEYS, _TEXT)}
        return bool(self._round(1, self.arguments == "text", both))

    def takes_effort(self, effort: str) -> bool:
        if effort not in self._efforts:
            self._efforts[effort] = bool(self._written([_USER], reasoning_effort=effort))
        return self._efforts[effort]

    def _round(
        self, count: int, as_text: bool, more: Mapping[str, str] | None = None, then: Sequence[Message] = ()
    ) -> str:
        """A chat with `count` calls in a message that also has `more`, their results, and `then` other messages."""
        calls, results = [], []
        for number in range(count):
            own, arguments = NUMBERED_ID.format(number=number), {_KEY: f"{_VALUE}{number}"}
            function = {"name": _NAME, "arguments": json.dumps(arguments) if as_text else arguments}
            calls.append({"id": own, "type": "function", "function": function})
            results.append({"role": "tool", "content": _RESULT, "tool_call_id": own})
        calling = {"role": "assistant", "content": "", "tool_calls": calls, **(more or {})}
        return self._written([_USER, calling, *results, *then], _TOOL)

    def _written(self, messages: list[Message], *tools: Mapping[str, Any], **variables: Any) -> str:
        try:
            return self._renderer.render(Conversation(messages, tools, {**variables, "chat_template": self.source}))
        except Rejected:
            return ""
