"""The request of `/v1/responses`. The server stores no response, so each request brings its whole conversation."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from kogen.serve.apis.answers import Answer
from kogen.serve.apis.fields import Count, Fields, Items, JoinedText, by_type
from kogen.serve.apis.formats import FlatFormat
from kogen.serve.apis.history import (
    MAX_ITEMS,
    MAX_TOOLS,
    Call,
    Function,
    History,
    ToolChoice,
    ToolMode,
    ToolName,
    check_count,
    list_in,
    mode_as_object,
)
from kogen.serve.apis.request import ApiRequest, Stops, TopCount
from kogen.serve.apis.responses_answer import ResponseAnswer
from kogen.serve.backend import About, Ask
from kogen.serve.refusals import ApiError, unsupported
from kogen.text.chats import Effort

_LOGPROBS = "message.output_text.logprobs"
_STATEFUL = ("previous_response_id", "conversation")


class _Item(Fields):
    IGNORED: ClassVar[tuple[str, ...]] = ("id", "status", "phase", "caller", "encrypted_content", "parsed_arguments")


class _MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: JoinedText

    def add_to(self, history: History, place: str) -> None:
        if self.role == "assistant":
            history.turn_of(self.role, place).texts.append(self.content)
        else:
            history.add(self.role, place, self.content)


class _ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: JoinedText = ""
    summary: JoinedText = ""

    def add_to(self, history: History, place: str) -> None:
        if thought := self.content or self.summary:
            history.turn_of("assistant", place).thoughts.append(thought)


class _CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def add_to(self, history: History, place: str) -> None:
        call = Call(self.call_id, _full_name(self.namespace, self.name), self.arguments)
        history.turn_of("assistant", place).calls.append(call)


class _ResultItem(_Item):
    IGNORED = (*_Item.IGNORED, "name", "namespace")
    type: Literal["function_call_output"]
    call_id: str
    output: JoinedText

    def add_to(self, history: History, place: str) -> None:
        history.add("tool", f"{place}.call_id", self.output, self.call_id)


_InputItem = Annotated[
    _MessageItem | _ReasoningItem | _CallItem | _ResultItem,
    by_type(_MessageItem, _ReasoningItem, _CallItem, _ResultItem, default="message"),
]


def _text_as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _FunctionTool(Function):
    """Every tool is shown to the model at once, so none has to be loaded later."""

    IGNORED = ("defer_loading", "output_schema")
    type: Literal["function"]
    allowed_callers: Items[Literal["direct"]] | None = None

    def choice(self) -> ToolChoice:
        return ToolChoice("required", forced=self.name)


class _Namespace(Fields):
    """The model sees its functions beside the others, with the namespace in their names."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[Annotated[_FunctionTool, by_type(_FunctionTool)]]

    def functions(self) -> list[Function]:
        """The first one carries the namespace's description."""
        found: list[Function] = [one.model_copy(update={"name": _full_name(self.name, one.name)}) for one in self.tools]
        if found and self.description:
            found[0].description = f"{self.description}\n\n{found[0].description or ''}".strip()
        return found


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[_FunctionTool] = Field(max_length=MAX_TOOLS)

    def choice(self) -> ToolChoice:
        return ToolChoice(self.mode, [tool.name for tool in self.tools])


_Tool = Annotated[_FunctionTool | _Namespace, by_type(_FunctionTool, _Namespace)]
_Choice = Annotated[
    ToolMode | _FunctionTool | _AllowedTools,
    by_type(ToolMode, _FunctionTool, _AllowedTools),
    BeforeValidator(mode_as_object),
]


class _TextOptions(Fields):
    format: FlatFormat | None = None
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(Fields):
    IGNORED = ("summary", "generate_summary")  # The reply has the reasoning itself.
    effort: Effort | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class CreateResponse(ApiRequest):
    PROMPT_FIELD = "input"
    # `max_tool_calls` limits only the tools that a server runs itself.
    IGNORED = (*ApiRequest.IGNORED, "client_metadata", "max_tool_calls", "stream_options")

    input: Annotated[Items[_InputItem], BeforeValidator(_text_as_items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[_Tool] = []
    tool_choice: _Choice = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Items[str] = []
    top_logprobs: TopCount = 0
    stop: Stops = []
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        if name := next((name for name in _STATEFUL if body.get(name) is not None), None):
            raise unsupported(name, f"the server stores no response; leave out {name}, and send all items in input")
        tools = sum(len(list_in(tool, "tools")) or 1 for tool in list_in(body, "tools"))
        check_count(tools, MAX_TOOLS, "tools", "tools")
        check_count(len(list_in(body, "input")), MAX_ITEMS, "items", "input")
        return super().read(body)

    def asks(self) -> list[Ask]:
        history = History("input")
        if self.instructions:
            history.add("system", "instructions", self.instructions)
        for number, item in enumerate(self.input):
            item.add_to(history, f"input[{number}]")
        chat, rule = history.conversation(
            self._functions(),
            self.tool_choice.choice(),
            self.parallel_tool_calls,
            variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )
        constraint = self.text.format.constraint("text.format") if self.text.format else None
        top = self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None
        return [self._ask(chat, self.max_output_tokens, self.stop, constraint, rule, logprobs=top)]

    def answer(self, model: str, about: About) -> Answer:
        spaces = [tool for tool in self.tools if isinstance(tool, _Namespace)]
        names = {
            _full_name(space.name, tool.name): {"namespace": space.name, "name": tool.name}
            for space in spaces
            for tool in space.tools
        }
        return ResponseAnswer({"model": model, **self._settings()}, names)

    def _functions(self) -> list[Function]:
        found = [one for tool in self.tools for one in (tool.functions() if isinstance(tool, _Namespace) else [tool])]
        names = [function.name for function in found]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ApiError(f"two tools are named {repeated}, counting their namespaces; rename one", "tools")
        return found

    def _settings(self) -> dict[str, Any]:
        """Those that a response repeats."""
        plain = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p")
        choice, text = self.tool_choice, _dump(self.text.format) if self.text.format else {"type": "text"}
        return {
            **{name: getattr(self, name) for name in plain},
            "tools": [_dump(tool) for tool in self.tools],
            "tool_choice": choice.type if isinstance(choice, ToolMode) else _dump(choice),
            "text": {"format": text},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": self.truncation,
            "store": False,
        }


def _dump(fields: Fields) -> dict[str, Any]:
    return fields.model_dump(by_alias=True, exclude_none=True, serialize_as_any=True)


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
