"""Rewrites the definition of a tool for a template that would reject it, or show only a part. See `fitting`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from kogen.text.schemas import Schema, as_mapping, branches

Tool = Mapping[str, Any]
_MOST_PARTS, _MOST_LEVELS = 2000, 8  # Of one tool's schema, whose references may form a tree of any size.


def with_references_inlined(tool: Tool) -> Tool:
    """pydantic refers to each enum and nested model, and writes an optional value as `anyOf`.

    A template that knows neither would show those parameters with no type at all.
    """
    root = as_mapping(tool["function"].get("parameters"))
    parameters = _inlined(root, root, (), iter(range(_MOST_PARTS, 0, -1)))
    return {**tool, "function": {**tool["function"], "parameters": parameters}} if root else tool


def _inlined(root: Schema, schema: Any, within: tuple[Any, ...], budget: Iterator[int]) -> Any:
    """`within` has the references that lead here. One that recurs is left as it is."""
    if not (isinstance(schema, Mapping) and next(budget, 0)):
        return schema
    choice = [schema.get(key) for key in ("$ref", "anyOf", "allOf")]
    if any(choice) and choice not in within and len(within) < _MOST_LEVELS:
        within = (*within, choice)
        found = branches(root, schema)
        others = [branch for branch in found if branch.get("type") != "null"]
        if len(others) == 1:  # A parameter's own description says more than that of its type.
            notes = {key: schema[key] for key in ("description", "default") if key in schema}
            schema = {**others[0], **notes, **({"nullable": True} if len(found) > 1 else {})}
    schema = dict(schema)
    if "items" in schema:
        schema["items"] = _inlined(root, schema["items"], within, budget)
    if properties := as_mapping(schema.get("properties")):
        schema["properties"] = {key: _inlined(root, own, within, budget) for key, own in properties.items()}
    return schema


def with_defaults_as_text(tool: Tool) -> Tool:
    """The harmony template fails on any default of an `enum` or a `oneOf` that is no string."""
    parameters = as_mapping(tool["function"].get("parameters"))
    properties = as_mapping(parameters.get("properties"))
    changed = {
        key: {**own, "default": json.dumps(own["default"], ensure_ascii=False)}
        for key, own in properties.items()
        if as_mapping(own).keys() & {"enum", "oneOf"} and not isinstance(own.get("default", ""), str)
    }
    parameters = {**parameters, "properties": {**properties, **changed}}
    return {**tool, "function": {**tool["function"], "parameters": parameters}} if changed else tool


def completed(tool: Tool) -> Tool:
    """With a description and parameters, which some templates need."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    function = {**function, "description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", **tool, "function": function}
