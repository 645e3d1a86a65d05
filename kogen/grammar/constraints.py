"""What a reply must match, as plain values that can be sent to another process."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from kogen.errors import RequestError

MOST_CHARACTERS = 1 << 20  # Of a constraint, and of all tools together.
TOO_DEEP = "it is nested too deeply; flatten it with $defs and $ref"
# All that clients write into the schema of a tool that takes no arguments.
_OF_NO_PARAMETERS = frozenset(("type", "properties", "required", "title", "description", "$schema"))


class GrammarError(RequestError):
    """`where` is the option or field at fault."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(where, problem)
        self.where, self.problem = where, problem

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}"


@dataclass(frozen=True)
class Constraint:
    """The form of an answer. `where` names it in errors."""

    kind: Literal["json", "regex", "grammar", "choices"]
    text: str
    where: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise GrammarError(self.where, f"it must be a string, not {type(self.text).__name__}")
        _check_text(self.text, self.where)

    @classmethod
    def of(cls, schema: Any = None, regex: Any = None, grammar: Any = None, choices: Any = None) -> Self | None:
        """From the keywords of `Engine.generate`."""
        kinds = ((cls.json_schema, schema), (cls.regex, regex), (cls.grammar, grammar), (cls.choices, choices))
        given = [make(value) for make, value in kinds if value is not None]
        if len(given) > 1:
            raise GrammarError(given[1].where, f"it cannot be combined with {given[0].where}; give one of them")
        return given[0] if given else None

    @classmethod
    def json_object(cls, where: str = "schema") -> Self:
        return cls.json_schema({"type": "object"}, where)

    @classmethod
    def json_schema(cls, schema: Any, where: str = "schema") -> Self:
        """`schema` is a dictionary, its JSON text, or a pydantic model."""
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, Mapping | bool | str):
            raise GrammarError(where, f"it must be a JSON schema or a pydantic model, not {schema!r:.60}")
        return cls("json", schema if isinstance(schema, str) else _as_json(schema, where), where)

    @classmethod
    def regex(cls, pattern: Any, where: str = "regex") -> Self:
        return cls("regex", pattern, where)

    @classmethod
    def grammar(cls, source: Any, where: str = "grammar") -> Self:
        """In Lark's notation or in GBNF."""
        return cls("grammar", source, where)

    @classmethod
    def choices(cls, texts: Any, where: str = "choices") -> Self:
        listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | Mapping) else []
        if not listed or not all(isinstance(text, str) and text for text in listed):
            raise GrammarError(where, f"it must be a list of one or more non-empty strings, not {texts!r:.60}")
        return cls("choices", _as_json(listed, where), where)


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Constraint
    strict: bool


@dataclass(frozen=True)
class ToolRule:
    """The tools that a reply may call. If a call is `required`, it has no answer."""

    tools: tuple[Tool, ...]
    required: bool = False
    one_call: bool = False
    where: str = "tools"

    @classmethod
    def of(
        cls,
        tools: Sequence[Mapping[str, Any]],
        choice: Literal["auto", "required"] = "auto",
        name: str | None = None,
        one_call: bool = False,
        where: str = "tools",
    ) -> Self:
        """`tools` are as a chat template takes them. With a `name`, the reply is one call of that tool."""
        found = [_tool(tool.get("function", tool), f"{where}[{number}]") for number, tool in enumerate(tools)]
        if name is not None and not (found := [tool for tool in found if tool.name == name]):
            raise GrammarError("tool_choice", f"no tool is named {name!r:.80}")
        if choice == "required" and not found:
            raise GrammarError("tool_choice", "a call is required, but there are no tools")
        return cls(tuple(found), choice == "required" or name is not None, one_call or name is not None, where)

    @property
    def binds(self) -> bool:
        """Whether it needs a grammar by itself."""
        return self.required or any(tool.strict for tool in self.tools)


def _tool(function: Mapping[str, Any], where: str) -> Tool:
    schema = function.get("parameters") or {"type": "object", "properties": {}}
    if isinstance(schema, Mapping) and schema.get("properties") == {} and schema.keys() <= _OF_NO_PARAMETERS:
        schema = schema if schema.get("required") else {**schema, "additionalProperties": False}
    parameters = Constraint.json_schema(schema, f"{where}.parameters")
    return Tool(str(function.get("name")), parameters, bool(function.get("strict")))


def _as_json(value: Any, where: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise GrammarError(where, TOO_DEEP) from None
    except (TypeError, ValueError) as cause:
        raise GrammarError(where, f"it is not JSON: {cause}") from None


def _check_text(text: str, where: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise GrammarError(where, f"it has {len(text):,} characters; the limit is {MOST_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise GrammarError(where, f"it is not valid Unicode at character {cause.start}; send UTF-8") from None
