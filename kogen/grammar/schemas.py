"""Prepares a JSON schema for llguidance, and finds the place in one that it refuses. It runs in a worker."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from kogen.grammar.constraints import TOO_DEEP, Constraint, GrammarError
from kogen.io.documents import nests_deeper

# With white space fixed, a model cannot run away in it, and the text between values is forced.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_BRANCHES = ("anyOf", "oneOf", "allOf")
_NESTED = (*_BRANCHES, "items", "prefixItems", "additionalItems", "additionalProperties")
_ALWAYS_TRUE = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
_SEARCH_S = 0.5
_MOST_LEVELS = 100  # llguidance reads JSON of 128 levels, of which a grammar takes a few.


def prepared(constraint: Constraint) -> Any:
    """The schema, so that whatever matches the result is valid under the original."""
    try:
        schema = json.loads(constraint.text, parse_constant=int)  # `int` refuses NaN and Infinity.
    except ValueError as cause:
        raise GrammarError(constraint.where, f"it is not JSON: {cause}") from None
    except RecursionError:
        raise GrammarError(constraint.where, TOO_DEEP) from None
    if not isinstance(schema, dict | bool):
        raise GrammarError(constraint.where, f"it must be a JSON object, not {constraint.text[:60]!r}")
    if isinstance(schema, dict) and nests_deeper(schema, _MOST_LEVELS):
        raise GrammarError(constraint.where, TOO_DEEP)
    nodes = list(_objects(schema))
    merges = any(map(_merges, nodes))
    for node in nodes:
        for key, value in _ALWAYS_TRUE:
            if node.get(key) == value:
                del node[key]
        # A format is an annotation, so one that llguidance does not know says nothing.
        if "format" in node and refusal({"type": "string", "format": node["format"]}):
            del node["format"]
        if not merges and _lists_its_keys(node):
            node["additionalProperties"] = False
    return schema


def spaced(schema: Any) -> dict[str, Any]:
    """As the root of a grammar. The schema's own `x-guidance` may choose other white space."""
    root = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return root if "x-guidance" in root else {**root, "x-guidance": _SPACING}


def refusal(schema: Any) -> str:
    """Why llguidance does not take it, or nothing."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": [{"json_schema": schema}]}))
    return messages[0] if failed else ""


def check(schema: Any, where: str) -> None:
    if message := refusal(schema):
        raise GrammarError(where, f"at {_place(schema, message):.200}, {_explained(message):.300}")


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    """Each with the steps of its JSON pointer."""
    for key, value in node.items() if isinstance(node, dict) else ():
        if key in _MAPS and isinstance(value, dict):
            for name, child in value.items():
                yield f"/{key}/{name.replace('~', '~0').replace('/', '~1')}", child
        elif key in _NESTED and isinstance(value, list):
            yield from ((f"/{key}/{number}", child) for number, child in enumerate(value))
        elif key in _NESTED:
            yield f"/{key}", value


def _objects(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    for _, child in _children(node):
        yield from _objects(child)


def _merges(node: dict[str, Any]) -> bool:
    """Whether it puts several schemas on one value. Then the keys that one of them lists need not be all."""
    parts = [key in node for key in ("anyOf", "$ref")]
    own = node.keys() & {*_MAPS, *_NESTED, "required", "minProperties", "const", "enum"} - {"anyOf", *_DEFINITIONS}
    return "allOf" in node or "oneOf" in node or sum(parts) + bool(own) > 1


def _lists_its_keys(node: dict[str, Any]) -> bool:
    """Other keys would be valid, but nobody who lists the keys wants a model to invent more."""
    listed, required = node.get("properties"), node.get("required", [])
    if not (listed and isinstance(listed, dict) and isinstance(required, list)):
        return False
    others = node.keys() & {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
    return not others and all(isinstance(key, str) and key in listed for key in required)


def _place(schema: Any, message: str) -> str:
    """The pointer to the innermost part that is refused with the same message."""
    shared = {key: schema[key] for key in (*_DEFINITIONS, "$schema") if isinstance(schema, dict) and key in schema}
    node, seen, deadline = schema, ["#"], time.process_time() + _SEARCH_S

    def fails(pointer: str, part: Any) -> bool:
        if pointer in seen or time.process_time() > deadline:
            return False
        return refusal({**shared, **part} if isinstance(part, dict) else part) == message

    while True:
        parts = [*((seen[-1] + steps, child) for steps, child in _children(node)), *_referred(schema, node)]
        if not (found := next((part for part in parts if fails(*part)), None)):
            return seen[-1]
        seen.append(found[0])
        node = found[1]


def _referred(schema: Any, node: Any) -> Iterator[tuple[str, Any]]:
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        start, *steps = unquote(node["$ref"]).split("/")
        for step in steps:
            schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
        if start == "#":
            yield node["$ref"], schema


def _explained(message: str) -> str:
    if message.startswith("Unimplemented keys"):
        return f"{' and '.join(re.findall(r'[$A-Za-z]+(?=.[],])', message))} cannot be enforced; leave it out"
    if message.startswith("oneOf"):
        return "the branches of oneOf may overlap; use anyOf, or give each branch a key with a const of its own"
    if message.startswith("regex parse error"):
        return f"the pattern is refused: {message.rpartition('error: ')[2]}"
    return " ".join(message.split())
