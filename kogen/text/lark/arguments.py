"""The arguments of a call as a grammar. Where a string has no quotes, its schema is turned into a terminal here."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from kogen.text.formats import CallSyntax
from kogen.text.lark.rules import ANY_TEXT, Rules, either, quoted, without
from kogen.text.schemas import Schema, as_list, as_mapping, branches, listed_values, own_types

_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
_NOT_BARE = re.compile(r'[{}\[\],:"<]')  # A key with one of these is written as in JSON.


class Arguments:
    """Those of one tool, whose parameters have the schema `root`."""

    def __init__(self, rules: Rules, syntax: CallSyntax, root: Schema) -> None:
        self._rules, self._syntax, self._root = rules, syntax, root
        self._separator = '","' if syntax.quote else ""

    def expression(self) -> str:
        if not (self._syntax.parameters or self._syntax.quote):
            return self._rules.json(self._root)
        members = either(map(self._members, branches(self._root, self._root)))
        return f'"{{" {members} "}}"' if self._syntax.quote else members

    def _members(self, schema: Schema) -> str:
        """In the order in which the template shows them, since a model cannot go back to one that it has passed."""
        rules, properties, required = self._rules, as_mapping(schema.get("properties")), as_list(schema.get("required"))
        others = schema.get("additionalProperties")
        if not (keys := [key for key in dict.fromkeys([*properties, *required]) if properties.get(key) is not False]):
            member = self._member(None, others)
            return rules.rule('""' if others is False else f"({member} ({self._separator} {member})*)?")
        first = rest = ""  # The members from here on: if none came before, and if one did.
        for key in reversed(sorted(keys, key=str.lower) if self._syntax.quote else keys):
            member = self._member(key, properties.get(key, others))
            if key in required:
                first, rest = rules.rule(f"{member} {rest}"), rules.rule(f"{self._separator} {member} {rest}")
            else:
                first = rules.rule(f"{member} {rest} | {first}" if first else f"{member}?")
                rest = rules.rule(f"({self._separator} {member})? {rest}")
        return first

    def _member(self, key: str | None, schema: object) -> str:
        """Without a `key`, it may have any."""
        options, found = [], branches(self._root, schema)
        if strings := [branch for branch in found if "string" in own_types(branch)]:
            head, tail = self._spelling(is_string=True)
            options.append(f"{self._head(head, key)} {self._string_then(tail, strings)}")
        if others := sorted({name for branch in found for name in own_types(branch)} - {"string"}):
            head, tail = self._spelling(is_string=False)
            value = self._rules.json(self._standalone(as_mapping(schema), others if strings else ()))
            options.append(f"{self._head(head, key)} {value} {self._rules.literal(tail)}")
        return self._rules.rule(" | ".join(options))

    def _string_then(self, tail: str, strings: Sequence[Schema]) -> str:
        """The reader takes one line break before the tag for a part of it. After free text it is optional."""
        rules = self._rules
        before, end, after = tail.partition(tail.strip())
        if rules.is_plain(end) and any("maxLength" in branch for branch in strings):
            text = rules.lazy(either(_string_and_end(branch, before, end) for branch in strings))
        else:
            text = rules.text_then(end, either(_string(branch, before) for branch in strings))
        return f"{text} {rules.literal(after)}"

    def _spelling(self, is_string: bool) -> tuple[str, str]:
        """What stands before and after a value."""
        if parameters := self._syntax.parameters:
            return parameters.head_of("{key}", is_string), parameters.tail
        quote = self._syntax.quote if is_string else ""
        return f"{{key}}:{quote}", quote

    def _head(self, head: str, key: str | None) -> str:
        before, _, after = head.partition("{key}")
        literal = self._rules.literal
        if self._syntax.quote:  # The colon is a terminal of its own, since a quote may follow it or not.
            key = quoted(key) if key and _NOT_BARE.search(key) else key
            return f'{quoted(key) if key else _ANY_KEY} ":" {literal(after[1:])}'
        return literal(before + key + after) if key else f"{literal(before)} {_ANY_KEY} {literal(after)}"

    def _standalone(self, schema: Schema, types: Sequence[str]) -> Schema:
        """With all that it refers to, and only of `types` if there are any."""
        if types:
            schema = {"allOf": [schema, {"type": list(types)}]}
        if '"$ref": "#' not in json.dumps(schema):
            return schema
        root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
        whole = json.dumps({**schema, "$defs": {"root": root}})
        moved: Schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return moved


def _string_and_end(branch: Schema, space: str, end: str) -> str:
    """For a lazy terminal, since llguidance gives up on keeping `end` out of a text whose bound is in the hundreds.

    It is kept out only of the first characters, where it would leave the text too short.
    """
    ending = f"{quoted(space)}? {quoted(end)}" if space else quoted(end)
    if not branch.get("minLength") or branch.get("pattern") or listed_values(branch):
        return f"{_string(branch, '')} {ending}"
    first = int(branch["minLength"]) + len(space + end)
    if (rest := int(branch.get("maxLength", 0)) - first) <= 0:
        return f"{without([end], _string(branch, space))} {quoted(end)}"
    short, start = _string({**branch, "maxLength": first}, space), _characters(first, first)
    return f"{without([end], short)} {quoted(end)} | {without([end], start)} {_characters(0, rest)} {ending}"


def _characters(fewest: object, most: object) -> str:
    return f"/(?s:.{{{fewest},{most}}})/"


def _string(branch: Schema, space: str) -> str:
    """A terminal's expression for a string and the `space` after it. A `format` is only an annotation."""
    if listed := [value for value in listed_values(branch) if isinstance(value, str)]:
        return either(quoted(value + space) for value in listed)
    parts = []
    if "minLength" in branch or "maxLength" in branch:
        parts.append(_characters(branch.get("minLength", 0), branch.get("maxLength", "")))
    if pattern := str(branch.get("pattern", "")):
        start, end = "^" in pattern.replace("[^", ""), "$" in pattern
        regex = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern)
        parts.append(f"({'' if start else ANY_TEXT} /{regex}/ {'' if end else ANY_TEXT})")
    if not parts:
        return ANY_TEXT
    return f"(({' & '.join(parts)}) {quoted(space) if space else ''})"
