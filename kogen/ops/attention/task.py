"""Attention's task in the decode kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil

from kogen.ir.clock import Clock
from kogen.ir.formula import Formula
from kogen.ir.geometry import (
    ELEMENT_BYTES,
    LANE_BYTES,
    PAGE_TOKENS,
    QUAD,
    SET_ROWS,
    TILE_ROWS,
    ceil_div,
    round_up,
    share_of,
)
from kogen.ir.library import Library
from kogen.ir.prefill import PrefillPhase
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.state import PagedState, Paging, State
from kogen.ir.task import Description, HeadLayout, Reads, SharedNeeds, Task, TaskCode, View, Writes
from kogen.ir.terms import Received
from kogen.ir.values import Exchange, Packed, Value
from kogen.ops.attention.prefill import plan_phases
from kogen.ops.heads.attending import LONGEST_WINDOW, MERGING, sink_libraries, unit_shape
from kogen.ops.heads.formulas import MARKS_FOR_A_HEAD, head_obstacles, head_view

_PARTS = ("query", "key", "value")
_MOST_LANE_ELEMENTS = 8  # Of a head that a warp makes while its registers also hold a part of a page.


@dataclass(frozen=True)
class KvPages(PagedState):
    """For each unit, a page has the keys of its positions and then their values, as fragments."""

    layout = "kv append bf16"

    @property
    def libraries(self) -> Sequence[Library]:
        return (Library(30, "ops/attention/pages.j2"),)


def attention_bytes(head_dim: int, unit_heads: int, tokens: int, grid: Grid) -> int:
    """In shared memory: each token's queries, the step's keys and values, and each warp's sums."""
    padded = round_up(head_dim, grid.lanes)
    values = padded * (1 if grid.rows == 1 else round_up(grid.rows, SET_ROWS))
    heads = ((tokens * unit_heads + grid.rows) * (padded + grid.lanes) + values) * ELEMENT_BYTES
    return heads + tokens * grid.warps * unit_heads * (padded + TILE_ROWS + 2) * 4


@dataclass(frozen=True)
class AttentionTask(Task):
    """A unit is a KV head with up to `most_unit_heads` of its query heads. `splits` blocks share its positions.

    All of a unit's blocks are behind one L2. With one row, a page's only reader is its writer. `page_bytes` is one
    unit's in one of the `layers`, for as many positions as a warp has lanes.
    """

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    scale: float
    sources: tuple[Formula, ...]  # The query, the key and the value.
    value: Value
    splits: int
    partials: Exchange | None
    layers: int
    paging: Paging
    page_bytes: int
    units_per_l2: int
    slices: int  # While blocks are to spare, this many share a span, each with a slice of the values' dimensions.
    run_tokens: int  # Consecutive tokens of a request that share one pass over the cache.
    windows: tuple[int | None, ...]  # Each layer's, if they differ. Then `window` is the shortest.
    sinks: Packed | None
    most_unit_heads: int
    chunked: bool  # Whether a window starts at a multiple of its length.
    soft_cap: float | None
    shares_kv: bool  # Whether several layers read its KV cache.

    def seen(self, position: int, member: int) -> int:
        window = self.windows[member] if self.windows else self.window
        return position % window + 1 if self.chunked and window else min(position + 1, window or position + 1)

    @property
    def units(self) -> int:
        return unit_shape(self.heads, self.kv_heads, self.most_unit_heads)[0]

    @property
    def unit_heads(self) -> int:
        return unit_shape(self.heads, self.kv_heads, self.most_unit_heads)[1]

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return self.sources

    @property
    def reads(self) -> Reads:
        return Reads(others=(), whole=(), seldom=(), in_parts=False)

    @property
    def writes(self) -> Writes:
        return Writes(outputs=(), tiles=0, exchanges=[self.partials] if self.partials else [])

    @property
    def states(self) -> Sequence[State]:
        return (KvPages("block_of_span", self.paging),)

    @property
    def stream(self) -> None:
        return None

    @property
    def router(self) -> None:
        return None

    def shared_memory(self, grid: Grid) -> SharedNeeds:
        workspace = attention_bytes(self.head_dim, self.unit_heads, self.run_tokens, grid)
        return SharedNeeds(workspace, dot_tiles=0, reductions=0)

    def state_bytes_read(self, position: int, member: int) -> int:
        return 2 * self.kv_heads * self.head_dim * self.seen(position, member) * ELEMENT_BYTES

    def cost(self, clock: Clock, position: int, member: int) -> None:
        grid, seen = clock.grid, self.seen(position, member)
        spans = ceil_div(seen, grid.consumers)
        jobs = ceil_div(self.units_per_l2 * self.splits, grid.blocks // clock.schedule.placement.l2s)
        pages, sharers = ceil_div(spans, self.splits), min(spans, self.splits)
        if spans * grid.rows > self.splits:  # Else each row has blocks to itself.
            jobs *= ceil_div(ceil_div(clock.rows, self.run_tokens) * sharers, self.splits)
        slices = self.slices if spans <= self.splits // self.slices else 1
        fragments = self.page_bytes / (grid.lanes * LANE_BYTES) * (1 + 1 / slices) / 2
        page_ns = fragments * clock.costs.fragment_cycles * clock.cycle
        cache_ns = clock.read(self.units * ceil_div(seen, grid.lanes) * self.page_bytes)
        clock.served += cache_ns
        clock.until("waiting", clock.arrival(1))
        clock.until("attention", clock.now + cache_ns / pages)  # Polls queue behind the first pages.
        clock.work("attention", jobs * clock.costs.attention_cycles)
        clock.until("attention", clock.now + max(jobs * pages * page_ns, cache_ns * (pages - 1) / pages))
        if sharers > 1:
            clock.until("attention", clock.arrival(sharers))

    def most_marks(self, grid: Grid) -> int:
        waits = sum(len(formula.find(Received)) for formula in self.formulas)
        if grid.rows == 1:
            return self.units_per_l2 * (MARKS_FOR_A_HEAD + 3 * (waits + 1))
        jobs = 1 if self.splits > 1 else self.units_per_l2  # Only blocks that are to spare get splits.
        return jobs * grid.rows * (MARKS_FOR_A_HEAD + ceil_div(TILE_ROWS + grid.rows, grid.warps))

    def head_layout(self, schedule: Schedule, position: int) -> HeadLayout:
        heads: dict[int, set[int]] = defaultdict(set)
        attending, busy = set(), self._busy_splits(position, schedule.grid.consumers)
        for unit in range(self.units):
            l2, place = divmod(unit, self.units_per_l2)
            peers = share_of(schedule.grid.blocks, l2, schedule.placement.l2s)
            for split in range(self.splits):
                block = peers[(split * self.units_per_l2 + place) % len(peers)]
                heads[block].add(unit // (self.units // self.kv_heads))
                if split in busy:
                    attending.add(block)
        return HeadLayout(self.kv_heads, dict(heads), attending)

    def _busy_splits(self, position: int, span: int) -> set[int]:
        """While spans are few, the splits are cut into one group for each slice, and each attends to all spans."""
        spans = range((position + 1 - self.seen(position, 0)) // span, position // span + 1)
        group = self.splits // self.slices
        if self.slices > 1 and len(spans) <= group:
            return {part * group + number for part in range(self.slices) for number in spans}
        return {number % self.splits for number in spans[: self.splits]}

    @property
    def knobs(self) -> Mapping[str, int | str | None]:
        return {"attention_splits": self.splits, "attention_slices": self.slices}

    def partial_sums(self, position: int, grid: Grid) -> int:
        return 1 if position < grid.consumers else self.splits

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        grid, l2s = schedule.grid, schedule.placement.l2s
        words = grid.rows * self.units * self.splits * self.unit_heads * self.head_dim * QUAD
        if self.splits > 1 and (self.partials is None or self.partials.words < words):
            yield "its partial results have too little room"
        if self.splits > 1 and self.units_per_l2 * self.splits > grid.blocks // l2s:
            yield "a block would merge a part that it has yet to make: a cycle of waits"
        if self.units_per_l2 * l2s < self.units or l2s > grid.blocks:
            yield "some heads have no block, so they are never written"
        if self.slices > 1 and (self.window or self.slices > self.splits or self.head_dim % (self.slices * TILE_ROWS)):
            yield "its slices would read keys that they never wrote, or leave dimensions unwritten"
        if self.slices > 1 and grid.rows > 1:
            yield "its slices would each write a key that may be rolled back, and an old one could land last"
        if not 1 <= self.run_tokens <= TILE_ROWS // self.unit_heads:
            yield "a run has more query heads than a matrix instruction has rows, so some are never written"
        page_bytes = 2 * grid.lanes * ceil(self.head_dim / grid.lanes) * grid.lanes * ELEMENT_BYTES
        short = self.paging.layer_bytes * grid.lanes < self.units * PAGE_TOKENS * page_bytes
        if self.page_bytes < page_bytes or short or self.layers < len(routine.regions):
            yield "a page of its cache overlaps the next"

    @property
    def window_facts(self) -> str:
        """`2048*8,-*5` is eight layers with a window and five without."""
        runs = ((str(window or "-"), len(list(run))) for window, run in groupby(self.windows or [self.window]))
        windows = ",".join(f"{window}*{count}" if count > 1 else window for window, count in runs)
        facts = f"{'chunk' if self.chunked else 'window'}={windows}"
        return f"{facts} sinks=yes" if self.sinks else facts

    def describe(self, schedule: Schedule) -> Description:
        grid = schedule.grid
        facts = (
            f"blocks={min(grid.blocks, self.units * self.splits)} heads={self.heads}/{self.kv_heads}x{self.head_dim}"
        )
        split = (
            f"split units={self.units} units_per_l2={self.units_per_l2} splits={self.splits} slices={self.slices} "
            f"held_fragments={grid.held_fragments} every={grid.consumers}_positions"
        )
        split += f" merge={self.partials.name} when=positions_span_blocks" if self.partials else ""
        split += f" run_tokens={self.run_tokens}" if grid.rows > 1 else ""
        return Description("attention", f"{facts} {self.window_facts}", [split])

    def equations(self) -> list[str]:
        return [formula.equation(f"{part} = {{}}") for part, formula in zip(_PARTS, self.sources, strict=False)]

    @property
    def window_view(self) -> View:
        windows = [min(window or LONGEST_WINDOW, LONGEST_WINDOW) for window in self.windows]
        return {"window": min(self.window or 0, LONGEST_WINDOW), "windows": windows}

    @property
    def features(self) -> View:
        """If any attention of a kernel has one of these, the library has its code, and each task says if it does."""
        return {"chunks": self.chunked, "soft_caps": bool(self.soft_cap), "shared_kv": self.shares_kv}

    def code(self, name: str, grid: Grid) -> TaskCode:
        query, *fresh = (head_view(x, formula, f"{x}_") for x, formula in zip(_PARTS, self.sources, strict=False))
        # One warp makes the heads of a list, after one wait for all that they need.
        view = {"name": name, "task": self, **self.window_view, "makers": [[query], fresh], "kv_layers": ()}
        view["large"] = self.head_dim > _MOST_LANE_ELEMENTS * grid.lanes
        own = Library(70, "ops/attention/library.j2", {**self.features, "large_heads": view["large"]})
        libraries = [*sink_libraries(self.sinks), MERGING, own]
        return TaskCode("ops/attention/task.j2", view, libraries, early=True)

    def prefill_obstacles(self) -> Iterable[str]:
        return head_obstacles(self.sources)

    def prefill(self, name: str, scope: PrefillScope, only_state: bool) -> Iterable[PrefillPhase]:
        return plan_phases(self, name, scope, only_state)
