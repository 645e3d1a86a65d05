"""`/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from kogen.serve.apis.answers import Answer, Block, Blocks, listed_logprobs
from kogen.serve.apis.choices import ChoicesAnswer, ChoicesRequest
from kogen.serve.apis.fields import CACHE_HINTS, Count, Fields, Items, JoinedText, by_type
from kogen.serve.apis.history import (
    MAX_CALLS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Call,
    Function,
    History,
    ToolChoice,
    ToolMode,
    check_count,
    list_in,
    mode_as_object,
)
from kogen.serve.apis.request import TopCount
from kogen.serve.backend import About, Ask, Update
from kogen.serve.refusals import ApiError
from kogen.text.chats import Effort


class _Invocation(Fields):
    IGNORED = ("parsed_arguments",)  # The official client adds this to a message that is sent back.
    name: str
    arguments: str = ""


class _ToolCall(Fields):
    IGNORED = ("index", *CACHE_HINTS)
    id: str
    type: Literal["function"] = "function"
    function: _Invocation


class _Message(Fields):
    IGNORED = ("annotations", "parsed", "provider_specific_fields", *CACHE_HINTS)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: JoinedText | None = None
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    name: str | None = None
    tool_calls: Items[_ToolCall] = []
    tool_call_id: str | None = None

    @pydantic.model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content or self.reasoning):
            raise ValueError("only the assistant has tool_calls and reasoning")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("a message has a tool_call_id if, and only if, its role is tool")
        if self.content is None and self.role != "assistant":
            raise ValueError("content is missing")
        return self

    def add_to(self, history: History, place: str) -> None:
        place = f"{place}.tool_call_id" if self.role == "tool" else place
        message = history.add(self.role, place, self.content or self.refusal, self.tool_call_id)
        message.name, message.thoughts = self.name, [self.reasoning_content or self.reasoning]
        message.calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]


class _Tool(Fields):
    IGNORED = CACHE_HINTS
    type: Literal["function"]
    function: Function

    def choice(self) -> ToolChoice:
        return ToolChoice("required", forced=self.function.name)


class _Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Items[_Tool] = Field(max_length=MAX_TOOLS)


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed

    def choice(self) -> ToolChoice:
        return ToolChoice(self.allowed_tools.mode, [tool.function.name for tool in self.allowed_tools.tools])


_Choice = Annotated[
    ToolMode | _Tool | _AllowedTools, by_type(ToolMode, _Tool, _AllowedTools), BeforeValidator(mode_as_object)
]


class ChatCompletion(ChoicesRequest):
    ID_PREFIX, OBJECT, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    IGNORED = (*ChoicesRequest.IGNORED, "prediction")

    messages: Items[_Message] = Field(min_length=1)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    tools: Items[Annotated[_Tool, by_type(_Tool)]] = []
    tool_choice: _Choice = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: Items[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    echo: Literal[False] = False

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        messages = list_in(body, "messages")
        check_count(len(list_in(body, "tools")), MAX_TOOLS, "tools", "tools")
        check_count(len(messages), MAX_MESSAGES, "messages", "messages")
        check_count(sum(len(list_in(one, "tool_calls")) for one in messages), MAX_CALLS, "tool calls", "messages")
        return super().read(body)

    def asks(self) -> list[Ask]:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs `logprobs: true`", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "a reply cannot both continue the last message and start one; leave out add_generation_prompt"
            raise ApiError(message, "add_generation_prompt")
        history = History("messages")
        for number, one in enumerate(self.messages):
            one.add_to(history, f"messages[{number}]")
        chat, rule = history.conversation(
            [tool.function for tool in self.tools],
            self.tool_choice.choice(),
            self.parallel_tool_calls,
            variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
        )
        limit, top = next(iter(limits), None), self.top_logprobs if self.logprobs else None
        return self._repeated(self._ask(chat, limit, self.stop, self._constraint(), rule, logprobs=top))

    def answer(self, model: str, about: About) -> Answer:
        return ChoicesAnswer(self, model, about, 1, lambda: _ChatChoice(self.logprobs))


class _ChatChoice:
    def __init__(self, shows_logprobs: bool) -> None:
        self._shows_logprobs, self._blocks, self._calls = shows_logprobs, Blocks(), 0

    def whole(self, updates: Sequence[Update]) -> dict[str, Any]:
        self._blocks = blocks = Blocks.of(updates)
        message = {"role": "assistant", **_texts(blocks.text_of("text"), blocks.text_of("reasoning")), "refusal": None}
        calls = [_call(block, block.text) for block in blocks.all if block.kind == "call"]
        fields = {"content": message["content"] or None, "tool_calls": calls} if calls else {}
        return {"message": {**message, **fields}, **self._rest(updates)}

    def chunk(self, update: Update, first: bool) -> dict[str, Any]:
        texts, calls = {"text": "", "reasoning": ""}, dict[int, dict[str, Any]]()
        for kind, block, text in self._blocks.add(update.deltas, update.finish_reason):
            if block.kind != "call":
                texts[block.kind] += text
            elif kind == "start":
                calls[block.index] = {"index": self._calls, **_call(block, "")}
                self._calls += 1
            elif text:
                call = calls.setdefault(block.index, {"index": self._calls - 1, "function": {"arguments": ""}})
                call["function"]["arguments"] += text
        delta: dict[str, Any] = {"role": "assistant"} if first else {}
        delta |= _texts(texts["text"], texts["reasoning"])
        if calls:
            delta["tool_calls"] = list(calls.values())
        return {"delta": delta, **self._rest([update])}

    def _rest(self, updates: Sequence[Update]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if updates[-1].finish_reason == "stop" and self._blocks.called:
            fields["finish_reason"] = "tool_calls"
        if self._shows_logprobs:
            content = listed_logprobs(token for update in updates for token in update.logprobs)
            fields["logprobs"] = {"content": content, "refusal": None}
        return fields


def _texts(content: str, reasoning: str) -> dict[str, Any]:
    """Some clients know reasoning by DeepSeek's name for it, and others by OpenRouter's."""
    return {"content": content, **({"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {})}


def _call(block: Block, arguments: str) -> dict[str, Any]:
    return {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": arguments}}
