"""The indexer's task in the decode kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kogen.ir.clock import Clock
from kogen.ir.formula import Formula, find_terms
from kogen.ir.geometry import ELEMENT_BYTES, LANE_BYTES, SET_ROWS, TILE_ROWS, ceil_div, round_up
from kogen.ir.library import Library
from kogen.ir.prefill import PrefillPhase
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.state import History, Scratch, State
from kogen.ir.task import Description, Reads, SharedNeeds, Task, TaskCode, Writes
from kogen.ir.terms import Received
from kogen.ir.values import Exchange, Value
from kogen.ops.heads.cache_rows import CACHE_ROWS, CACHE_SPAN, cache_row_faults, vector_view
from kogen.ops.heads.formulas import HEADS, MARKS_FOR_A_HEAD, head_obstacles
from kogen.ops.indexer.phases import TALLY_BINS, TALLY_ROUNDS, plan_phases

_WORD_BYTES = 4
_PARTS = ("query", "weights", "key")
_LIBRARIES = (
    HEADS,
    CACHE_ROWS,
    Library(82, "core/scan.j2"),
    Library(83, "ops/indexer/library.j2", {"tally_rounds": TALLY_ROUNDS, "tally_bins": TALLY_BINS}),
)


@dataclass(frozen=True)
class IndexerTask(Task):
    """Up to `scorers` blocks each score a range of the `keys`, and agree on the lowest score that is chosen.

    `value` has the numbers of the chosen. Each row of a step has its own `scores`, which do not outlive the task.
    """

    heads: int
    head_dim: int
    sources: tuple[Formula, ...]  # The query, the weights and the key.
    value: Value
    scorers: int
    tallies: Exchange
    keys: History
    scores: Scratch

    def seen(self, position: int) -> int:
        """While all are chosen, none is scored."""
        groups = (position + 1) // self.keys.every
        return groups if groups > self.value.width else 0

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return self.sources

    @property
    def reads(self) -> Reads:
        return Reads(others=(), whole=(), seldom=(), in_parts=True)

    @property
    def writes(self) -> Writes:
        return Writes(outputs=(), tiles=0, exchanges=[self.tallies])

    @property
    def states(self) -> Sequence[State]:
        return (self.keys, self.scores)

    @property
    def stream(self) -> None:
        return None

    @property
    def router(self) -> None:
        return None

    def shared_memory(self, grid: Grid) -> SharedNeeds:
        """The queries and their weights, three tallies, and two counts for each warp."""
        query_bytes = (round_up(self.head_dim, CACHE_SPAN) + grid.lanes) * ELEMENT_BYTES + _WORD_BYTES
        workspace = round_up(self.heads, TILE_ROWS) * query_bytes + _WORD_BYTES * (3 * TALLY_BINS + 2 * grid.warps)
        return SharedNeeds(workspace, dot_tiles=0, reductions=0)

    def state_bytes_read(self, position: int, member: int) -> int:
        return self.head_dim * self.seen(position) * ELEMENT_BYTES

    def cost(self, clock: Clock, position: int, member: int) -> None:
        grid, seen = clock.grid, self.seen(position)
        clock.work("attention", clock.costs.task_cycles)
        if not seen:
            return
        scorers = min(self.scorers, ceil_div(seen, grid.consumers))
        fragments = self.keys.row_bytes * self.heads / (grid.lanes * LANE_BYTES)
        clock.until("waiting", clock.arrival(1))
        clock.read_cache(ceil_div(self.heads, grid.warps), 0, 0)
        clock.read_cache(ceil_div(seen, scorers * grid.warps * TILE_ROWS), fragments, seen * self.keys.row_bytes)
        for _ in range(TALLY_ROUNDS):
            clock.until("attention", clock.arrival(scorers) if scorers > 1 else clock.now)
            clock.work("attention", clock.costs.task_cycles)

    def most_marks(self, grid: Grid) -> int:
        return grid.rows * (MARKS_FOR_A_HEAD + grid.rows + self.heads)

    def head_layout(self, schedule: Schedule, position: int) -> None:
        return None

    def blocks(self, schedule: Schedule) -> range:
        """Each row starts at another block."""
        return range(self.scorers if schedule.grid.rows == 1 else schedule.grid.blocks)

    def wait_shares(self, position: int, rows: int) -> Mapping[Value, float]:
        *scoring, key = self.sources
        shares = {term.value: min(1.0, rows / self.keys.every) for term in key.find(Received)}
        return shares | {term.value: float(self.seen(position) > 0) for term in find_terms(scoring, Received)}

    @property
    def knobs(self) -> Mapping[str, int | str | None]:
        return {}

    def partial_sums(self, position: int, grid: Grid) -> int:
        return 1

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        grid = schedule.grid
        yield from cache_row_faults(self.keys, self.head_dim, routine)
        yield from self.scores.faults(_WORD_BYTES * min(grid.rows, SET_ROWS))
        if not 1 <= self.scorers <= grid.blocks:
            yield f"it waits for {self.scorers} scorers, but there are {grid.blocks} blocks"
        if self.tallies.words < 2 * grid.rows * TALLY_ROUNDS * self.scorers * TALLY_BINS:
            yield "its tallies have too little room"

    def describe(self, schedule: Schedule) -> Description:
        facts = f"blocks={self.scorers} heads={self.heads}/1x{self.head_dim} chosen={self.value.width}"
        return Description("select", f"{facts} merge={self.tallies.name}", ())

    def equations(self) -> list[str]:
        return [formula.equation(f"{part} = {{}}") for part, formula in zip(_PARTS, self.sources, strict=True)]

    def code(self, name: str, grid: Grid) -> TaskCode:
        made = zip(_PARTS, self.sources, (self.head_dim, self.heads, self.head_dim), strict=True)
        view = {"name": name, "task": self, **{part: vector_view([formula], [width]) for part, formula, width in made}}
        return TaskCode("ops/indexer/task.j2", view, _LIBRARIES, early=False)

    def prefill_obstacles(self) -> Iterable[str]:
        return head_obstacles(self.formulas)

    def prefill(self, name: str, scope: PrefillScope, only_state: bool) -> Iterable[PrefillPhase]:
        return plan_phases(self, name, scope)
