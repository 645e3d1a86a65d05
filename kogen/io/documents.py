"""Reads JSON and YAML files as people save them, and reports faults by file, line and key."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from kogen.errors import KogenError
from kogen.io.text_files import MAX_BYTES, read_text

MAX_DEPTH = 32
MAX_DIGITS = 40  # transformers writes 31 for a length without limit.
MAX_YAML_BYTES, MAX_YAML_VALUES = 256 << 10, 5000
_TOO_DEEP = f"nested too deeply; the limit is {MAX_DEPTH} levels"
_TOO_LONG = f"an integer has more than the limit of {MAX_DIGITS} digits"
_JSON_TOKEN = re.compile(r'"((?:[^"\\]|\\.)*+)"(\s*:)?|[][{},]')
_LOCATED_TOKENS = 50_000  # A fault beyond them is reported without its line, which keeps the refusal quick.
Schema = TypeVar("Schema", bound=pydantic.BaseModel)
Keys = tuple[str | int, ...]
# Where YAML needs plain spaces, and text that was copied from a web page has no-break ones.
_LAYOUT = re.compile(r"(?m)^[- \xa0]+|[:,][ \xa0]+|(?<![ \xa0])[ \xa0]+(?:#|$)")


class Inconsistent(ValueError):
    """Raised by a schema's validator to blame a key below the section that it checks."""

    def __init__(self, keys: Keys, message: str) -> None:
        super().__init__(message)
        self.keys = keys


def too_new(version: int | str, newest: int) -> str:
    return f"version {version} needs a newer kogen; this one reads up to {newest}"


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:200], list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def first_few(names: Sequence[str]) -> str:
    """For a message about names from a file, which may be many and long."""
    shown = [f"{name:.120}" for name in names[:3]]
    return ", ".join([*shown, "..."] if len(names) > len(shown) else shown)


@dataclass(frozen=True)
class Document:
    """A parsed mapping that remembers where its keys were."""

    origin: str
    data: Mapping[str, Any]
    error: type[KogenError]
    locate: Callable[[], Mapping[Keys, int]] = dict

    @cached_property
    def lines(self) -> Mapping[Keys, int]:
        return self.locate()

    def fault(self, keys: Keys, message: str) -> KogenError:
        line = next((self.lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self.lines), None)
        place = f"{self.origin}:{line}" if line else self.origin
        return self.error(f"{place}: {'.'.join(map(str, keys))}: {message}" if keys else f"{place}: {message}")

    def refuse_newer(self, version: object, newest: int) -> None:
        """`version` is the document's `format`. Any other fault in it is left to the schema."""
        if isinstance(version, int) and version > newest:
            raise self.fault(("format",), too_new(version, newest))

    def parse(self, schema: type[Schema], *keys: str) -> Schema:
        """The mapping under `keys`, validated."""
        data: Any = self.data
        for key in keys:
            data = data[key]
        try:
            return schema.model_validate(data)
        except pydantic.ValidationError as cause:
            faults = cause.errors()
        # A misspelt key is both unknown and missing. The unknown one has the line.
        first = min(faults, key=lambda fault: fault["type"] != "extra_forbidden")
        if first["type"] == "extra_forbidden":
            missing = (str(fault["loc"][-1]) for fault in faults if fault["type"] == "missing")
            message = "unknown or unsupported key" + suggestion(str(first["loc"][-1]), missing)
        elif first["type"] == "missing":
            message = "this key is missing"
        elif first["type"] == "value_error":
            message = first["msg"].removeprefix("Value error, ")
        else:
            message = f"{first['msg'][0].lower()}{first['msg'][1:]}, not {repr(first['input'])[:60]}"
        blamed = first.get("ctx", {}).get("error")
        raise self.fault((*keys, *first["loc"], *(blamed.keys if isinstance(blamed, Inconsistent) else ())), message)


def read_json(path: Path, error: type[KogenError], most: int = MAX_BYTES) -> Document:
    text = read_text(path, error, most)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) is not value and mapping[key] != value:
                line = next((line for keys, line, again in _json_keys(text) if again and keys[-1] == key), 1)
                raise error(f"{path}:{line}: {key:.60}: this key is repeated with another value")
        return mapping

    def integer(digits: str) -> int:
        if len(digits.lstrip("-")) > MAX_DIGITS:
            raise json.JSONDecodeError(_TOO_LONG, text, text.find(digits))
        return int(digits)

    try:
        data = json.loads(text, object_pairs_hook=unique, parse_int=integer)
    except json.JSONDecodeError as cause:
        found = repr(text[cause.pos : cause.pos + 20].partition("\n")[0]) if text[cause.pos :] else "the end"
        raise error(f"{path}:{cause.lineno}: not valid JSON: {cause.msg}, at {found}") from None
    except RecursionError:
        raise error(f"{path}: {_TOO_DEEP}") from None
    if not isinstance(data, dict):
        raise error(f"{path}: expected a JSON object")
    if nests_deeper(data, MAX_DEPTH):
        raise error(f"{path}: {_TOO_DEEP}")
    return Document(str(path), data, error, lambda: {keys: line for keys, line, _ in _json_keys(text)})


def nests_deeper(data: dict[str, Any], levels: int) -> bool:
    """`data` is parsed JSON, and is the first level."""
    level: list[Any] = [data]
    for _ in range(levels):
        inside = (item for found in level for item in (found.values() if type(found) is dict else found))
        level = [item for item in inside if type(item) in (dict, list)]
        if not level:
            return False
    return True


def _json_keys(text: str) -> Iterator[tuple[Keys, int, bool]]:
    """Each key's path, its line, and whether its object has had it before. `json` keeps no positions."""
    path: list[str | int] = []
    seen: set[Keys] = set()
    line, counted = 1, 0
    for token in islice(_JSON_TOKEN.finditer(text), _LOCATED_TOKENS):
        if token[0] in "{[":
            path.append(0 if token[0] == "[" else "")
        elif token[0] in "}]":
            del path[-1:]
        elif path and token[0] == "," and isinstance(path[-1], int):
            path[-1] += 1
        elif path and token[2]:
            line, counted, path[-1] = line + text.count("\n", counted, token.start()), token.start(), token[1]
            yield tuple(path), line, tuple(path) in seen
            seen.add(tuple(path))


def _refusal(mark: Any, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: `4.8e12` is a float, and `010` is ten. It stops at the first limit passed."""

    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth, self.values = self.depth + 1, self.values + 1
        _check_extent(self.peek_event().start_mark, self.depth - 1, self.values)  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError, TypeError):  # As from `2024-02-30`.
            raise _refusal(node.start_mark, f"{node.value!r:.60} is no {node.tag.rpartition(':')[2]}") from None

    def construct_decimal(self, node: Any) -> int:
        if len(node.value.lstrip("+-")) > MAX_DIGITS:
            raise _refusal(node.start_mark, _TOO_LONG)
        return int(node.value) if node.value.lstrip("+-").isdigit() else self.construct_yaml_int(node)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def _check_extent(mark: Any, depth: int, values: int) -> None:
    if depth > MAX_DEPTH:
        raise _refusal(mark, _TOO_DEEP)
    if values > MAX_YAML_VALUES:
        raise _refusal(mark, f"more than the limit of {MAX_YAML_VALUES:,} keys and values, with aliases expanded")


def read_yaml(path: Path, error: type[KogenError]) -> Document:
    lines: dict[Keys, int] = {}
    values = count(1)

    def index(node: yaml.Node, keys: Keys) -> None:
        """It follows aliases, so it meets all that they expand to."""
        _check_extent(node.start_mark, len(keys), next(values))
        children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise _refusal(key.start_mark, "a key is a word, not a list or a mapping")
                children.append((key.value, key, value))
                next(values)
        elif isinstance(node, yaml.SequenceNode):
            children = [(number, item, item) for number, item in enumerate(node.value)]
        for name, mark, child in children:
            if (*keys, name) in lines:
                raise error(f"{path}:{mark.start_mark.line + 1}: {name}: repeats the key on line {lines[*keys, name]}")
            lines[*keys, name] = mark.start_mark.line + 1
            index(child, (*keys, name))

    text = _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), read_text(path, error, MAX_YAML_BYTES))
    try:
        loader = _Loader(text)
        if root := loader.get_single_node():
            index(root, ())
        data = root and loader.construct_document(root)
    except yaml.MarkedYAMLError as cause:
        line = cause.problem_mark.line + 1 if cause.problem_mark else 1
        raise error(f"{path}:{line}: not valid YAML: {cause.problem}") from None
    except yaml.reader.ReaderError as cause:
        line = text.count("\n", 0, cause.position) + 1
        raise error(f"{path}:{line}: not valid YAML: it holds the control character {cause.character:#04x}") from None
    except (ValueError, OverflowError) as cause:  # As from an escape that is no character.
        raise error(f"{path}:{loader.line + 1}: not valid YAML: {cause}") from None
    if not isinstance(data, dict):
        raise error(f"{path}: expected YAML `key: value` lines")
    return Document(str(path), data, error, lambda: lines)
