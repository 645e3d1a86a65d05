"""One difference between two builds, and the words for it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Area = Literal["build", "block", "memory", "exchanges", "tasks", "prediction", "compiler", "source"]
Kind = Literal["added", "removed", "changed", "resized", "renamed", "fused", "split", "regrouped", "moved"]


@dataclass(frozen=True)
class FieldChange:
    """None stands for a side that lacks it."""

    name: str
    before: Any
    after: Any

    def __str__(self) -> str:
        label = f"{self.name} " if self.name else ""
        if self.before is None or self.after is None:
            return f"{label}{spell(self.after)} (new)" if self.before is None else f"{label}{spell(self.before)} (gone)"
        return f"{label}{spell(self.before)} -> {spell(self.after)}{_growth(self.before, self.after)}"


@dataclass(frozen=True)
class Edit:
    """The lines added to and removed from one definition in the source."""

    name: str
    added: int
    removed: int


@dataclass(frozen=True)
class Change:
    """`lines` are whole lines of the schedule, each after a `-` or a `+`. `build` names one of several builds."""

    area: Area
    kind: Kind
    subject: str
    summary: str
    fields: tuple[FieldChange, ...] = ()
    lines: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    build: str | None = None


def spell(value: Any) -> str:
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value)


def _growth(before: Any, after: Any) -> str:
    """Small counts speak for themselves."""
    if not {type(before), type(after)} <= {int, float} or not (100 <= before < 1 << 64 and abs(after) < 1 << 64):
        return ""
    share = after / before - 1
    return f" ({share:+.1%})" if abs(share) >= 0.0005 else f" ({round(after - before, 6):+,})"


def number_or_text(text: str) -> int | str:
    return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,18}", text) else text


def differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[FieldChange]:
    names = {**before, **after}
    return [
        FieldChange(name, before.get(name), after.get(name)) for name in names if before.get(name) != after.get(name)
    ]


def changed(area: Area, subject: str, fields: Iterable[FieldChange]) -> list[Change]:
    """One change for all the fields, or none if there are none."""
    listed = tuple(fields)
    return [Change(area, "changed", subject, "; ".join(map(str, listed)), listed)] if listed else []


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
