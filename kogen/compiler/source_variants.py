"""Gives an edited source the simulator's prelude, or the marks of a profile.

Each of these variants differs from the generated source in a few passages. The same passages are replaced in the edited
source. If one of them was edited, the variant would not run that edit, so it is refused.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from kogen.compiler.edited_source import EditedSource
from kogen.errors import KogenError

_CONDITIONAL = re.compile(r"#\s*(if|elif)")


@dataclass(frozen=True)
class _Code:
    """The lines that hold code, without their comments and indentation, and the index of each in `lines`."""

    lines: list[str]
    code: list[str]
    places: list[int]

    @classmethod
    def of(cls, source: str) -> _Code:
        lines = source.split("\n")
        bare = {place: code for place, line in enumerate(lines) if (code := line.partition("//")[0].strip())}
        return cls(lines, list(bare.values()), list(bare))

    def find(self, passage: list[str]) -> list[int]:
        """Every index of `code` at which it begins."""
        starts = (start for start, line in enumerate(self.code) if line == passage[0])
        return [start for start in starts if self.code[start : start + len(passage)] == passage]

    def span(self, start: int, end: int) -> slice:
        """Of `lines`, for these indices of `code`."""
        return slice(self.places[start], self.places[end - 1] + 1)


def with_marks(edited: EditedSource, text: str, plain: str, marked: str) -> str:
    return _vary(edited, text, plain, marked, "a profile replaces with its marks; restore it to profile")


def for_simulator(edited: EditedSource, text: str, generated: str, simulated: str) -> str:
    known = set(_Code.of(generated).code)
    for line in _Code.of(text).code:
        if _CONDITIONAL.match(line) and line not in known:
            raise KogenError(
                f"{edited.path}: the simulator's compiler may take another branch of `{line:.60}` than the GPU's; "
                "remove the condition, or run on a GPU"
            )
    why = "the simulator replaces with its own, so it would not run the edit; run on a GPU, or move the edit below it"
    return _vary(edited, text, generated, simulated, why)


def _vary(edited: EditedSource, text: str, generated: str, variant: str, why: str) -> str:
    own, before, after = _Code.of(text), _Code.of(generated), _Code.of(variant)
    lines: list[str] = []
    done = 0
    # A passage includes a line on each side, so that nothing that was added beside it ends up in another function.
    for group in SequenceMatcher(None, before.code, after.code, autojunk=False).get_grouped_opcodes(1):
        (_, start, _, new_start, _), (_, _, end, _, new_end) = group[0], group[-1]
        passage = before.code[start:end]
        expected, found = before.find(passage), own.find(passage)
        at = found[expected.index(start)] if len(found) == len(expected) else None
        if at is None or own.places[at] < done:
            was = before.span(start, end)
            raise KogenError(
                f"{edited.path}: an edit lies in lines {was.start + 1} to {was.stop} of the source as it was built, "
                f"which {why}"
            )
        replaced = own.span(at, at + len(passage))
        lines += [*own.lines[done : replaced.start], *after.lines[after.span(new_start, new_end)]]
        done = replaced.stop
    return "\n".join([*lines, *own.lines[done:]])
