"""What differs between the tasks of two routines."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kogen.review.changes import Change, FieldChange, Kind
from kogen.review.outline import Line, differing_details, pair_lines

Group = tuple[list[Line], list[Line]]
_LABELS = {
    "await": "waits for",
    "publish": "publishes",
    "split splits": "attention splits",
    "stream stride": "bytes a layer",
    "stream expert_stride": "bytes an expert",
    "stream after": "routed by",
    "stream": "weights",
    "stream columns": "columns",
    "stream chunks": "chunks",
}


def task_changes(routine: str, before: Sequence[Line], after: Sequence[Line]) -> Iterator[Change]:
    """A task whose weights only lie elsewhere gives a change of kind `moved`."""
    groups = _groups(before, after)
    for old, new in groups:
        subject = f"{routine} / {', '.join(task.name for task in new or old)}"
        if len(old) == len(new) == 1:
            yield from _one_task(subject, old[0], new[0])
            continue
        lines = line_changes(*([text for task in side for text in task.walk()] for side in (old, new)))
        names = FieldChange("tasks", *(", ".join(task.name for task in side) for side in (old, new)))
        if not (old and new):
            kind: Kind = "added" if new else "removed"
            yield Change("tasks", kind, subject, kind, lines=lines)
        else:
            kind = "fused" if len(new) == 1 else "split" if len(old) == 1 else "regrouped"
            yield Change("tasks", kind, subject, f"{kind} from {names.before}", (names,), lines)
    kept = {old[0]: new[0] for old, new in groups if len(old) == len(new) == 1}
    was, now = [kept[task] for task in before if task in kept], [task for task in after if task in kept.values()]
    if was != now:
        order = FieldChange("order", *(", ".join(task.name for task in side) for side in (was, now)))
        yield Change("tasks", "changed", routine, str(order), (order,))


def line_changes(before: Sequence[str], after: Sequence[str]) -> tuple[str, ...]:
    lines: list[str] = []
    for tag, start, end, first, last in difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if tag != "equal":
            lines += [*(f"- {text}" for text in before[start:end]), *(f"+ {text}" for text in after[first:last])]
    return tuple(lines)


def compare_lines(label: str, before: Line, after: Line) -> tuple[list[FieldChange], list[str]]:
    """The fields that differ in two lines and in those under them, and the lines that differ as a whole."""
    fields = differing_details(label, before, after)
    old, new = ([line for line in side.children if line.kind != "formula"] for side in (before, after))
    lines = list(
        line_changes(*([t for line in side.of_kind("formula") for t in line.walk()] for side in (before, after)))
    )
    for inner, was, now in pair_lines(old, new):
        if was and now:
            inner_fields, inner_lines = compare_lines(inner, was, now)
            fields += (replace(field, name=f"{inner} {field.name}".strip()) for field in inner_fields)
            lines += inner_lines
        else:
            lines += line_changes(list(was.walk()) if was else [], list(now.walk()) if now else [])
    return fields, lines


def _one_task(subject: str, before: Line, after: Line) -> Iterator[Change]:
    fields, lines = compare_lines(
        f"task {after.name}", replace(before, words=after.words[:1] + before.words[1:]), after
    )
    offsets = [field for field in fields if field.name == "stream offset"]
    fields = [field for field in fields if field not in offsets]
    settings = [field for field in fields if field.name.startswith("settings ")]
    others = (field for field in fields if field not in settings)
    phrases = [str(replace(field, name=_LABELS.get(field.name, field.name))) for field in others]
    kind: Kind = "changed"
    if before.name != after.name:
        kind, fields = "renamed", [FieldChange("name", before.name, after.name), *fields]
        phrases.insert(0, f"renamed from {before.name}")
    if lines:
        formulas = all(line.split()[2:3] == ["="] for line in lines)
        phrases.append("formulas changed" if formulas else "lines changed")
    phrases += (str(field).removeprefix("settings ") for field in settings)
    if phrases:
        yield Change("tasks", kind, subject, "; ".join(phrases), tuple(fields), tuple(lines))
    if offsets:
        yield Change("memory", "moved", subject, str(offsets[0]), tuple(offsets))


def _groups(before: Sequence[Line], after: Sequence[Line]) -> list[Group]:
    """The tasks of either side that do the same work, in the order of the newer side."""
    by_name = [([old] if old else [], [new] if new else []) for _, old, new in pair_lines(before, after)]
    paired = {task for old, new in by_name if old and new for task in (*old, *new)}
    cluster = {task: frozenset((*old, *new)) for old, new in by_name for task in (*old, *new)}
    for old_task in before:
        for new_task in after:
            if not paired >= {old_task, new_task} and _share_work(old_task, new_task, paired, before, after):
                joined = cluster[old_task] | cluster[new_task]
                cluster.update(dict.fromkeys(joined, joined))
    groups: list[Group] = []
    for members in dict.fromkeys(cluster[task] for task in (*after, *before)):
        old, new = ([task for task in side if task in members] for side in (before, after))
        # Fusion moves weights between tasks. If there are more or fewer of them, the model changed.
        if _work(old) == _work(new):
            groups.append((old, new))
        else:
            groups += (group for group in by_name if members.issuperset((*group[0], *group[1])))
    return groups


def _share_work(old: Line, new: Line, paired: set[Line], before: Sequence[Line], after: Sequence[Line]) -> bool:
    if {value.name for value in old.of_kind("value")} & {value.name for value in new.of_kind("value")}:
        return True
    if not paired & {old, new}:  # gate_proj and up_proj make gate_up.
        old_words, new_words = old.name.split("_"), new.name.split("_")
        return old_words[0] in new_words or new_words[0] in old_words
    return _absorbs(new, old, before) if new in paired else _absorbs(old, new, after)


def _absorbs(host: Line, task: Line, neighbours: Sequence[Line]) -> bool:
    """Whether `task` is a map that fed the host's namesake, and the host reads the map's inputs itself."""
    readers = [line.name for line in neighbours if set(line.names_in("await")) & set(task.names_in("publish"))]
    inputs = set(task.names_in("await"))
    return task.fields.get("template") == "map" and host.name in readers and inputs <= set(host.names_in("await"))


def _work(tasks: Sequence[Line]) -> tuple[int, int]:
    """The weights that the tasks stream, in tiles by columns, and how many parts of the cache they keep."""
    total = 0
    for task in tasks:
        for stream in task.of_kind("stream"):
            match task.fields.get("tiles"), stream.fields.get("matrices"), stream.fields.get("columns"):
                case int(tiles), int(matrices), int(columns):
                    total += tiles * matrices * columns
    return total, sum(len(task.of_kind("state")) for task in tasks)
