"""Reads `schedule.txt` by its form alone, so that lines and fields from a later scheduler are kept.

A line has a leading word, bare words, and `key=value` fields. Lines indented under it belong to it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kogen.compiler.folder import NewerFormat
from kogen.errors import KogenError
from kogen.io.documents import too_new
from kogen.review.changes import FieldChange, differing, number_or_text
from kogen.schedule.listing import FORMAT

_NAMED = ("exchange", "loop", "settings", "task", "value")
_MAX_DEPTH = 16
_ADDRESS = re.compile(r"(?P<offset>[0-9]+)\+index\*(?P<stride>[0-9]+)(?:\+expert\*(?P<expert_stride>[0-9]+))?")


@dataclass(eq=False)
class Line:
    """`kind` is the leading word, or `formula` for an equation."""

    text: str
    kind: str
    words: list[str]
    fields: dict[str, int | str]
    children: list[Line] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.words[0] if self.words else ""

    def of_kind(self, kind: str) -> list[Line]:
        return [child for child in self.children if child.kind == kind]

    def names_in(self, key: str) -> list[str]:
        """The items of a field such as `await=q,k,v`."""
        return [name for name in str(self.fields.get(key, "-")).split(",") if name != "-"]

    def walk(self, depth: int = 0) -> Iterator[str]:
        yield "  " * depth + self.text
        for child in self.children:
            yield from child.walk(depth + 1)


def read_outline(text: str, origin: str) -> list[Line]:
    header, *rest = text.split("\n")
    version = re.fullmatch(r"schedule format ([1-9][0-9]{0,8})", header.strip())
    if not version:
        raise KogenError(f"{origin}:1: expected `schedule format {FORMAT}`")
    if int(version[1]) > FORMAT:
        raise NewerFormat(f"{origin}:1: {too_new(version[1], FORMAT)}")
    top: list[Line] = []
    open_lines = [(-1, top)]
    for number, raw in enumerate(rest, start=2):
        if raw.strip():
            indent, line = len(raw) - len(raw.lstrip()), _line(raw.split())
            while open_lines[-1][0] >= indent:
                open_lines.pop()
            open_lines[-1][1].append(line)
            open_lines.append((indent, line.children))
            if len(open_lines) > _MAX_DEPTH:
                raise KogenError(f"{origin}:{number}: indented too deeply")
    return top


def _line(tokens: list[str]) -> Line:
    text = " ".join(tokens)
    if tokens[1:2] == ["="]:
        return Line(text, "formula", [], {})
    line = Line(text, tokens[0], [], {})
    for token in tokens[1:]:
        bare = token.strip("()") if token.count("(") != token.count(")") else token
        if (found := re.fullmatch(r"([^=<]+)<?=(.*)", bare)) and found[1] not in line.fields:
            line.fields[found[1]] = number_or_text(found[2])
        elif line.kind == "stream" and (found := _ADDRESS.fullmatch(token)):
            line.fields.update({name: number_or_text(text) for name, text in found.groupdict().items() if text})
        elif line.kind == "value" and token.startswith("[") and "shape" not in line.fields:
            line.fields["shape"] = token
        else:
            line.words.append(token)
    return line


def pair_lines(before: Sequence[Line], after: Sequence[Line]) -> Iterator[tuple[str, Line | None, Line | None]]:
    """Each line's label, and the line on either side. Lines of a kind that repeats are told apart by name."""
    repeated = {kind for side in (before, after) for kind, n in Counter(line.kind for line in side).items() if n > 1}

    def labelled(lines: Sequence[Line]) -> dict[str, Line]:
        found: dict[str, Line] = {}
        seen: Counter[str] = Counter()
        for line in lines:
            label = f"{line.kind} {line.name}".strip() if line.kind in repeated or line.kind in _NAMED else line.kind
            seen[label] += 1
            found[label if seen[label] == 1 else f"{label} ({seen[label]})"] = line
        return found

    old, new = labelled(before), labelled(after)
    return ((label, old.get(label), new.get(label)) for label in {**old, **new})


def differing_details(label: str, before: Line, after: Line) -> list[FieldChange]:
    """The fields that differ, and under the empty name the bare words that do. `label` may give the first word."""
    old, new = (line.words[line.name in label.split()[1:] :] for line in (before, after))
    while old[:1] == new[:1] != []:
        old, new = old[1:], new[1:]
    while old[-1:] == new[-1:] != []:
        old, new = old[:-1], new[:-1]
    words = [FieldChange("", " ".join(old) or None, " ".join(new) or None)] if old or new else []
    return words + differing(before.fields, after.fields)
