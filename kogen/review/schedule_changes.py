"""What differs between two schedules."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kogen.review.changes import Area, Change, FieldChange, Kind, changed, count, differing
from kogen.review.outline import Line, pair_lines
from kogen.review.task_changes import compare_lines, line_changes, task_changes

_ROUTINES = ("prologue", "loop", "epilogue")
_AREAS: dict[str, Area] = {"target": "build", "weights": "memory", "exchange": "exchanges"}


def schedule_changes(before: Sequence[Line], after: Sequence[Line]) -> list[Change]:
    changes = []
    if _has_settings(before) != _has_settings(after):
        summary = f"not compared: the {'first' if _has_settings(after) else 'second'} schedule lists none"
        changes.append(Change("tasks", "changed", "operators' settings", summary))
        before, after = _without_settings(before), _without_settings(after)
    old, new = ([line for line in side if not _is_routine(line)] for side in (before, after))
    changes += (change for pair in pair_lines(old, new) for change in _setting(*pair))
    for was, now in _pair_routines(before, after):
        changes += _routine(was, now)
    moved = [change for change in changes if change.kind == "moved"]
    changes = [change for change in changes if change.kind != "moved"]
    if moved:
        offsets = tuple(replace(change.fields[0], name=change.subject) for change in moved)
        changes.append(Change("memory", "moved", "weight offsets", f"moved in {count(len(moved), 'task')}", offsets))
    return changes


def _has_settings(lines: Sequence[Line]) -> bool:
    """The first schedules of format 1 have none."""
    return any(line.kind == "settings" or _has_settings(line.children) for line in lines)


def _without_settings(lines: Sequence[Line]) -> list[Line]:
    return [replace(line, children=_without_settings(line.children)) for line in lines if line.kind != "settings"]


def _is_routine(line: Line) -> bool:
    return line.kind in _ROUTINES or bool(line.of_kind("task"))


def _setting(label: str, before: Line | None, after: Line | None) -> Iterator[Change]:
    """A line outside the routines: the target, the grid, the ring, an exchange, or one that a later kogen adds."""
    word = label.split()[0]
    area = _AREAS.get(word, "block")
    if not (before and after):
        line = before or after
        assert line is not None
        kind: Kind = "added" if after else "removed"
        rest = line.text.removeprefix(label).strip()
        fields = differing(before.fields if before else {}, after.fields if after else {})
        inner = tuple(f"{'+' if after else '-'} {text}" for child in line.children for text in child.walk())
        yield Change(area, kind, label, f"{kind} ({rest})" if rest else kind, tuple(fields), inner)
        return
    fields, lines = compare_lines(label, before, after)
    phrases = [_against_limit(field) if word == "shared" else str(field) for field in fields]
    if fields or lines:
        kind = "resized" if word == "exchange" and any(field.name == "words" for field in fields) else "changed"
        subject = "shared memory" if label == "shared" else label
        yield Change(area, kind, subject, "; ".join(phrases) or "lines changed", tuple(fields), tuple(lines))


def _against_limit(field: FieldChange) -> str:
    sides = [re.fullmatch(r"([0-9]{1,18})/([1-9][0-9]{0,17})", str(side)) for side in (field.before, field.after)]
    sizes = [(int(side[1]), int(side[2])) for side in sides if side]
    if field.name != "bytes" or len(sizes) < 2:
        return str(field)
    return " -> ".join(f"{used:,} of {limit:,} bytes ({used / limit:.1%})" for used, limit in sizes)


def _pair_routines(before: Sequence[Line], after: Sequence[Line]) -> Iterator[tuple[Line | None, Line | None]]:
    """Loops are renamed when the number of classes of layer changes, so those without a namesake pair in order."""
    pairs = [(old, new) for _, old, new in pair_lines(*(list(filter(_is_routine, side)) for side in (before, after)))]
    gone = [old for old, new in pairs if old and not new and old.kind == "loop"]
    fresh = [new for old, new in pairs if new and not old and new.kind == "loop"]
    successors = dict(zip(gone, fresh, strict=False))
    for old, new in pairs:
        if new not in successors.values():
            yield old, successors.get(old, new) if old else new


def _title(routine: Line) -> str:
    return routine.name or routine.kind


def _exchanges_a_layer(loop: Line) -> int:
    """The times that a layer stops for other blocks. Values that one task awaits together cost one."""
    return sum(bool(task.names_in("await")) for task in loop.of_kind("task"))


def _routine(before: Line | None, after: Line | None) -> Iterator[Change]:
    if not (before and after):
        routine = before or after
        assert routine is not None
        kind: Kind = "added" if after else "removed"
        lines = line_changes(list(before.walk()) if before else [], list(after.walk()) if after else [])
        yield Change(
            "tasks", kind, _title(routine), f"{kind}, with {count(len(routine.of_kind('task')), 'task')}", (), lines
        )
        return
    title = _title(after)
    old, new = (replace(side, children=[x for x in side.children if x.kind != "task"]) for side in (before, after))
    fields, inner = compare_lines(after.kind, old, new)
    if fields or inner:
        yield Change("tasks", "changed", title, "; ".join(map(str, fields)) or "lines changed", (*fields,), (*inner,))
    if after.kind == "loop":
        waits = differing({title: _exchanges_a_layer(before)}, {title: _exchanges_a_layer(after)})
        yield from changed(
            "exchanges", "exchanges a layer", waits if title != "layer" else (replace(w, name="") for w in waits)
        )
    yield from task_changes(title, before.of_kind("task"), after.of_kind("task"))
