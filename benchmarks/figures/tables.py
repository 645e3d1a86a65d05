"""The tables of a Markdown page that say how they are measured.

Such a table's first heading is a command. If that has `...` in it, each row starts with the words that take that
place. If not, each row starts with a key of the command's JSON. So a new figure is a new row of the page, and nothing
else lists them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from benchmarks.figures.columns import COLUMNS, PLAN_ERROR, Figures

_TABLE = re.compile(r"(?m)^\| `(?:kogen bench |python -m benchmarks\.)[^`]*` \|.*\n\| ---.*\n(?:\|.*\n)+")
_PLAN = "kogen plan "
_ONLY_FOR_BENCH = re.compile(r" --(?:repeats \d+|prompt \d+|prefill)")


def needs_card(command: str) -> bool:
    return not command.startswith(_PLAN)


def _first_under(key: str, figures: Figures) -> Figures:
    """The object of that name, at the top of the JSON or in one of the objects there."""
    for inner in (figures, *figures.values()):
        if isinstance(inner, dict) and key in inner:
            return dict(inner[key])
    raise KeyError(key)


@dataclass(frozen=True)
class Row:
    headings: list[str]
    cells: list[str]

    @property
    def _template(self) -> str:
        return self.headings[0].split("`")[1]

    @property
    def _words(self) -> str:
        return self.cells[0].split("`")[1]

    @property
    def command(self) -> str:
        return self._template.replace("...", self._words)

    @property
    def commands(self) -> list[str]:
        """Its own, and then that of the prediction if it shows one."""
        plan = _ONLY_FOR_BENCH.sub("", self.command.replace("kogen bench ", _PLAN))
        return [self.command, plan] if PLAN_ERROR in self.headings else [self.command]

    def filled(self, results: Mapping[str, Figures]) -> str:
        """Without its prediction, the plan's error is left empty."""
        found, *plans = (dict(results.get(command, {})) for command in self.commands)
        found["plan"] = plans[0] if plans else {}
        found["best_read_gb_s"] = max(figures.get("read_gb_s", 0) for figures in results.values())
        if "..." not in self._template:
            found |= {**_first_under(self._words, found), "key": self._words}
        pairs = zip(self.headings, self.cells, strict=True)
        cells = (COLUMNS[heading](found) if heading in COLUMNS else cell for heading, cell in pairs)
        return re.sub(" +", " ", f"| {' | '.join(cells)} |")


def rows_of(page: str) -> Iterator[tuple[int, Row]]:
    """Each with the number of its line, from 0."""
    for table in _TABLE.finditer(page):
        headings, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in table[0].splitlines())
        first = page.count("\n", 0, table.start()) + 2
        yield from ((first + number, Row(headings, cells)) for number, cells in enumerate(rows))


def rewrite(page: str, results: Mapping[str, Figures]) -> tuple[str, list[str]]:
    """The new page, and what is wrong with results that do not fit their rows. Such a row stays as it is."""
    lines, faults = page.split("\n"), []
    for number, row in rows_of(page):
        try:
            lines[number] = row.filled(results) if row.command in results else lines[number]
        except (LookupError, TypeError) as error:
            faults.append(f"{row.command}: its figures do not fill the row {row.cells[0]}: {error!r}")
    return "\n".join(lines), faults
