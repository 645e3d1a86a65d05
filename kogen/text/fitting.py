"""Rewrites a conversation so that its template shows all of it. It runs in a worker, after the users' text is masked.

A conversation that its template can take stays as it is.
"""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from kogen.text.abilities import Abilities
from kogen.text.chats import EFFORTS, INSTRUCTING_ROLES, REASONING_KEYS, THINKING_SWITCHES, Conversation, Message
from kogen.text.formats import HARMONY_ANALYSIS, MISTRAL_THINK, NUMBERED_ID, THINK, TOOL_RESPONSE, CallSyntax
from kogen.text.rendering import Renderer
from kogen.text.tool_fitting import completed, with_defaults_as_text, with_references_inlined

_TOOLS = """\
You can call these tools. Each is given with its name, its purpose and the JSON schema of its arguments:

{tools}

To call a tool, reply in exactly this form, with its name and your arguments:

{example}

You then get its result. Once you have the results that you need, or if you need none, answer the user in words."""
_HARMONY_EFFORTS = ("low", "medium", "high")  # Its template prints any word, but the models know only these.


class FittingRenderer(Renderer):
    def __init__(self, tokenizer: Any, origin: str, seconds: float, abilities: Abilities) -> None:
        super().__init__(tokenizer, origin, seconds)
        self._abilities = abilities

    def render(self, chat: Conversation) -> str:
        if not chat.continue_final_message or chat.messages[-1]["content"]:
            return super().render(self.fitted(chat))
        # Templates close the reasoning of a message, so that which is to be continued follows a new turn's start.
        before = replace(chat, messages=chat.messages[:-1], continue_final_message=False, add_generation_prompt=True)
        text, opening = super().render(self.fitted(before)), (self._abilities.reasoning or THINK).opening
        thought: str = chat.messages[-1]["reasoning_content"]
        return text + thought.lstrip() if text.rstrip().endswith(opening.strip()) else text + opening + thought

    def fitted(self, chat: Conversation) -> Conversation:
        template, messages, tools = self._abilities, chat.messages, chat.tools
        if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            messages = _with_calls(messages, template)
        messages = [_with_reasoning(message, template) for message in messages]
        if any(map(_is_empty_reply, messages)) and not template.takes_empty_replies:
            messages = [message for message in messages if not _is_empty_reply(message)]
        if tools and template.shows_tools and not template.shows_definitions:
            tools = list(map(with_references_inlined, tools))
        if template.reasoning == HARMONY_ANALYSIS:
            tools = list(map(with_defaults_as_text, tools))
        if tools and not template.shows_tools:
            messages = _with_instruction(messages, _describe(tools, template.calls))
        elif any(tool != completed(tool) for tool in tools) and not template.takes_bare_tools:
            tools = list(map(completed, tools))
        messages = _with_system_shown(list(_in_turns(messages, template)), template)
        return replace(chat, messages=messages, tools=tools, variables={**_effort(chat, template), **chat.variables})


def _effort(chat: Conversation, template: Abilities) -> dict[str, Any]:
    """The variables for the effort that was asked, or for the nearest that it takes. Of two, the higher."""
    if (effort := chat.reasoning_effort) is None:
        return {}
    switches = [name for name in THINKING_SWITCHES if name in template.inputs]
    is_set = chat.variables.keys() & {*THINKING_SWITCHES, "thinking_mode"}
    variables: dict[str, Any] = {} if is_set else dict.fromkeys(switches, effort != "none")
    if "reasoning_effort" not in template.inputs or (switches and effort == "none"):
        return variables
    known = _HARMONY_EFFORTS if template.reasoning == HARMONY_ANALYSIS else EFFORTS[effort != "none" :]
    nearest = sorted(known, key=lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort) - 0.25))
    taken = next(filter(template.takes_effort, nearest), None)
    return {**variables, "reasoning_effort": taken} if taken else variables


def _with_reasoning(message: Message, template: Abilities) -> Message:
    if not (thought := message.get("reasoning_content")):
        return message
    content = message["content"]
    if template.reasoning == MISTRAL_THINK and "reasoning_content" not in template.source:
        return {**message, "content": MISTRAL_THINK.opening + thought + MISTRAL_THINK.closing + content}
    if content and message.get("tool_calls") and not template.takes_text_with_reasoning:
        thought, content = f"{thought}\n\n{content}", ""
    return {**message, "content": content, **dict.fromkeys(REASONING_KEYS, thought)}


def _with_calls(messages: Sequence[Message], template: Abilities) -> Sequence[Message]:
    if template.calls.history_id:
        messages = list(_with_new_ids(messages, template.calls.history_id))
    if template.arguments and not template.shows_parallel_calls:
        messages = list(_one_call_each(messages))
    if template.arguments != "mapping":
        messages = [_spelled(message, template) if message.get("tool_calls") else message for message in messages]
    return messages if template.shows_results else list(_results_from_user(messages))


def _with_new_ids(messages: Sequence[Message], form: str) -> Iterator[Message]:
    """Results are in the order of their calls. An id depends only on those before it, so the prefix cache holds."""
    numbers, unanswered = count(), deque[str]()
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [{**call, "id": _new_id(call, form, next(numbers))} for call in calls]
            unanswered = deque(call["id"] for call in calls)
            yield {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            yield {**message, "tool_call_id": unanswered.popleft()}
        else:
            yield message


def _new_id(call: Mapping[str, Any], form: str, number: int) -> str:
    fits = form == NUMBERED_ID and re.fullmatch("[A-Za-z0-9]{9}", call["id"])
    return call["id"] if fits else form.format(name=call["function"]["name"], number=number)


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call becomes a turn of its own, with its result behind it."""
    later = deque[Message]()
    for message in messages:
        while later and message["role"] != "tool":
            yield later.popleft()
        if calls := message.get("tool_calls"):
            later += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
            yield {**message, "tool_calls": calls[:1]}
        else:
            yield message
            if later:
                yield later.popleft()
    yield from later


def _spelled(message: Message, template: Abilities) -> Message:
    """With its arguments as JSON text or, if the template would drop the calls, with those as the model wrote them."""
    functions = [call["function"] for call in message["tool_calls"]]
    if template.arguments is None:
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**others, "content": message["content"] + template.calls.write(functions)}
    functions = [{**one, "arguments": json.dumps(one["arguments"], ensure_ascii=False)} for one in functions]
    calls = [{**call, "function": one} for call, one in zip(message["tool_calls"], functions, strict=True)]
    return {**message, "tool_calls": calls}


def _results_from_user(messages: Sequence[Message]) -> Iterator[Message]:
    """Results share one turn with the user's messages beside them, since many templates want the roles to alternate."""
    for _, run in groupby(messages, lambda message: message["role"] in ("tool", "user")):
        group = list(run)
        if any(message["role"] == "tool" for message in group):
            yield {"role": "user", "content": "\n".join(map(_as_users_text, group))}
        else:
            yield from group


def _as_users_text(message: Message) -> str:
    content: str = message["content"]
    return f"{TOOL_RESPONSE.opening}\n{content}\n{TOOL_RESPONSE.closing}" if message["role"] == "tool" else content


def _describe(tools: Sequence[Mapping[str, Any]], syntax: CallSyntax) -> str:
    functions = ({key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools)
    example = syntax.write([{"name": "tool_name", "arguments": {"a_text": "value", "a_number": 1}}])
    return _TOOLS.format(tools="\n".join(json.dumps(one, ensure_ascii=False) for one in functions), example=example)


def _with_instruction(messages: Sequence[Message], instruction: str) -> list[Message]:
    if messages and (first := messages[0])["role"] in INSTRUCTING_ROLES:
        return [{**first, "content": f"{first['content']}\n\n{instruction}"}, *messages[1:]]
    return [{"role": "system", "content": instruction}, *messages]


def _in_turns(messages: Sequence[Message], template: Abilities) -> Iterator[Message]:
    """For a template that wants the user and the assistant to alternate."""
    previous = ""
    for role, run in groupby(messages, lambda message: message["role"]):
        group = list(run)
        if role == "user" and previous == "tool" and not template.takes_user_after_results:
            yield {"role": "assistant", "content": ""}
        if role == "user" and len(group) > 1 and not template.takes_users_in_a_row:
            group = [{**group[0], "content": "\n\n".join(message["content"] for message in group)}]
        yield from group
        previous = role


def _with_system_shown(messages: list[Message], template: Abilities) -> list[Message]:
    """Where the template would lose the system message, it goes where such templates put it: into a user's."""
    users = [number for number, message in enumerate(messages) if message["role"] == "user"]
    if not users or messages[0]["role"] != "system":
        return messages
    if template.shows_system and (users[-1] == len(messages) - 1 or template.keeps_system):
        return messages
    place = users[-1] if template.shows_system else users[0]
    joined = {**messages[place], "content": f"{messages[0]['content']}\n\n{messages[place]['content']}"}
    return [*messages[1:place], joined, *messages[place + 1 :]]


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not any(map(message.get, ("content", "tool_calls", "reasoning_content")))
