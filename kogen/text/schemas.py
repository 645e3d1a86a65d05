"""What a tool's JSON schema says of the types of its parameters. A schema may be anything that a client sent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

JSON_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_MOST_VISITS = 256  # References may form a cycle, or a tree of any size.


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "object")


def tool_schema(tools: Sequence[Mapping[str, Any]], name: str) -> Mapping[str, Any]:
    """That of its parameters. It is empty for a tool that is unknown."""
    found = (tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name)
    return _mapping(next(found, None))


def resolved(root: Mapping[str, Any], schema: object) -> Mapping[str, Any]:
    """`schema` with what its `$ref` points to within `root`."""
    own = _mapping(schema)
    if not (isinstance(reference := own.get("$ref"), str) and reference.startswith("#")):
        return own
    target: Mapping[str, Any] = root
    for key in reference.split("/")[1:]:
        target = _mapping(target.get(key.replace("~1", "/").replace("~0", "~")))
    return {**target, **{key: value for key, value in own.items() if key != "$ref"}}


def parameter_types(root: Mapping[str, Any], key: str) -> frozenset[str]:
    """The `JSON_TYPES` that a parameter may have: all of them, if the schema does not say."""
    top = resolved(root, root)
    waiting, types = [_mapping(top.get("properties")).get(key, top.get("additionalProperties"))], set[str]()
    for _ in range(_MOST_VISITS):
        if not waiting:
            return frozenset(types) or JSON_TYPES
        schema = resolved(root, waiting.pop())
        choices = [choice for name in ("anyOf", "oneOf", "allOf") for choice in _list(schema.get(name))]
        if own := _own_types(schema):
            types |= own
        elif choices or "$ref" in schema:
            waiting += choices or [schema]
        else:
            break
    return JSON_TYPES


def _own_types(schema: Mapping[str, Any]) -> set[str]:
    declared = schema.get("type")
    names = ("number" if name == "integer" else name for name in _list(declared) or [declared])
    types = {name for name in names if isinstance(name, str) and name in JSON_TYPES}
    types = types or set(map(type_of, [schema["const"]] if "const" in schema else _list(schema.get("enum"))))
    return types | {"null"} if types and schema.get("nullable") else types


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()
