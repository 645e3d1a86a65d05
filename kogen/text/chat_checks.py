"""Checks a conversation as a caller gave it, and brings it into one form, whatever client it is from.

In that form a message has text as its `content`, and any reasoning as `reasoning_content`. A call has an `id`, and a
`function` whose `arguments` are a mapping. Results have a `tool_call_id`, and are in the order of the calls.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from kogen.errors import RequestError
from kogen.text.chats import EFFORTS, REASONING_KEYS, Conversation, Message, Unsupported
from kogen.text.formats import NUMBERED_ID, TOOL_NAME, Tags
from kogen.text.schemas import as_mapping


def checked(chat: Conversation, reasoning: Tags) -> Conversation:
    """`reasoning` has the model's tags."""
    if chat.reasoning_effort is not None and chat.reasoning_effort not in EFFORTS:
        raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {chat.reasoning_effort!r:.60}")
    if not (isinstance(chat.variables, Mapping) and all(isinstance(name, str) for name in chat.variables)):
        raise RequestError("the variables of a chat template must be a mapping of names to values")
    if isinstance(chat.tools, str | bytes) or not isinstance(chat.tools, Sequence):
        raise RequestError(f"tools must be a list, not {type(chat.tools).__name__}")
    messages = _with_ids([_message(message) for message in chat.messages])
    chat = replace(chat, messages=messages, tools=[_tool(tool, number) for number, tool in enumerate(chat.tools)])
    return _continuing(chat, reasoning) if chat.continue_final_message else chat


def _tool(tool: object, number: int) -> Mapping[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (isinstance(tool, Mapping) and isinstance(name, str) and re.fullmatch(TOOL_NAME, name)):
        raise RequestError(
            f'tools[{number}] must be a mapping with a "name" of up to 128 letters, digits, _, - and ., and may have a '
            '"description" and the JSON schema of its "parameters"'
        )
    if (parameters := as_mapping(function).get("parameters")) and not isinstance(parameters, Mapping):
        raise RequestError(f'the "parameters" of tools[{number}] must be a mapping, not {type(parameters).__name__}')
    return tool if "function" in tool else {"type": "function", "function": tool}


def _message(given: Message) -> dict[str, Any]:
    message = dict(given)
    if not isinstance(message.get("role"), str):
        raise RequestError('each chat message needs a "role" and a "content"')
    calls, thoughts = message.pop("tool_calls", None), [message.pop(key, None) for key in REASONING_KEYS]
    if thought := next(filter(None, thoughts), None):
        if not isinstance(thought, str):
            raise RequestError("the reasoning of a chat message must be text")
        message["reasoning_content"] = thought
    if calls:
        if not isinstance(calls, Sequence):
            raise RequestError('the "tool_calls" of a chat message must be a list')
        message["tool_calls"] = [_call(call) for call in calls]
    if not ("content" in message or calls or thought):
        raise RequestError('each chat message needs a "role" and a "content"')
    if message.get("content") is None and message["role"] == "assistant":
        message["content"] = ""
    if not isinstance(message.get("content"), str):
        raise RequestError('the "content" of a chat message must be text; kogen reads no images or sound')
    return message


def _call(given: Any) -> dict[str, Any]:
    call = given.model_dump() if hasattr(given, "model_dump") else given
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise RequestError('each of "tool_calls" needs a "function" with a "name" and "arguments"')
    function = {"name": function["name"], "arguments": _arguments(function.get("arguments"))}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _arguments(given: object) -> Mapping[str, Any]:
    """A stream that is cut inside a call leaves its client with half an object, which it may send back."""
    arguments = given or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    return arguments if isinstance(arguments, Mapping) else {"arguments": given}


def _with_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Most templates show no ids, so the model can only pair results with calls by their order."""
    ordered, numbers = list[dict[str, Any]](), count()
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        for call in (call for message in group for call in message.get("tool_calls", ())):
            number = next(numbers)
            call["id"] = call["id"] or NUMBERED_ID.format(number=number)
        if are_results and ordered:
            ids = [call["id"] for call in ordered[-1].get("tool_calls", ())]
            for result, own in zip(group, ids, strict=False):
                result["tool_call_id"] = result.get("tool_call_id") or own
            places = {own: place for place, own in enumerate(ids)}
            group.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(ids)))
        ordered += group
    return ordered


def _continuing(chat: Conversation, tags: Tags) -> Conversation:
    """A last message with reasoning and no content goes on in its reasoning, as does one that leaves the tag open."""
    if not chat.messages or (last := chat.messages[-1])["role"] != "assistant" or "tool_calls" in last:
        raise Unsupported("only an assistant's message without tool calls can be continued, and it must be the last")
    earlier, content = chat.messages[:-1], last["content"].lstrip()
    if content.startswith(tags.opening) and tags.closing not in content:
        thought = content.removeprefix(tags.opening)
        return replace(chat, messages=[*earlier, {**last, "content": "", "reasoning_content": thought}])
    if not (last["content"] or "reasoning_content" in last):
        return replace(chat, messages=earlier, continue_final_message=False, add_generation_prompt=True)
    return chat
