"""Latent attention's task in the decode kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from kogen.ir.clock import Clock
from kogen.ir.formula import Formula, find_terms
from kogen.ir.geometry import ELEMENT_BYTES, LANE_BYTES, QUAD, TILE_ROWS, ceil_div, round_up
from kogen.ir.library import Library
from kogen.ir.prefill import PrefillPhase
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.state import History
from kogen.ir.task import Description, HeadLayout, Reads, SharedNeeds, Task, TaskCode, Writes
from kogen.ir.terms import Received
from kogen.ir.values import Exchange, Packed, RopeTable, Value
from kogen.ops.heads.attending import LONGEST_WINDOW, MERGING, part_faults, sink_libraries, unit_shape
from kogen.ops.heads.cache_rows import CACHE_ROWS, CACHE_SPAN, cache_row_faults, vector_view
from kogen.ops.heads.formulas import MARKS_FOR_A_HEAD, head_obstacles
from kogen.ops.heads.sharing import Provider
from kogen.ops.latent_attention.phases import plan_phases

_BUNDLE = 5  # The sharers whose work one block does, where the rows have more than there are blocks.


@dataclass(frozen=True)
class LatentAttentionTask(Task):
    """A unit is up to `TILE_ROWS` query heads. `splits` blocks share the MLA `cache` and the `compressed` KV it sees.

    A query and a row of either cache have a formula for each of their parts, of `widths`. The first part is the value.
    `chosen` lists groups of the compressed KV or, without that, tokens. With a `provider`, an earlier layer made it.
    """

    heads: int
    widths: tuple[int, ...]
    window: int | None
    scale: float
    sources: tuple[Formula, ...]
    value: Value
    splits: int
    partials: Exchange
    cache: History
    compressed: History | None
    chosen: Value | None
    unturn: RopeTable | None
    sinks: Packed | None
    provider: Provider | None

    @property
    def chooses_tokens(self) -> bool:
        return self.chosen is not None and self.compressed is None

    @property
    def units(self) -> int:
        return unit_shape(self.heads, 1)[0]

    @property
    def unit_heads(self) -> int:
        return unit_shape(self.heads, 1)[1]

    @property
    def parts(self) -> dict[str, tuple[Formula, ...]]:
        count = len(self.widths)
        names = ("query", "entry", "summary")[: len(self.sources) // count]
        return {name: self.sources[n * count : (n + 1) * count] for n, name in enumerate(names)}

    def spans(self, position: int, lanes: int) -> int:
        """The newest entries have one to themselves, unless the indexer chooses among the tokens."""
        seen = self.seen(position)
        return ceil_div(seen, lanes) if self.chooses_tokens and seen <= position else 1 + ceil_div(seen - 1, lanes)

    def seen(self, position: int) -> int:
        if self.chosen and not self.compressed:
            return min(position + 1, self.chosen.width)
        groups = (position + 1) // self.compressed.every if self.compressed else 0
        groups = min(groups, self.chosen.width) if self.chosen else groups
        return min(position + 1, self.window or position + 1) + groups

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return self.sources

    @property
    def reads(self) -> Reads:
        """Most steps add nothing to the compressed KV, and may need no choice."""
        others = [self.chosen] if self.chosen and not self.provider else []
        always = find_terms(self.parts["query"] + self.parts["entry"], Received)
        seldom = [term.value for term in find_terms(self.sources, Received) if term not in always]
        return Reads(others, whole=(), seldom=seldom + others, in_parts=True)

    @property
    def writes(self) -> Writes:
        return Writes(outputs=(), tiles=0, exchanges=[self.partials])

    @property
    def states(self) -> Sequence[History]:
        return (self.cache, self.compressed) if self.compressed else (self.cache,)

    @property
    def stream(self) -> None:
        return None

    @property
    def router(self) -> None:
        return None

    def shared_memory(self, grid: Grid) -> SharedNeeds:
        """The queries, and the places, masks and scores of three spans."""
        queries = TILE_ROWS * (round_up(sum(self.widths), CACHE_SPAN) + grid.lanes) * ELEMENT_BYTES
        scores = CACHE_SPAN // grid.lanes * TILE_ROWS * (grid.lanes + QUAD) * 4
        return SharedNeeds(queries + 3 * (grid.lanes * (8 + 4) + scores), dot_tiles=0, reductions=0)

    def state_bytes_read(self, position: int, member: int) -> int:
        return sum(self.widths) * self.seen(position) * ELEMENT_BYTES

    def cost(self, clock: Clock, position: int, member: int) -> None:
        grid, seen = clock.grid, self.seen(position)
        spans = self.spans(position, grid.lanes)
        sharers = min(spans, self.splits)
        crowded = clock.rows * self.units * sharers > grid.blocks
        parts = ceil_div(sharers, _BUNDLE) if crowded and _BUNDLE <= spans <= self.splits else sharers
        jobs = ceil_div(clock.rows * self.units * parts, grid.blocks)
        fragments = self.cache.row_bytes * grid.lanes / (grid.consumers * LANE_BYTES)
        clock.work("attention", jobs * clock.costs.attention_cycles)  # The entry, or the first loads, precede the wait.
        clock.until("waiting", clock.arrival(1))
        clock.work("attention", jobs * clock.costs.attention_cycles)
        clock.read_cache(2 * jobs * ceil_div(spans, parts), fragments, seen * self.cache.row_bytes)
        mergers = min(self.splits, grid.blocks / (clock.rows * self.units))
        polls = parts * self.unit_heads * self.widths[0] / (mergers * grid.consumers)
        clock.until("attention", clock.arrival(ceil(polls)))

    def most_marks(self, grid: Grid) -> int:
        jobs = ceil_div(grid.rows * self.units * self.splits, grid.blocks)
        return jobs * (MARKS_FOR_A_HEAD + 2 * grid.rows + self.unit_heads)

    def head_layout(self, schedule: Schedule, position: int) -> HeadLayout:
        heads = {block: {0} for block in range(min(schedule.grid.blocks, self.units * self.splits))}
        sharers = min(self.splits, self.spans(position, schedule.grid.lanes))
        return HeadLayout(1, heads, range(self.units * sharers))

    def blocks(self, schedule: Schedule) -> range:
        return range(min(schedule.grid.blocks, schedule.grid.rows * self.units * self.splits))

    def wait_shares(self, position: int, rows: int) -> Mapping[Value, float]:
        closing = min(1.0, rows / self.compressed.every) if self.compressed else 1.0
        return {value: closing for value in self.reads.seldom if value != self.chosen}

    @property
    def knobs(self) -> Mapping[str, int | str | None]:
        return {"attention_splits": self.splits}

    def partial_sums(self, position: int, grid: Grid) -> int:
        return self.splits

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        for rows in self.states:
            yield from cache_row_faults(rows, sum(self.widths), routine)
        yield from self.provider.faults(routine, schedule) if self.provider else ()
        pairs = self.unit_heads * ceil_div(self.widths[0], CACHE_SPAN) * CACHE_SPAN // 2
        yield from part_faults(self.partials, self.units, self.splits, pairs, schedule.grid)

    def describe(self, schedule: Schedule) -> Description:
        facts = f"blocks={min(schedule.grid.blocks, self.units * self.splits)}"
        facts += f" heads={self.heads}/1x{'+'.join(map(str, self.widths))} window={self.window or '-'}"
        facts += " sinks=yes" if self.sinks else ""
        facts += " unturn=yes" if self.unturn else ""
        facts += " chosen=shared" if self.provider else ""
        split = f"split units={self.units} splits={self.splits} every={schedule.grid.lanes}_entries"
        split += f" merge={self.partials.name}"
        return Description("latent", facts, [split])

    def equations(self) -> list[str]:
        parts = self.parts.items()
        return [formula.equation(f"{name}{n} = {{}}") for name, own in parts for n, formula in enumerate(own)]

    def code(self, name: str, grid: Grid) -> TaskCode:
        vectors = {part: vector_view(formulas, self.widths) for part, formulas in self.parts.items()}
        view = {"name": name, "task": self, "window": min(self.window or 0, LONGEST_WINDOW), "vectors": vectors}
        own = Library(81, "ops/latent_attention/library.j2", {"chosen_tokens": self.chooses_tokens})
        libraries = [*sink_libraries(self.sinks), *MERGING, CACHE_ROWS, own]
        return TaskCode("ops/latent_attention/task.j2", view, libraries, early=True)

    def prefill_obstacles(self) -> Iterable[str]:
        return head_obstacles(self.formulas)

    def only_rounds(self, value: Value) -> bool:
        """The first part of the queries, if it is made of whole spans."""
        first, *others = self.sources
        bare = [step.term for step in first.steps] == [Received(value)]
        return bare and self.widths[0] % CACHE_SPAN == 0 and Received(value) not in find_terms(others, Received)

    def prefill(self, name: str, scope: PrefillScope, only_state: bool) -> Iterable[PrefillPhase]:
        return plan_phases(self, name, scope, only_state)
