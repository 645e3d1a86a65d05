"""Reads the objects of a request. A field that is neither declared nor known to be harmless is refused by name."""

from __future__ import annotations

from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import pydantic
from pydantic import BeforeValidator, Field, PlainValidator

from kogen.io.documents import suggestion
from kogen.serve.refusals import ApiError, unsupported

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]

CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")  # The prefix cache needs none.
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
# What a reply says about its text, and what clients add to it. Both come back with the conversation.
_NOTES = ("annotations", "citations", "logprobs", "parsed", "parsed_output", "id", "index")
_PART_KEYS = frozenset(("type", "text", "refusal", *CACHE_HINTS, *_NOTES))


class Fields(pydantic.BaseModel):
    """A null counts as absent. `IGNORED` names the fields that cannot change the reply."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid")
    IGNORED: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, data: Any) -> Any:
        """Of the unknown fields only the first stays, since pydantic would write an error for each."""
        if not isinstance(data, dict):
            return data
        known = _keys(cls)
        given = {key: value for key, value in data.items() if value is not None and key not in cls.IGNORED}
        unknown = next((key for key in given if key not in known), None)
        return {key: value for key, value in given.items() if key in known or key == unknown}

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except pydantic.ValidationError as cause:
            fault = min(cause.errors(include_url=False), key=lambda fault: fault["type"] != "extra_forbidden")
            place = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in fault["loc"])[1:]
            if fault["type"] == "extra_forbidden":
                hint = suggestion(place, _keys(cls)) or "; leave it out"
                raise unsupported(place, f"{place} is unknown or not supported{hint}") from None
            problem = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
            raise ApiError(f"{place}: {problem.removeprefix('Value error, ')}", place) from None


@cache
def _keys(kind: type[Fields]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


def by_type(*kinds: type[Fields], default: str | None = None) -> PlainValidator:
    """Reads an object as the one of `kinds` that its `type` names. pydantic's own would put that name in the place."""
    table = {name: kind for kind in kinds for name in get_args(kind.model_fields["type"].annotation)}

    def read(data: Any) -> Fields:
        if not isinstance(data, dict):
            raise ValueError("Input should be an object")
        name = data.get("type") or default
        if not (isinstance(name, str) and name in table):
            raise ValueError(f"the type {name!r:.60} is not supported; the types are {', '.join(table)}")
        return table[name].model_validate(data)

    return PlainValidator(read)


def _join_parts(content: Any) -> Any:
    return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


def _part_text(part: Any) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) and part.get("type") in _TEXT_TYPES else None
    if not isinstance(text, str):
        raise ValueError('only text is supported, as parts of the form {"type": "text", "text": "..."}')
    if unknown := next((key for key, value in part.items() if value is not None and key not in _PART_KEYS), None):
        raise ValueError(f"a part's field {unknown[:60]} is unknown or not supported; leave it out")
    return text


JoinedText = Annotated[str, BeforeValidator(_join_parts)]  # A string, or a list of parts that each hold text.
