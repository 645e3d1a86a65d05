"""Changes as plain text and as Markdown. What they quote comes from files, which may hold anything."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from kogen.io.terminal import printable
from kogen.review.changes import Area, Change

_HEADINGS: dict[Area, str] = {
    "build": "Build",
    "block": "Grid and stream",
    "memory": "Memory",
    "exchanges": "Exchanges",
    "tasks": "Tasks",
    "prediction": "Predicted by the cost model",
    "compiler": "Compiler",
    "source": "Source",
}
_PLAIN_WORD = re.compile(r"[+-]?[0-9][0-9,]*(\.[0-9]+)?%?|[A-Za-z]+|/")


def _merged(changes: Iterable[Change]) -> Iterator[Change]:
    """Three or more exchanges that changed alike share a line."""
    listed = list(changes)
    by_summary: dict[str, list[Change]] = {}
    for change in filter(_is_plain_exchange, listed):
        by_summary.setdefault(change.summary, []).append(change)
    for change in listed:
        alike = by_summary.get(change.summary, [])
        if len(alike) < 3 or not _is_plain_exchange(change):
            yield change
        elif change is alike[0]:
            names = ", ".join(other.subject.removeprefix("exchange ") for other in alike)
            yield replace(change, subject=f"exchanges {names}")


def _is_plain_exchange(change: Change) -> bool:
    return change.area == "exchanges" and change.subject.startswith("exchange ") and not change.lines


def text_lines(changes: Sequence[Change]) -> Iterator[str]:
    for build, of_build in groupby(changes, lambda change: change.build):
        indent = "  " if build else ""
        if build:
            yield from ("", printable(build))
        for area, of_area in groupby(of_build, lambda change: change.area):
            yield f"{indent}{_HEADINGS[area]}"
            for change in _merged(of_area):
                yield printable(f"{indent}  {change.subject}: {change.summary}")
                yield from (printable(f"{indent}    {line}") for line in change.lines)


def as_text(before: str, after: str, changes: Sequence[Change]) -> str:
    if not changes:
        return printable(f"{before} and {after} are identical")
    return "\n".join([printable(f"{before} -> {after}"), *text_lines(changes)])


def _code(text: str) -> str:
    text = printable(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _markdown(text: str) -> str:
    """All but plain words and numbers go in code spans, where no markup, link or mention takes effect."""
    words = []
    for word in printable(text).split():
        opening = "(" if word.startswith("(") else ""
        core = word.removeprefix(opening).rstrip(";,")
        core = core[:-1] if core.count(")") > core.count("(") and core.endswith(")") else core
        closing = word[len(opening) + len(core) :]
        shown = "&rarr;" if core == "->" else core if not core or _PLAIN_WORD.fullmatch(core) else _code(core)
        words.append(opening + shown + closing)
    return " ".join(words)


def as_markdown(before: str, after: str, changes: Sequence[Change]) -> str:
    if not changes:
        return f"{_code(before)} and {_code(after)} are identical."
    lines = [f"## {_code(before)} &rarr; {_code(after)}"]
    for build, of_build in groupby(changes, lambda change: change.build):
        if build:
            lines += ["", f"### {_code(build)}"]
        for area, of_area in groupby(of_build, lambda change: change.area):
            lines += ["", f"{'####' if build else '###'} {_HEADINGS[area]}", ""]
            for change in _merged(of_area):
                lines.append(f"- **{_markdown(change.subject)}:** {_markdown(change.summary)}")
                if change.lines:  # Each starts with + or -, so none can close the fence.
                    lines += ["  ```diff", *(f"  {printable(line)}" for line in change.lines), "  ```"]
    return "\n".join(lines)
