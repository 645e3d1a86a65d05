"""A conversation's messages and tools, gathered from the shapes of any API into those that chat templates take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from kogen.grammar.constraints import ToolRule
from kogen.serve.apis.fields import Fields
from kogen.serve.bodies import check_containers, parse_object
from kogen.serve.refusals import ApiError
from kogen.text.chats import Conversation
from kogen.text.formats import TOOL_NAME

# Chat templates commonly take a time that grows with the square of these.
MAX_TOOLS, MAX_MESSAGES, MAX_CALLS = 512, 4096, 4096
MAX_ITEMS = 4 * MAX_MESSAGES  # In the APIs that list each text, thought, call and result by itself.

ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def as_tool(self, *more: str) -> dict[str, Any]:
        fields = {"name", "description", "parameters", *more}
        return {"type": "function", "function": self.model_dump(include=fields, exclude_none=True)}


@dataclass(frozen=True)
class ToolChoice:
    """With `names`, the model is offered only those tools. If it is `forced`, the reply is one call of that tool."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None
    forced: str | None = None

    def offered(self, functions: Sequence[Function]) -> list[Function]:
        check_count(len(functions), MAX_TOOLS, "tools", "tools")
        if self.names is not None:
            if missing := set(self.names) - {function.name for function in functions}:
                raise ApiError(f"tool_choice: no tool is named {min(missing)!r}", "tool_choice")
            functions = [function for function in functions if function.name in self.names]
        return [] if self.mode == "none" else list(functions)


class ToolMode(Fields):
    """OpenAI's `tool_choice` where it is a string, after `mode_as_object`."""

    type: Literal["none", "auto", "required"]

    def choice(self) -> ToolChoice:
        return ToolChoice(self.type)


def mode_as_object(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str | dict[str, Any]


@dataclass
class Message:
    """`answers` is the id of the call whose result it holds, and `place` is where the request has it."""

    role: str
    place: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    answers: str | None = None
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        named = {"name": self.name, "tool_call_id": self.answers, "reasoning_content": _joined(self.thoughts) or None}
        message: dict[str, Any] = {key: value for key, value in named.items() if value is not None}
        message |= {"role": self.role, "content": _joined(self.texts)}
        for call in self.calls:
            arguments = _as_object(call.arguments)
            function = {
                "name": call.name,
                "arguments": {"arguments": call.arguments} if arguments is None else arguments,
            }
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


class History:
    """`param` is the request's field that holds the messages."""

    def __init__(self, param: str) -> None:
        self.messages: list[Message] = []
        self._param = param

    def add(self, role: str, place: str, text: str, answers: str | None = None) -> Message:
        self.messages.append(Message(role, place, [text], answers=answers))
        return self.messages[-1]

    def turn_of(self, role: str, place: str) -> Message:
        """The last message if it has this role, and else a new one."""
        return self.messages[-1] if self.messages and self.messages[-1].role == role else self.add(role, place, "")

    def conversation(
        self, functions: Sequence[Function], choice: ToolChoice, parallel_calls: bool, **options: Any
    ) -> tuple[Conversation, ToolRule | None]:
        """`options` are those of `Conversation`."""
        if not self.messages:
            raise ApiError(f"{self._param} has no message", self._param)
        calls = [call for message in self.messages for call in message.calls]
        check_count(len(self.messages), MAX_MESSAGES, "messages", self._param)
        check_count(len(calls), MAX_CALLS, "tool calls", self._param)
        unparsed = "".join(call.arguments for call in calls if isinstance(call.arguments, str))
        check_containers(unparsed, "the JSON in the calls' arguments", self._param)
        _check_results(self.messages)
        messages = [message.for_template() for message in self.messages]

        offered, rule = choice.offered(functions), None
        if offered or choice.mode == "required":
            mode: Literal["auto", "required"] = "required" if choice.mode == "required" else "auto"
            rule = ToolRule.of([one.as_tool("strict") for one in offered], mode, choice.forced, not parallel_calls)
        tools = [function.as_tool() for function in offered]
        return Conversation(messages, tools, parallel_calls=parallel_calls, **options), rule


def list_in(data: Any, name: str) -> list[Any]:
    """For counting a list before its items are validated."""
    found = data.get(name) if isinstance(data, dict) else None
    return found if isinstance(found, list) else []


def check_count(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        raise ApiError(f"the request has {count:,} {what}, more than the limit of {limit:,}; send fewer", param)


def _joined(texts: list[str]) -> str:
    return "\n".join(text for text in texts if text)


def _as_object(arguments: str | dict[str, Any]) -> dict[str, Any] | None:
    """A stream that was cut inside a call gave its client no object."""
    try:
        return parse_object(arguments or "{}", "arguments") if isinstance(arguments, str) else arguments
    except ApiError:
        return None


def _check_results(messages: list[Message]) -> None:
    """A client cannot run a call that was cut off. If it leaves that one unanswered, the call is dropped."""
    caller = Message("", "")
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        group = list(run)
        if not are_results:
            caller = group[-1]
            continue
        answered = Counter(str(result.answers) for result in group)
        caller.calls = [call for call in caller.calls if call.id in answered or _as_object(call.arguments) is not None]
        if Counter(call.id for call in caller.calls) != answered:
            problem = "tool results must follow the assistant's calls, and answer each call's id once"
            raise ApiError(f"{group[0].place}: {problem}", group[0].place)
