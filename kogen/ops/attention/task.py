"""Attention's task in the decode kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from kogen.ir.clock import Clock
from kogen.ir.formula import Formula
from kogen.ir.geometry import (
    ELEMENT_BYTES,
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
from kogen.ops.attention import cost
from kogen.ops.attention.checks import attention_faults
from kogen.ops.attention.phases import PARTS
from kogen.ops.attention.prefill import plan_phases
from kogen.ops.attention.shares import share_spans, turn_spans, turn_stages
from kogen.ops.heads.attending import LONGEST_WINDOW, MERGING, sink_libraries, unit_shape
from kogen.ops.heads.formulas import MARKS_FOR_A_HEAD, head_obstacles, head_view, takes_quads

_SPARE_STAGES = 2  # That memory can fill while a turn is weighed.
_SHARING = (Library(70, "ops/attention/share.j2"), Library(71, "ops/attention/loads.j2"))
_MOST_LANE_ELEMENTS = (8, 4)  # Of a head that a warp makes while its registers hold keys, and values too.
_AT_ONCE_LANE_ELEMENTS = 2  # The same for values, if the warp makes three heads.
_MOST_WARP_VALUES = 32  # The dimensions that a warp can weigh in unrolled code, which held values need.


@dataclass(frozen=True)
class KvPages(PagedState):
    """For each unit, a page has its spans, each with the keys and then the values, as fragments."""

    layout = "kv append bf16"

    @property
    def libraries(self) -> Sequence[Library]:
        return (Library(30, "ops/attention/pages.j2"),)


def attention_bytes(head_dim: int, unit_heads: int, tokens: int, grid: Grid) -> int:
    """In shared memory: each token's queries, the step's keys and values, and the weights of two turns."""
    padded = round_up(head_dim, grid.lanes)
    values = padded * (1 if grid.rows == 1 else round_up(grid.rows, SET_ROWS))
    heads = ((tokens * unit_heads + grid.rows) * (padded + grid.lanes) + values) * ELEMENT_BYTES
    return heads + 2 * turn_spans(grid) * tokens * unit_heads * (grid.lanes * ELEMENT_BYTES + 2 * 4)


@dataclass(frozen=True)
class AttentionTask(Task):
    """A unit is a KV head with up to `TILE_ROWS` of its query heads. `splits` blocks share its positions.

    All of a unit's blocks are behind one L2. A span has as many positions as a warp has lanes, and `span_bytes` is one
    unit's in one of the `layers`.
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
    span_bytes: int
    units_per_l2: int
    sharers: int  # The most blocks that share the positions while each has less than a turn.
    slices: int  # While all spans are one turn, so many blocks read them, each with a slice of the values.
    short_window: bool  # Whether they always are.
    turns_ahead: int  # That are prefetched into L2.
    stage_spans: int  # In a stage of the ring, or 0 if the consumer warps load all spans themselves.
    run_tokens: int  # Consecutive tokens of a request that share one pass over the cache.
    windows: tuple[int | None, ...]  # Each layer's, if they differ. Then `window` is the shortest.
    sinks: Packed | None
    chunked: bool  # Whether a window starts at a multiple of its length.
    soft_cap: float | None
    shares_kv: bool  # Whether several layers read its KV cache.

    def seen(self, position: int, member: int) -> int:
        window = self.windows[member] if self.windows else self.window
        return position % window + 1 if self.chunked and window else min(position + 1, window or position + 1)

    @property
    def units(self) -> int:
        return unit_shape(self.heads, self.kv_heads)[0]

    @property
    def unit_heads(self) -> int:
        return unit_shape(self.heads, self.kv_heads)[1]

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
        return (KvPages("block_of_span" if self.splits > 1 else "block_of_head", self.paging),)

    @property
    def stream(self) -> None:
        return None

    @property
    def router(self) -> None:
        return None

    @property
    def cache_stage_bytes(self) -> int:
        return self.stage_spans * self.span_bytes

    def with_cache_stream(self, schedule: Schedule) -> Task:
        """A later layer that shares the cache would need this step's keys in its copies."""
        grid, turn = schedule.grid, turn_spans(schedule.grid)
        spans = max((n for n in (1, 2, 4, 8) if n <= turn and n * self.span_bytes <= grid.stage_bytes), default=0)
        one_job = self.units_per_l2 * self.splits <= grid.blocks // schedule.placement.l2s
        fits = spans and turn_stages(spans, grid) + _SPARE_STAGES <= schedule.stream.ring_stages
        return replace(self, stage_spans=spans) if fits and one_job and not self.shares_kv else self

    def shared_memory(self, grid: Grid) -> SharedNeeds:
        workspace = attention_bytes(self.head_dim, self.unit_heads, self.run_tokens, grid)
        return SharedNeeds(workspace, dot_tiles=0, reductions=0)

    def state_bytes_read(self, position: int, member: int) -> int:
        return 2 * self.kv_heads * self.head_dim * self.seen(position, member) * ELEMENT_BYTES

    def serial_loads(self, grid: Grid) -> int:
        """What a lane cannot hold of a wide head, it loads only as it needs it, and awaits each part."""
        parts = [ceil_div(self.head_dim, most * grid.lanes) for most in _MOST_LANE_ELEMENTS]
        return sum(count for count in parts if count > 1)

    def spans(self, position: int, member: int, grid: Grid) -> int:
        return position // grid.lanes - (position + 1 - self.seen(position, member)) // grid.lanes + 1

    def busy_slices(self, position: int, member: int, grid: Grid) -> int:
        return self.slices if self.short_window or position // grid.lanes < turn_spans(grid) else 1

    def cost(self, clock: Clock, position: int, member: int) -> None:
        cost.attend(self, clock, position, member)

    def most_marks(self, grid: Grid) -> int:
        waits = sum(len(formula.find(Received)) for formula in self.formulas)
        if grid.rows == 1:
            return self.units_per_l2 * (MARKS_FOR_A_HEAD + 3 * (waits + 1))
        jobs = 1 if self.splits > 1 else self.units_per_l2  # Only blocks that are to spare get splits.
        return jobs * grid.rows * (MARKS_FOR_A_HEAD + ceil_div(TILE_ROWS + grid.rows, grid.warps))

    def head_layout(self, schedule: Schedule, position: int) -> HeadLayout:
        heads: dict[int, set[int]] = defaultdict(set)
        attending, busy = set(), self._busy_splits(position, schedule.grid)
        for unit in range(self.units):
            l2, place = divmod(unit, self.units_per_l2)
            peers = share_of(schedule.grid.blocks, l2, schedule.placement.l2s)
            for split in range(self.splits):
                block = peers[(split * self.units_per_l2 + place) % len(peers)]
                heads[block].add(unit // (self.units // self.kv_heads))
                if split in busy:
                    attending.add(block)
        return HeadLayout(self.kv_heads, dict(heads), attending)

    def _busy_splits(self, position: int, grid: Grid) -> range:
        sharers, _ = share_spans(self.spans(position, 0, grid), self.splits, self.sharers, grid)
        return range(max(sharers, self.busy_slices(position, 0, grid)))

    @property
    def knobs(self) -> Mapping[str, int | str | None]:
        return {"attention_splits": self.splits, "attention_sharers": self.sharers, "attention_slices": self.slices}

    def partial_sums(self, position: int, grid: Grid) -> int:
        """Up to a turn for each block, the sums are one tree however many share it."""
        return 0 if position // grid.lanes < self.splits * turn_spans(grid) else self.splits

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        return attention_faults(self, routine, schedule)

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
            f"split units={self.units} units_per_l2={self.units_per_l2} splits={self.splits} sharers={self.sharers} "
            f"slices={self.slices} held_fragments={grid.held_fragments} every={grid.lanes}_positions"
        )
        split += f" merge={self.partials.name} when=positions_span_blocks" if self.partials else ""
        split += f" stage_spans={self.stage_spans}" if self.stage_spans else ""
        split += f" run_tokens={self.run_tokens}" if grid.rows > 1 else ""
        return Description("attention", f"{facts} {self.window_facts}", [split])

    def equations(self) -> list[str]:
        return [formula.equation(f"{part} = {{}}") for part, formula in zip(PARTS, self.sources, strict=False)]

    @property
    def window_view(self) -> View:
        windows = [min(window or LONGEST_WINDOW, LONGEST_WINDOW) for window in self.windows]
        return {"window": min(self.window or 0, LONGEST_WINDOW), "windows": windows}

    @property
    def features(self) -> View:
        """If any attention of a kernel has one of these, the library has its code, and each task says if it does."""
        own = {"chunks": self.chunked, "soft_caps": bool(self.soft_cap), "shared_kv": self.shares_kv}
        return own | {"token_blocks": False}

    def code(self, name: str, grid: Grid) -> TaskCode:
        query, *fresh = (
            head_view(part, formula, f"{part}_", "index" if part == "query" else "kv_head")
            for part, formula in zip(PARTS, self.sources, strict=False)
        )
        for head in (query, *fresh):
            head["quads"] = takes_quads(head, self.head_dim)
        # One warp makes the heads of a list, after one wait for all that they need.
        holds_keys, holds_values = (self.head_dim <= most * grid.lanes for most in _MOST_LANE_ELEMENTS)
        if grid.saves_registers and not self.stage_spans:  # As for the largest heads, values load after the scores.
            holds_keys = holds_values = False
        at_once = bool(fresh) and grid.rows == 1 and self.unit_heads == grid.warps and holds_keys
        holds_values &= not at_once or self.head_dim <= _AT_ONCE_LANE_ELEMENTS * grid.lanes
        holds_values &= self.head_dim <= _MOST_WARP_VALUES * grid.warps
        makers = [[query, *fresh]] if at_once else [[query], fresh]
        view = {"name": name, "task": self, **self.window_view, "makers": makers, "kv_layers": ()}
        view |= {"holds_keys": holds_keys, "holds_values": holds_values, "at_once": at_once}
        view["several_rows"] = grid.rows > 1
        needs = {"large_heads": not (holds_keys and holds_values), "prefetches_spans": not self.stage_spans}
        own = Library(73, "ops/attention/library.j2", {**self.features, **needs})
        libraries = [*sink_libraries(self.sinks), *MERGING, *_SHARING, own]
        libraries += [Library(72, "ops/attention/ring.j2")] if self.stage_spans else []
        return TaskCode("ops/attention/task.j2", view, libraries, early=not self.stage_spans)

    def prefill_obstacles(self) -> Iterable[str]:
        return head_obstacles(self.sources)

    def prefill(self, name: str, scope: PrefillScope, only_state: bool) -> Iterable[PrefillPhase]:
        return plan_phases(self, name, scope, only_state)
