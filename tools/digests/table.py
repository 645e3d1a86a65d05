"""generated/digests.txt, which has a line for each build."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tools.digests.outputs import ROOT, Output

TABLE = ROOT / "generated" / "digests.txt"
_HEADER = "# Written by `python -m tools.digests --write`.\n"
Table = dict[str, dict[str, str]]


def read_table() -> Table:
    rows = (line.split() for line in TABLE.read_text().splitlines() if not line.startswith("#"))
    return {name: dict(field.split(":") for field in fields if ":" in field) for name, *fields in filter(None, rows)}


def write_table(table: Table) -> None:
    lines = (" ".join([name, *(f"{part}:{digest}" for part, digest in row.items())]) for name, row in table.items())
    TABLE.write_text(_HEADER + "\n".join(lines) + "\n")


def table_of(outputs: Sequence[Output]) -> Table:
    return {output.name: output.digests for output in outputs}


def touched(before: Table, after: Table) -> dict[str, list[str]]:
    """The parts that differ, for each build that has any."""
    found = {}
    for name in after | before:
        old, new = before.get(name, {}), after.get(name, {})
        if parts := [part for part in new | old if old.get(part) != new.get(part)]:
            found[name] = parts
    return found


def outdated_figures(outputs: Sequence[Output], changes: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """For each heading of docs/figures.md, its builds that now give the GPU other code or other weights."""
    found: dict[str, list[str]] = {}
    for output in outputs:
        if {"source", "weights"}.intersection(changes.get(output.name, ())):
            for heading in output.figures:
                found.setdefault(heading, []).append(output.name)
    return found
