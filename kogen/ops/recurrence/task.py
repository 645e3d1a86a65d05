"""The recurrence's task in the decode kernel, and its prefill kernels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil

from kogen.ir.clock import Clock
from kogen.ir.geometry import ALIGNMENT, FLOAT_BYTES, LANE_BYTES, MAX_ROWS, QUAD, ceil_div, round_up
from kogen.ir.library import Library
from kogen.ir.prefill import LANE_COLUMNS, Accesses, Buffer, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.state import Recurrent, State
from kogen.ir.task import Description, SharedNeeds, TaskCode
from kogen.ops.heads.formulas import HEADS, head_view
from kogen.ops.heads.joining import WarpTask
from kogen.ops.heads.storing import plan_stored_heads

PARTS = ("query", "key", "value", "log_decay", "strength", "skip")
_MOST_STAGE_TOKENS = 16
_STAGE_KEY_FLOATS = 2048  # A stage waits in the block's registers while the one before it is read.
_TEMPLATE = "ops/recurrence/task.j2"
_UNIT = Library(75, "ops/recurrence/unit.j2")


@dataclass(frozen=True)
class RecurrenceTask(WarpTask):
    """A job is a unit: `columns` columns of one head's matrix, which take `unit_bytes` with their log and snapshots."""

    delta: bool
    columns: int
    unit_bytes: int
    state: Recurrent

    @property
    def key_heads(self) -> int:
        return self.sources[PARTS.index("key")].heads

    @property
    def key_dim(self) -> int:
        return self.sources[PARTS.index("key")].width

    @property
    def heads(self) -> int:
        return self.sources[PARTS.index("value")].heads

    @property
    def value_dim(self) -> int:
        return self.sources[PARTS.index("value")].width

    @property
    def decays_rows(self) -> bool:
        """Whether each row of a matrix has a decay of its own."""
        return self.sources[PARTS.index("log_decay")].width > 1

    @property
    def skips(self) -> bool:
        return len(self.sources) == len(PARTS)

    @property
    def units(self) -> int:
        return self.heads * ceil_div(self.value_dim, self.columns)

    @property
    def states(self) -> Sequence[State]:
        return (self.state,)

    def _turns(self, grid: Grid) -> int:
        if grid.rows == 1:
            return ceil_div(self.units, grid.blocks * grid.warps)
        return ceil_div(self._jobs(grid), grid.blocks)

    def _jobs(self, grid: Grid) -> int:
        """With several rows, a block takes units of one head together."""
        return self.heads * ceil_div(self.units // self.heads, grid.warps) if grid.rows > 1 else self.units

    def shared_memory(self, grid: Grid) -> SharedNeeds:
        """With several rows, each warp leaves one row's token there for all."""
        token = 3 * (round_up(self.key_dim, 2 * grid.lanes) + grid.lanes) + grid.warps * self.columns
        staged = min(grid.rows, grid.warps) if grid.rows > 1 else 0
        return SharedNeeds(FLOAT_BYTES * staged * token, dot_tiles=0, reductions=0)

    def state_bytes_read(self, position: int, member: int) -> int:
        return FLOAT_BYTES * self.heads * self.key_dim * self.value_dim

    def cost(self, clock: Clock, position: int, member: int) -> None:
        """Each request's matrices are read and written back. A warp works for one row after another."""
        turns, requests = self._turns(clock.grid), min(clock.rows, clock.schedule.slots)
        arrival = clock.arrival(len(self.sources))
        clock.read_cache(turns * requests, 0, 2 * requests * self.state_bytes_read(position, member))
        clock.until("waiting", arrival)
        clock.until("attention", clock.now + turns * clock.target.latency.store_to_load_ns)
        clock.work("attention", turns * (clock.rows - 1) * clock.costs.attention_cycles)

    def most_marks(self, grid: Grid) -> int:
        return 4 * grid.rows * self._turns(grid)

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        lanes = schedule.grid.lanes
        rows = 2 * lanes * ceil(self.key_dim / 2 / lanes)
        floats = (1 + self.state.snapshots) * rows * self.columns + MAX_ROWS * (rows * (1 + self.decays_rows) + lanes)
        if self.unit_bytes < ALIGNMENT + FLOAT_BYTES * floats or self.unit_bytes % LANE_BYTES:
            yield "a unit of its state overlaps the next, or starts amid a load"
        if self.columns & (self.columns - 1) or not 1 < self.columns < lanes:
            yield "a lane has no column of its own, so some are never written"
        yield from self.state.faults(self.heads * ceil(self.value_dim / self.columns) * self.unit_bytes, routine)

    @property
    def sizes(self) -> str:
        return f"heads={self.heads}/{self.key_heads}x{self.key_dim}x{self.value_dim} units={self.units}"

    def describe(self, schedule: Schedule) -> Description:
        blocks = min(schedule.grid.blocks, self._jobs(schedule.grid))
        facts = f"blocks={blocks} {self.sizes} unit_columns={self.columns}"
        return Description("recurrence", facts, ())

    def code(self, name: str, grid: Grid) -> TaskCode:
        indices = ("key_head" if source.name in ("query", "key") else "head" for source in self.sources)
        heads = [
            {"width": source.width, **head_view(source.name, source.formula, f"{source.name}_", index)}
            for source, index in zip(self.sources, indices, strict=True)
        ]
        libraries = [HEADS, _UNIT, Library(76, "ops/recurrence/library.j2")]
        return TaskCode(_TEMPLATE, {"name": name, "task": self, "heads": heads}, libraries, early=grid.rows > 1)

    def prefill(self, name: str, scope: PrefillScope, only_state: bool) -> Iterable[PrefillPhase]:
        pitches = {source.name: round_up(source.heads * source.width, LANE_COLUMNS) for source in self.sources}
        buffers = tuple(scope.buffer(f"{name}_{part}", pitch, "f32") for part, pitch in pitches.items())
        yield plan_stored_heads(self, f"{name}_heads", self.sources, buffers, scope)
        split = Split(scope.chunk, self.heads, self.units // self.heads, scope.warps)
        rows = round_up(self.key_dim, 2 * scope.lanes)
        floats = 2 * rows + (rows if self.decays_rows else 1) + scope.warps * self.columns + 2  # Of a token.
        room = scope.target.compute.shared_bytes_per_block // (2 * FLOAT_BYTES * floats)
        tokens = max(QUAD, min(room, _MOST_STAGE_TOKENS, _STAGE_KEY_FLOATS // rows) // QUAD * QUAD)
        writes, shared_bytes = scope.buffers_of(self.values), 2 * FLOAT_BYTES * floats * tokens
        yield Scan(scope.names.new(name), split, {}, writes, self, buffers, tokens, shared_bytes)


@dataclass(frozen=True)
class Scan(PrefillPhase):
    """A warp takes a unit through the tokens in order. `sources` have the heads, in the order of `PARTS`."""

    task: RecurrenceTask
    sources: tuple[Buffer, ...]
    stage_tokens: int
    both_stages_bytes: int

    fills_state = True

    @property
    def shared_bytes(self) -> int:
        return self.both_stages_bytes

    def other_accesses(self) -> Accesses:
        return Accesses(self.sources, ())

    def faults(self, chunk: int) -> Iterable[str]:
        if self.split.tokens < chunk or self.split.groups * self.split.jobs != self.task.units:
            yield f"{self.name} does not give each unit one warp"

    def facts(self, lanes: int) -> Iterable[str]:
        return ["template=scan", self.task.sizes, f"stage_tokens={self.stage_tokens} shared_bytes={self.shared_bytes}"]

    def equations(self) -> list[str]:
        return [f"{self.task.value.name} = recurrence({', '.join(source.name for source in self.task.sources)})"]

    def code(self, lanes: int) -> PhaseCode:
        view = {"name": self.name, "task": self.task, "buffers": (self.writes[self.task.value], *self.sources)}
        view |= {"stage_tokens": self.stage_tokens, "shared_bytes": self.shared_bytes}
        libraries = [*self.task.state.libraries, HEADS, _UNIT, Library(76, "ops/recurrence/prefill_recurrence.j2")]
        return PhaseCode(_TEMPLATE, "scan", view, libraries)
