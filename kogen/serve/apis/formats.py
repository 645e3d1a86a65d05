"""The fields that give an answer a form: those of the three APIs, and vLLM's for regular expressions and grammars."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from kogen.grammar.constraints import Constraint
from kogen.serve.apis.fields import Fields, by_type
from kogen.serve.refusals import ApiError


class _Schema(Fields):
    """The reply is held to it whether or not it is `strict`."""

    IGNORED = ("description",)
    name: str = "schema"
    strict: bool = False
    definition: dict[str, Any] = Field(alias="schema")


class _PlainFormat(Fields):
    type: Literal["text", "json_object"]

    def constraint(self, place: str) -> Constraint | None:
        return Constraint.json_object(place) if self.type == "json_object" else None


class _NestedSchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: _Schema

    def constraint(self, place: str) -> Constraint | None:
        return Constraint.json_schema(self.json_schema.definition, f"{place}.json_schema.schema")


class _FlatSchemaFormat(_Schema):
    type: Literal["json_schema"]

    def constraint(self, place: str) -> Constraint | None:
        return Constraint.json_schema(self.definition, f"{place}.schema")


# Completions take the first, and the two newer APIs the second.
NestedFormat = Annotated[_PlainFormat | _NestedSchemaFormat, by_type(_PlainFormat, _NestedSchemaFormat)]
FlatFormat = Annotated[_PlainFormat | _FlatSchemaFormat, by_type(_PlainFormat, _FlatSchemaFormat)]

_KINDS = {
    "json": Constraint.json_schema,
    "regex": Constraint.regex,
    "choice": Constraint.choices,
    "grammar": Constraint.grammar,
}


class _StructuredOutputs(Fields):
    json_schema: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: Any = None
    choice: Any = None
    grammar: Any = None


class ConstraintFields(Fields):
    """vLLM took the `guided_` fields until 0.12, and takes `structured_outputs` now."""

    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    def only_constraint(self, own: Constraint | None) -> Constraint | None:
        """`own` is from the field that the API itself has for it."""
        found, outputs = [own] if own else [], self.structured_outputs.model_dump(by_alias=True)
        if outputs["json_object"]:
            found.append(Constraint.json_object("structured_outputs.json_object"))
        for kind, make in _KINDS.items():
            given = {f"structured_outputs.{kind}": outputs[kind], f"guided_{kind}": getattr(self, f"guided_{kind}")}
            found += [make(value, place) for place, value in given.items() if value is not None]
        if len(found) > 1:
            first, second = found[0].where, found[1].where
            raise ApiError(f"{first} and {second} both give the answer's form; leave out one of them", second)
        return found[0] if found else None
