"""What a task builds its prefill phases with: the buffers of one routine, and room in the scratch memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kogen.ir.formula import Formula, Term, find_terms, terms_of
from kogen.ir.geometry import ceil_div, round_up
from kogen.ir.memory import Names
from kogen.ir.prefill import LANE_COLUMNS, PREFILL_THREADS, STEP_COLUMNS, Buffer, Buffers, Element, Routing, SortedPicks
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.task import Task, awaited
from kogen.ir.terms import AllReduced, Kept
from kogen.ir.values import Link, Value
from kogen.ir.warpgroups import TOKEN_STEP
from kogen.target.isa import MMA_ROWS


@dataclass
class Scratch:
    """What all routines share. `offsets` are those of the buffers by name, once it is known how long each lives."""

    residual: Buffer
    sent: Mapping[Link, Buffer]
    names: Names
    offsets: Mapping[str, int]
    warpgroups: bool  # Whether phases may multiply with them, if the target can.
    lasting: dict[Value | Term, Buffer] = field(default_factory=dict)


class PrefillScope:
    """The routine's `buffers` take the same room as every other routine's. `routing` is that of its router."""

    def __init__(self, schedule: Schedule, routine: Routine, scratch: Scratch) -> None:
        self.schedule, self.target, self.routine = schedule, schedule.target, routine
        self.scratch, self.names, self.chunk = scratch, scratch.names, scratch.residual.rows
        self.lanes, self.warpgroups = schedule.target.compute.lanes, scratch.warpgroups
        self.warps = PREFILL_THREADS // self.lanes
        self.buffers: list[Buffer] = []
        self.routing: Routing | None = None
        self.sorted_picks: SortedPicks | None = None
        self.operands: dict[Hashable, tuple[Buffer, Buffers]] = {}  # With their totals, by the sweeps that made them.
        self._values: dict[Value, Buffer] = {}

    @property
    def held_registers(self) -> int:
        """What a thread may keep through a loop: half of its registers. The others are for what passes through."""
        compute = self.target.compute
        return ceil_div(min(compute.registers_per_sm // PREFILL_THREADS, compute.max_registers_per_thread), 2)

    @property
    def mma_registers(self) -> int:
        """Of a thread, for one MMA tile or for the sums of one product of two."""
        return MMA_ROWS * MMA_ROWS // self.lanes

    def buffer(self, wish: str, pitch: int, element: Element, rows: int | None = None, rounded: bool = False) -> Buffer:
        name = self.names.new(wish)
        offset = self.scratch.offsets.get(name, 0)
        self.buffers.append(Buffer(name, offset, rows or self.chunk, pitch, element, rounded=rounded))
        return self.buffers[-1]

    def lasting_buffer(self, item: Value | Term, wish: str, pitch: int, element: Element, ranks: int = 1) -> Buffer:
        """One that other routines or other ranks may read after its region has ended."""
        scratch = self.scratch
        if item not in scratch.lasting:
            name, rows = self.names.new(wish), ceil_div(self.chunk, ranks)
            scratch.lasting[item] = Buffer(name, scratch.offsets.get(name, 0), rows, pitch, element, ranks=ranks)
        return scratch.lasting[item]

    @property
    def incoming_residual(self) -> Buffer:
        return replace(self.scratch.residual, delay=1)

    def panels(self, wish: str, width: int, rows: int | None = None) -> Buffer:
        """An operand for warpgroups."""
        pitch, rows = round_up(width, STEP_COLUMNS), rows or round_up(self.chunk, TOKEN_STEP)
        self.buffers[-1] = replace(self.buffer(wish, pitch, self.schedule.weight_type, rows), panels=True)
        return self.buffers[-1]

    def name_of(self, value: Value) -> str:
        return f"{self.routine.name}_{value.name}"

    def give(self, value: Value, buffer: Buffer) -> None:
        """In place of the rows of floats that the value would get."""
        self._values[value] = buffer

    def readers_of(self, value: Value) -> list[Task]:
        return [task for task in self.routine.tasks if value in (*awaited(task), *self.values_in(task.formulas))]

    @staticmethod
    def values_in(formulas: Sequence[Formula]) -> list[Value]:
        values = [value for term in terms_of(formulas) for value in term.awaited]
        return values + [term.value for term in find_terms(formulas, Kept)]

    def buffer_of(self, value: Value) -> Buffer:
        """A residual with one version changes in place: its last reader is the task that writes the next."""
        if value in self.scratch.lasting:
            return self.scratch.lasting[value]
        if value.link:
            return self.scratch.sent[value.link]
        if value.role != "local":
            return self.incoming_residual if value.role == "residual_in" else self.scratch.residual
        if value not in self._values:
            name = self.name_of(value)
            if value.choices:  # An expert's hidden row is the operand of its next product as it is.
                pitch, rows = round_up(value.width, STEP_COLUMNS), self.chunk * value.choices
                self._values[value] = self.buffer(name, pitch, self.schedule.weight_type, rows)
            else:
                self._values[value] = self.buffer(name, round_up(value.width, LANE_COLUMNS), "f32")
        return self._values[value]

    def buffers_of(self, values: Iterable[Value]) -> dict[Value | Term, Buffer]:
        return {value: self.buffer_of(value) for value in values}

    def reads(self, formulas: Sequence[Formula]) -> dict[Value | Term, Buffer]:
        """The buffers of the values and the all-reduces in the formulas."""
        sums = {term: self._sums(term) for term in find_terms(formulas, AllReduced)}
        return self.buffers_of(self.values_in(formulas)) | sums

    def _sums(self, term: AllReduced) -> Buffer:
        """What a reduce-scatter has made of the ranks' parts, or without one, the parts."""
        return self.scratch.lasting.get(term) or self.scratch.sent[term.link]
