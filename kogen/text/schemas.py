"""What a tool's JSON schema says of the types of its parameters. A schema may be anything that a client sent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

Schema = Mapping[str, Any]
JSON_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_MOST_VISITS = 256  # References may form a cycle, or a tree of any size.


def type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "object")


def tool_schema(tools: Sequence[Mapping[str, Any]], name: str) -> Schema:
    """That of its parameters. It is empty for a tool that is unknown."""
    found = (tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name)
    return as_mapping(next(found, None))


def branches(root: Schema, schema: object) -> list[Schema]:
    """The schemas of which a value must match one, with no reference or choice at their top. References are to `root`.

    Where two are merged, their properties add up. Any other keyword of the inner one replaces the outer one's.
    """
    waiting, found = [as_mapping(schema)], list[Schema]()
    for _ in range(_MOST_VISITS):
        if not waiting:
            return found
        own = dict(waiting.pop())
        if isinstance(reference := own.pop("$ref", None), str):
            waiting.append(_merged(own, _referred(root, reference)))
        elif parts := as_list(own.pop("allOf", None)):
            rest = {"allOf": parts[1:_MOST_VISITS]}
            waiting.append(_merged({**own, **rest}, as_mapping(parts[0])))
        elif choices := as_list(own.pop("anyOf", None) or own.pop("oneOf", None)):
            waiting += (_merged(own, as_mapping(choice)) for choice in reversed(choices[:_MOST_VISITS]))
        else:
            found.append(own)
    return [{}]


def own_types(branch: Schema) -> frozenset[str]:
    """The `JSON_TYPES` that it allows: all of them, if it does not say."""
    declared = as_list(branch.get("type")) or [branch.get("type")]
    types = {name for name in declared if isinstance(name, str) and name in JSON_TYPES}
    if "number" in types:
        types.add("integer")
    listed = set(map(type_of, listed_values(branch)))
    return frozenset(types & listed or types or listed or JSON_TYPES)


def listed_values(branch: Schema) -> Sequence[Any]:
    return [branch["const"]] if "const" in branch else as_list(branch.get("enum"))


def parameter_types(root: Schema, key: str) -> frozenset[str]:
    tops = branches(root, root)
    schemas = [top["properties"][key] for top in tops if key in as_mapping(top.get("properties"))]
    schemas = schemas or [top.get("additionalProperties") for top in tops]
    distinct = {id(schema): schema for schema in schemas}.values()
    found = [branch for schema in distinct for branch in branches(root, schema)]
    nullable = ["null"] if any(branch.get("nullable") for branch in found) else []  # OpenAPI's, which grammars ignore.
    return frozenset(nullable).union(*map(own_types, found))


def as_mapping(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def as_list(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _merged(outer: Schema, inner: Schema) -> Schema:
    merged = {**outer, **inner}
    for key in ("required", "allOf"):
        if key in outer and key in inner:
            merged[key] = [*as_list(outer[key]), *as_list(inner[key])]
    if "properties" in outer and "properties" in inner:
        before, added = as_mapping(outer["properties"]), as_mapping(inner["properties"])
        both = {key: {"allOf": [before[key], added[key]]} for key in before.keys() & added.keys()}
        merged["properties"] = {**before, **added, **both}
    return merged


def _referred(root: Schema, reference: str) -> Schema:
    start, *keys = reference.split("/")
    target = root if start == "#" else {}
    for key in keys:
        target = as_mapping(target.get(key.replace("~1", "/").replace("~0", "~")))
    return target
