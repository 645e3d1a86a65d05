"""The requests of Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from kogen.serve.apis.answers import Answer
from kogen.serve.apis.fields import CACHE_HINTS, Count, Fields, Items, JoinedText, by_type
from kogen.serve.apis.formats import FlatFormat
from kogen.serve.apis.history import (
    MAX_ITEMS,
    MAX_TOOLS,
    Call,
    Function,
    History,
    ToolChoice,
    ToolName,
    check_count,
    list_in,
)
from kogen.serve.apis.messages_answer import MessageAnswer
from kogen.serve.apis.request import ApiRequest, Stops
from kogen.serve.backend import About, Ask
from kogen.serve.refusals import ApiError
from kogen.text.chats import Effort

_MEDIUM_BUDGET, _HIGH_BUDGET = 4096, 16384  # The least `budget_tokens` that count as each effort.


class _TextBlock(Fields):
    IGNORED = (*CACHE_HINTS, "citations", "parsed_output")
    type: Literal["text"]
    text: str

    def add_to(self, history: History, role: str, place: str) -> None:
        history.turn_of(role, place).texts.append(self.text)


class _ThinkingBlock(Fields):
    """Only Anthropic can read a redacted one."""

    IGNORED = (*CACHE_HINTS, "signature", "data")
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def add_to(self, history: History, role: str, place: str) -> None:
        history.turn_of(role, place).thoughts.append(self.thinking)


class _CallBlock(Fields):
    IGNORED = (*CACHE_HINTS, "caller")
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def add_to(self, history: History, role: str, place: str) -> None:
        history.turn_of(role, place).calls.append(Call(self.id, self.name, self.input))


class _ResultBlock(Fields):
    IGNORED = CACHE_HINTS
    type: Literal["tool_result"]
    tool_use_id: str
    content: JoinedText = ""
    is_error: bool = False

    def add_to(self, history: History, role: str, place: str) -> None:
        """Chat templates have no mark for a tool that failed."""
        text = f"Error: {self.content}" if self.is_error else self.content
        history.add("tool", f"{place}.tool_use_id", text, self.tool_use_id)


_Block = Annotated[
    _TextBlock | _ThinkingBlock | _CallBlock | _ResultBlock,
    by_type(_TextBlock, _ThinkingBlock, _CallBlock, _ResultBlock),
]


def _text_as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(Fields):
    IGNORED = CACHE_HINTS
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], BeforeValidator(_text_as_blocks)]

    @pydantic.model_validator(mode="after")
    def _fits_role(self) -> Self:
        for block in self.content:
            owner = "user" if isinstance(block, _ResultBlock) else "assistant"
            if self.role != owner and not isinstance(block, _TextBlock):
                raise ValueError(f"only a message of the {owner} can have a {block.type} block")
        return self

    def add_to(self, history: History, place: str) -> None:
        """Results go first, since templates take them only right after their calls."""
        blocks = sorted(enumerate(self.content), key=lambda pair: not isinstance(pair[1], _ResultBlock))
        for number, block in blocks:
            block.add_to(history, self.role, f"{place}.content[{number}]")
        if not blocks:
            history.turn_of(self.role, place)


class _Tool(Fields):
    """Every tool is shown to the model at once, and all arguments stream as they come."""

    IGNORED = (*CACHE_HINTS, "defer_loading", "eager_input_streaming")
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = []
    strict: bool = False
    allowed_callers: Items[Literal["direct"]] = []

    def function(self) -> Function:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join([self.description or "", *examples]).strip() if examples else self.description
        return Function(name=self.name, description=description, parameters=self.input_schema, strict=self.strict)


class _Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @pydantic.model_validator(mode="after")
    def _names_a_tool(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("it has a name if, and only if, its type is tool")
        return self

    def choice(self) -> ToolChoice:
        return ToolChoice(self.type if self.type == "auto" or self.type == "none" else "required", forced=self.name)


class _Thinking(Fields):
    IGNORED = ("display",)
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None

    def effort(self) -> Effort:
        if self.type == "disabled":
            return "none"
        budget = self.budget_tokens or _MEDIUM_BUDGET
        return "high" if budget >= _HIGH_BUDGET else "medium" if budget >= _MEDIUM_BUDGET else "low"


class _OutputOptions(Fields):
    effort: Effort | None = None
    format: FlatFormat | None = None


class _KeepThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextManagement(Fields):
    """The server edits no conversation, so it takes only the edit that keeps everything."""

    edits: Items[Annotated[_KeepThinking, by_type(_KeepThinking)]] = []


class CreateMessage(ApiRequest):
    IGNORED = (*ApiRequest.IGNORED, "diagnostics", "inference_geo", "speed")

    messages: Items[_Message] = Field(min_length=1)
    system: JoinedText = ""
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: Items[Annotated[_Tool, by_type(_Tool, default="custom")]] = []
    tool_choice: _Choice = _Choice()
    thinking: _Thinking | None = None
    output_config: _OutputOptions = _OutputOptions()
    output_format: FlatFormat | None = None  # The beta's name for `output_config.format`.
    context_management: _ContextManagement | None = None
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        if body.get("thread") is not None:  # On this code, the official client's tool runner goes on without one.
            message = "the server stores no conversation; leave out thread, and send all messages"
            raise ApiError(message, "thread", "thread_unsupported_request")
        blocks = sum(len(list_in(message, "content")) or 1 for message in list_in(body, "messages"))
        check_count(len(list_in(body, "tools")), MAX_TOOLS, "tools", "tools")
        check_count(blocks, MAX_ITEMS, "content blocks", "messages")
        return super().read(body)

    def asks(self) -> list[Ask]:
        """A conversation that ends with the assistant's text is continued."""
        history = History("messages")
        if self.system:
            history.add("system", "system", self.system)
        for number, message in enumerate(self.messages):
            message.add_to(history, f"messages[{number}]")
        last = history.messages[-1]
        continues = last.role == "assistant" and not last.calls
        if continues and not any(last.texts):
            continues = False
            history.messages.pop()
        chat, rule = history.conversation(
            [tool.function() for tool in self.tools],
            self.tool_choice.choice(),
            not self.tool_choice.disable_parallel_tool_use,
            variables=self.chat_template_kwargs,
            reasoning_effort=self._effort(),
            continue_final_message=continues,
            add_generation_prompt=not continues,
        )
        form, place = self.output_config.format, "output_config.format"
        if form is None:
            form, place = self.output_format, "output_format"
        return [self._ask(chat, self.max_tokens, self.stop_sequences, form.constraint(place) if form else None, rule)]

    def answer(self, model: str, about: About) -> Answer:
        return MessageAnswer(model, self.max_tokens)

    def _effort(self) -> Effort:
        """As at Anthropic, a model thinks only when it is asked to."""
        asked = self.thinking.effort() if self.thinking else None
        return "none" if asked == "none" else self.output_config.effort or asked or "none"

    def _scope_fields(self, body: dict[str, Any]) -> dict[str, Any]:
        return super()._scope_fields(body) | {"metadata.user_id": self.metadata.get("user_id")}


class CountTokens(CreateMessage):
    """It is answered with the length of its prompt, and never as a stream."""

    stream: Literal[False] = False
