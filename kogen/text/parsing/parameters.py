"""Reads arguments that are written as a tag for each, in which a string has no quotes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kogen.text.formats import ParameterSyntax
from kogen.text.parsing.objects import PYTHON_CONSTANTS, escaped
from kogen.text.parsing.output import Call, Malformed, parse_json
from kogen.text.parsing.scanner import Reading, Scanner
from kogen.text.schemas import JSON_TYPES, parameter_types, type_of

_LONGEST_CONSTANT = len("false")


def read_parameters(
    scan: Scanner, call: Call, syntax: ParameterSyntax, end: str, schema: Mapping[str, Any]
) -> Reading[None]:
    """Up to and with `end`. `schema` is that of the tool's parameters."""
    while not (yield from scan.follows(end)):
        yield from scan.space()
        if (head := (yield from scan.match(syntax.head))) is None:
            raise Malformed
        key = head["key"].strip()
        call.add(f'{", " if call.has_arguments else "{"}"{escaped(key)}": ')
        if "string" in head:
            value = _Value(call, frozenset({"string"}) if head["string"] == "true" else JSON_TYPES - {"string"})
        else:
            value = _Value(call, parameter_types(schema, key))
        yield from _read_value(scan, value, syntax, end)


def _read_value(scan: Scanner, value: _Value, syntax: ParameterSyntax, end: str) -> Reading[None]:
    """Nothing is escaped, so the closing tag is a part of the value unless another parameter or `end` follows it."""
    while tail := (yield from scan.until((syntax.tail.rstrip(), syntax.tail.strip()), value.add, shows_special=True)):
        yield from scan.accept(tail)
        after = scan.position
        closes = (yield from scan.follows(syntax.head)) or (yield from scan.follows(end))
        scan.rewind(after)
        if closes:
            value.close()
            return
        value.add(tail)
    raise Malformed


class _Value:
    """A value of one of the JSON `types`. It streams once it can only be a string, and is one if it is no other."""

    def __init__(self, call: Call, types: frozenset[str]) -> None:
        self._call, self._others = call, types - {"string"}
        self._held: list[str] = []
        self._length, self._streaming = 0, False

    def add(self, text: str) -> None:
        if self._streaming:
            self._call.add(escaped(text))
            return
        self._held.append(text)
        self._length += len("".join(text.split()))
        if not self._others or (self._others <= {"null", "boolean"} and self._length > _LONGEST_CONSTANT):
            self._streaming = True
            self._call.add(f'"{escaped("".join(self._held))}')

    def close(self) -> None:
        self._call.add('"' if self._streaming else json.dumps(self._typed("".join(self._held)), ensure_ascii=False))

    def _typed(self, text: str) -> Any:
        with suppress(Malformed):
            value = parse_json(PYTHON_CONSTANTS.get(text.strip(), text))
            if type_of(value) in self._others:
                return value
        return text
