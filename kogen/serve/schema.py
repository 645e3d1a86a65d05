"""The fields of OpenAI's two completion requests. What is not listed here is refused."""

from __future__ import annotations

import hashlib
import json
from dataclasses import fields
from itertools import groupby
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from kogen.engine.reuse import CacheScope
from kogen.engine.sampling import MAX_BIAS, MAX_PENALTY, SamplingOptions
from kogen.io.documents import suggestion
from kogen.serve.backend import Ask, Chat
from kogen.serve.bodies import check_containers, parse_object
from kogen.serve.refusals import ApiError, unsupported

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_LISTED_TOKENS = 16384  # In logit_bias, and in suppress_tokens.
# Chat templates commonly take a time that grows with the square of these.
MAX_TOOLS, MAX_MESSAGES, MAX_CALLS = 512, 4096, 4096

# Options that kogen lacks, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
}
_SCOPE_FIELDS = ("cache_salt", "prompt_cache_key", "user", "safety_identifier")
_LABELS = ("metadata", *_SCOPE_FIELDS)  # They have no bearing on a reply.

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


def _without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if value is not None}


class _Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        """Of the unknown fields only the first stays, since pydantic would write an error for each."""
        if not isinstance(data, dict):
            return data
        known, given = cls.model_fields, _without_nulls(data)
        unknown = next((key for key in given if key not in known), None)
        return {key: value for key, value in given.items() if key in known or key == unknown}


def cache_scope(body: dict[str, Any], key: int) -> CacheScope:
    """Requests share a scope if they have the same API key and agree in all four fields. An empty field is unset."""
    named = {name: body[name] for name in _SCOPE_FIELDS if body.get(name) not in (None, "")}
    return CacheScope(key, hashlib.sha256(json.dumps(named).encode()).hexdigest() if named else None)


class _StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Completion(_Fields):
    """What both endpoints take."""

    model: str
    max_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float | None = Field(None, gt=0, allow_inf_nan=False)
    presence_penalty: float | None = Field(None, ge=-MAX_PENALTY, le=MAX_PENALTY)
    frequency_penalty: float | None = Field(None, ge=-MAX_PENALTY, le=MAX_PENALTY)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]] = {}
    suppress_tokens: Items[Annotated[int, Field(ge=0)]] | None = Field(None, max_length=MAX_LISTED_TOKENS)
    stop: Items[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]] = Field([], max_length=MAX_STOPS)
    stream: bool = False
    stream_options: _StreamOptions | None = None
    ignore_eos: bool = False
    return_token_ids: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        """Before pydantic writes an error for each."""
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"it has {len(biases):,} tokens, and the limit is {MAX_LISTED_TOKENS:,}")
        return biases

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        for name, neutral in _NEUTRAL.items():
            value = body.get(name)
            # True equals 1, and `logprobs: 0` asks for those of the chosen tokens.
            if value is not None and (value not in neutral or isinstance(value, bool) != isinstance(neutral[0], bool)):
                raise unsupported(name, f"{name} is not supported; leave it out, or set it to {json.dumps(neutral[0])}")
        try:
            read = cls.model_validate({key: body[key] for key in body if key not in _NEUTRAL and key not in _LABELS})
        except pydantic.ValidationError as cause:
            fault = min(cause.errors(include_url=False), key=lambda fault: fault["type"] != "extra_forbidden")
            place = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in fault["loc"])[1:]
            if fault["type"] == "extra_forbidden":
                hint = suggestion(place, cls.model_fields) or "; leave it out"
                raise unsupported(place, f"{place} is unknown or not supported{hint}") from None
            problem = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
            raise ApiError(f"{place}: {problem.removeprefix('Value error, ')}", place) from None
        if read.stream_options and not read.stream:
            raise ApiError("stream_options needs `stream: true`", "stream_options")
        return read

    def ask(self) -> Ask:
        raise NotImplementedError

    def _ask(self, prompt: str | list[int] | Chat, max_tokens: int | None) -> Ask:
        sampling = self.model_dump(include={option.name for option in fields(SamplingOptions)}, exclude_none=True)
        sampling["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if self.seed is not None:
            sampling["seed"] = self.seed % 2**64
        if self.top_k == -1:
            sampling["top_k"] = 0
        return Ask(prompt, max_tokens, sampling, self.stop, self.ignore_eos)


class TextCompletion(Completion):
    prompt: Any

    def ask(self) -> Ask:
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise unsupported("prompt", "a request takes one prompt; send several requests, which run together")
            prompt = prompt[0]
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(item) is int for item in prompt))):
            raise ApiError("prompt must be text or a list of token ids", "prompt")
        return self._ask(prompt, self.max_tokens or 16)


class _Invocation(_Fields):
    name: ToolName
    arguments: str
    parsed_arguments: Any = None  # The official client adds this to a message that is sent back.


class _ToolCall(_Fields):
    id: str
    type: Literal["function"] = "function"
    function: _Invocation
    index: int = 0  # Left over from a stream.


class _Message(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: Items[_ToolCall] = []
    tool_call_id: str | None = None
    annotations: list[Any] = Field([], max_length=0)

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            text = part.get("text") if isinstance(part, dict) else None
            if not (isinstance(text, str) and _without_nulls(part) == {"type": "text", "text": text}):
                raise ValueError('only text is supported, as parts of the form {"type": "text", "text": "..."}')
        return "\n".join(part["text"] for part in content)

    @pydantic.model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant makes tool_calls")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("a message has a tool_call_id if, and only if, its role is tool")
        if self.content is None and self.role != "assistant":
            raise ValueError("content is missing")
        return self

    def for_template(self, place: str) -> dict[str, Any]:
        """Templates take a call's arguments as an object."""
        message = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        message |= {"role": self.role, "content": self.content or ""}
        for number, call in enumerate(self.tool_calls):
            param = f"{place}.tool_calls[{number}].function.arguments"
            arguments = parse_object(call.function.arguments or "{}", param, param)
            function = {"name": call.function.name, "arguments": arguments}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


class _Function(_Fields):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)


class _Tool(_Fields):
    type: Literal["function"]
    function: _Function


class ChatCompletion(Completion):
    messages: Items[_Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    tools: Items[_Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        """The lists are counted before their items are validated."""
        messages = _list_in(body, "messages")
        _check_count(len(_list_in(body, "tools")), MAX_TOOLS, "tools", "tools")
        _check_count(len(messages), MAX_MESSAGES, "messages", "messages")
        calls = sum(len(_list_in(message, "tool_calls")) for message in messages)
        _check_count(calls, MAX_CALLS, "tool calls", "messages")
        return super().read(body)

    def ask(self) -> Ask:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", 'kogen cannot force a call, so tool_choice must be "auto" or "none"')
        for number, tool in enumerate(self.tools):
            if tool.function.strict:
                message = "kogen cannot hold a call's arguments to a schema; leave out strict, and check them"
                raise unsupported(f"tools[{number}].function.strict", message)
        arguments = "".join(call.function.arguments for message in self.messages for call in message.tool_calls)
        check_containers(arguments, "the JSON in the calls' arguments", "messages")
        messages = [message.for_template(f"messages[{number}]") for number, message in enumerate(self.messages)]
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice == "auto"]
        chat = Chat(_results_in_order(messages), tools, self.chat_template_kwargs, not self.parallel_tool_calls)
        return self._ask(chat, next(iter(limits), None))


def _list_in(data: Any, name: str) -> list[Any]:
    found = data.get(name) if isinstance(data, dict) else None
    return found if isinstance(found, list) else []


def _check_count(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        raise ApiError(f"the request has {count:,} {what}, more than the limit of {limit:,}; send fewer", param)


def _results_in_order(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Most templates show no ids, so the model can only pair results with calls by their order."""
    ordered: list[dict[str, Any]] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        if are_results:
            calls = [call["id"] for message in ordered[-1:] for call in message.get("tool_calls", ())]
            if sorted(calls) != sorted(result["tool_call_id"] for result in group):
                message = "tool messages must follow the assistant's tool_calls, and answer each call's id once"
                raise ApiError(message, f"messages[{len(ordered)}].tool_call_id")
            places = {call: number for number, call in enumerate(calls)}
            group.sort(key=lambda result: places[result["tool_call_id"]])
        ordered += group
    return ordered
