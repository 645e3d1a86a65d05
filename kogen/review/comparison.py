"""Everything that differs between two builds, or two sets of builds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import get_args

from kogen.compiler.folder import SCHEDULE, Contents
from kogen.review.changes import Area, Change, changed, differing
from kogen.review.outline import read_outline
from kogen.review.schedule_changes import schedule_changes
from kogen.review.source_changes import source_changes
from kogen.schedule.listing import in_current_words

# Figures of the resource report: their area and subject. Others keep their key.
_FIGURES: dict[str, tuple[Area, str]] = {
    "model": ("build", "model"),
    "vendor": ("build", "vendor"),
    "tuned": ("build", "tuned knobs"),
    "threads": ("block", "threads a block"),
    "bytes_per_token": ("memory", "bytes a token"),
    "kv_bytes_per_position": ("memory", "KV cache bytes a position"),
    "exchange_bytes": ("exchanges", "exchange bytes"),
    "predicted_us_per_token": ("prediction", "predicted us a token"),
}
# Figures that repeat a line of the schedule, and the subject of that line's change.
_REPEATS = {
    "target": "target",
    "architecture": "target",
    "blocks": "grid",
    "shared_bytes": "shared memory",
    "shared_limit_bytes": "shared memory",
    "weight_bytes": "weights",
}


def compare(before: Contents, after: Contents) -> list[Change]:
    """Empty only if the sources, the schedules, the reports and any compiler's figures on both sides are equal."""
    before, after = (replace(side, schedule=in_current_words(side.schedule)) for side in (before, after))
    changes = schedule_changes(*(read_outline(side.schedule, f"{side.origin}/{SCHEDULE}") for side in (before, after)))
    if not changes and before.schedule != after.schedule:
        changes.append(Change("build", "changed", SCHEDULE, "the same facts, in another order or spacing"))
    changes += _figures(before, after, {change.subject for change in changes})
    if before.compiled and after.compiled:
        for field in differing(before.compiled, after.compiled):
            changes += changed("compiler", field.name.replace("_", " "), [replace(field, name="")])
    edits = list(source_changes(before.source, after.source))
    if not edits and before.source != after.source:
        edits.append(
            Change("source", "changed", after.kernel_files.source, "the same lines, in another order or spacing")
        )
    return sorted(changes + edits, key=lambda change: get_args(Area).index(change.area))


def _figures(before: Contents, after: Contents, told: set[str]) -> Iterator[Change]:
    for field in differing(before.resources, after.resources):
        if _REPEATS.get(field.name) not in told:
            area, subject = _FIGURES.get(field.name, ("build", field.name))
            yield from changed(area, subject, [replace(field, name="")])


def compare_sets(before: Mapping[str, Contents], after: Mapping[str, Contents]) -> list[Change]:
    """Builds pair by name. A single build has the empty name."""
    changes: list[Change] = []
    for name in sorted({*before, *after}):
        if name in before and name in after:
            changes += (replace(change, build=name or None) for change in compare(before[name], after[name]))
        else:
            resources = (before if name in before else after)[name].resources
            what = f"{resources['model']} for {resources['target']}"
            change = (
                Change("build", "removed", what, "removed")
                if name in before
                else Change("build", "added", what, "added")
            )
            changes.append(replace(change, build=name))
    return changes
