"""Reads tool calls by their `CallSyntax`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kogen.text.formats import CallSyntax
from kogen.text.parsing.objects import read_object, read_value
from kogen.text.parsing.output import Call, Malformed, Output, parse_json
from kogen.text.parsing.parameters import read_parameters
from kogen.text.parsing.scanner import Reading, Scanner
from kogen.text.schemas import tool_schema

_ARGUMENTS, _LABELS = ("arguments", "parameters"), ("type", "id")


class CallParser:
    """`failed` says that a call was malformed or cut off."""

    def __init__(self, scan: Scanner, output: Output, syntax: CallSyntax, tools: Sequence[Mapping[str, Any]]) -> None:
        self._scan, self._output, self._syntax, self._tools = scan, output, syntax, tools
        self._start, self._call = 0, Call(output)
        self.failed = False

    def read(self, trigger: str) -> Reading[None]:
        """What follows `trigger`, which is empty for a bare call. What turns out to be no call becomes text."""
        scan = self._scan
        self._begin()
        try:
            yield from self._json_calls(trigger) if self._syntax.json_after else self._named_call()
        except Malformed:
            self._call.abandon()
            self.failed |= bool(trigger)
            if scan.position == self._start:
                yield from scan.accept(trigger)
            if written := scan.since(self._start):
                self._output.text(written)

    def _begin(self) -> None:
        self._start, self._call = self._scan.position, Call(self._output)

    def _named_call(self) -> Reading[None]:
        scan, syntax, call = self._scan, self._syntax, self._call
        yield from scan.match(syntax.opening)
        yield from scan.space()
        for head in syntax.heads:
            if fields := (yield from scan.match(head)):
                break
        else:
            raise Malformed
        call.set_name(fields["name"])
        if syntax.parameters:
            end, _, rest = syntax.tail.partition("\n")
            yield from read_parameters(scan, call, syntax.parameters, end, tool_schema(self._tools, call.name))
        else:
            rest = ""
            if not (syntax.tail and (yield from scan.follows(syntax.tail))):
                yield from read_object(scan, call.add, syntax.quote)
                # A brace too early would otherwise give a call with only some of its arguments.
                if syntax.tail and not (yield from scan.ends_with(syntax.tail)):
                    raise Malformed
        call.complete()
        for closing in filter(None, (rest, syntax.closing)):
            yield from scan.ends_with(closing)

    def _json_calls(self, trigger: str) -> Reading[None]:
        scan, syntax = self._scan, self._syntax
        yield from scan.accept(trigger)
        listed = bool(trigger) and (yield from scan.follows("["))
        yield from self._json_call(bare=not trigger)
        self._begin()
        while (yield from self._another_follows("," if listed else ";")):
            yield from self._json_call(bare=not listed)
            self._begin()
        for closing in filter(None, ("]" if listed else "", syntax.tail.removeprefix("}"))):
            yield from scan.ends_with(closing)

    def _another_follows(self, separator: str) -> Reading[bool]:
        scan = self._scan
        yield from scan.follows(separator)
        yield from scan.space()
        if (yield from scan.peek()) == "{":
            return True
        scan.rewind(self._start)
        return False

    def _json_call(self, bare: bool) -> Reading[None]:
        """Nothing announces a `bare` call, so it must not be mistaken for an answer in JSON, or hold one up."""
        scan, call, has_others = self._scan, self._call, False
        more = yield from scan.follows("{")
        while more:
            key = yield from read_value(scan)
            known = key in ("name", *_ARGUMENTS, *_LABELS)
            if not (isinstance(key, str) and (yield from scan.follows(":"))) or (bare and not known):
                raise Malformed
            if key in _ARGUMENTS:
                yield from self._json_arguments()
            elif key == "name":
                call.set_name((yield from read_value(scan)))
            else:
                yield from read_value(scan)
                has_others |= not known
            more = yield from scan.follows(",")
        offered = any(tool["function"]["name"] == call.name for tool in self._tools)
        # Arguments under another key must not be taken for none.
        if not call.has_arguments and (has_others or (bare and not offered)):
            raise Malformed
        if not (call.name and (yield from scan.follows("}"))):
            raise Malformed
        call.complete()

    def _json_arguments(self) -> Reading[None]:
        """An object, or a string that holds one."""
        scan, call = self._scan, self._call
        yield from scan.space()
        if call.has_arguments:
            raise Malformed
        if (yield from scan.peek()) != '"':
            yield from read_object(scan, call.add)
        elif isinstance(arguments := parse_json((yield from read_value(scan))), dict):
            call.add(json.dumps(arguments, ensure_ascii=False)[:-1])
        else:
            raise Malformed
