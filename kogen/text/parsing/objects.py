"""Reads arguments that are written as an object: in JSON, or with bare keys and strings that escape nothing.

These only find where a value ends, and pass it on as JSON. Whether that is valid is checked once the call is whole.
"""

from __future__ import annotations

import json
import re
from typing import Any

from kogen.text.parsing.output import Malformed, parse_json
from kogen.text.parsing.scanner import Reading, Scanner, Sink

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Some templates write these.
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]+')
_ESCAPED = re.compile(r'["\\/bfnrtu]')
_SCALAR = re.compile(r"[\w.+-]+", re.ASCII)
_BETWEEN_BRACKETS = re.compile(r"[\w\s,:.+-]+", re.ASCII)
_BRACKET = re.compile(r"[{}\[\]]")
_BARE = re.compile(r'[^{}\[\],:"<\ud800-\udfff]+')


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_object(scan: Scanner, sink: Sink, quote: str = "") -> Reading[None]:
    """`sink` gets all but the last brace. With a `quote`, keys may be bare, and strings stand between two of it."""
    if not (yield from scan.follows("{")):
        raise Malformed
    sink("{")
    if (yield from _nested(scan, sink, quote)) != "}":
        raise Malformed


def read_value(scan: Scanner) -> Reading[Any]:
    """Any JSON value, whole."""
    yield from scan.space()
    start = scan.position
    if (yield from scan.accept('"')):
        yield from _string(scan, _ignore)
    elif (yield from scan.accept("{")) or (yield from scan.accept("[")):
        yield from _nested(scan, _ignore, "")
    else:
        yield from scan.run(_SCALAR)
    return parse_json(scan.since(start))


def _nested(scan: Scanner, sink: Sink, quote: str) -> Reading[str]:
    """From behind an opening bracket. It returns the one that closes it."""
    depth = 1
    while True:
        if bracket := (yield from scan.step(_BRACKET)):
            depth += 1 if bracket in "{[" else -1
            if not depth:
                return bracket
            sink(bracket)
        elif (yield from scan.accept('"')):
            yield from _string(scan, sink)
        elif quote:
            yield from _unescaped(scan, sink, quote)
        elif between := (yield from scan.step(_BETWEEN_BRACKETS)):
            sink(between)
        else:
            raise Malformed


def _string(scan: Scanner, sink: Sink) -> Reading[None]:
    """From behind its first quote."""
    sink('"')
    while not (yield from scan.accept('"')):
        if plain := (yield from scan.step(_IN_STRING)):
            sink(plain)
        elif (yield from scan.accept("\\")) and (letter := (yield from scan.step(_ESCAPED))):
            sink(f"\\{letter}")
        else:
            raise Malformed
    sink('"')


def _unescaped(scan: Scanner, sink: Sink, quote: str) -> Reading[None]:
    """One string, bare word or separator."""
    if (yield from scan.accept(quote)):
        sink('"')
        if not (yield from scan.until((quote,), lambda text: sink(escaped(text)), shows_special=True)):
            raise Malformed
        yield from scan.accept(quote)
        sink('"')
    elif (next_one := (yield from scan.peek())) in (",", ":"):
        yield from scan.accept(next_one)
        sink(f"{next_one} ")
    elif not (word := (yield from scan.run(_BARE))):
        raise Malformed
    elif word := word.strip():
        sink(f'"{escaped(word)}"' if (yield from scan.peek()) == ":" else PYTHON_CONSTANTS.get(word, word))


def _ignore(text: str) -> None:
    pass
