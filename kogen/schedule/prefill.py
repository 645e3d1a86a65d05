"""Plans prefill from a finished decode schedule, whose weights, RoPE tables and KV cache it shares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from kogen.errors import ScheduleError
from kogen.schedule.formula import Formula
from kogen.schedule.geometry import ALIGNMENT, ceil_div, round_up
from kogen.schedule.memory import Names
from kogen.schedule.phases import (
    LANE_COLUMNS,
    PATCH_COLUMNS,
    PATCH_ROWS,
    STEP_COLUMNS,
    Attend,
    Buffer,
    Buffers,
    Choose,
    Combine,
    Element,
    ExpertSplit,
    Heads,
    Loop,
    Phase,
    Prefill,
    Product,
    Routing,
    Sort,
    Split,
    Sweeps,
)
from kogen.schedule.prefill_checker import check
from kogen.schedule.prefill_scope import WAY_OUT, require_known
from kogen.schedule.prefill_shapes import THREADS, choose_tiling, held_registers, shape_attention, sum_registers
from kogen.schedule.program import Routine, Schedule
from kogen.schedule.tasks import Attention, Projection, Route
from kogen.schedule.values import Link, RankSum, Reduction, Value

DEFAULT_CHUNK = 2048
MAX_CHUNK = 1 << 16
_MAX_BATCH = 4


def plan_prefill(schedule: Schedule, chunk: int | None = None) -> Prefill:
    """`chunk` is the most tokens that one pass reads."""
    chunk = DEFAULT_CHUNK if chunk is None else chunk
    if type(chunk) is not int or not 1 <= chunk <= MAX_CHUNK:
        raise ScheduleError(f"a prefill chunk is a number of tokens from 1 to {MAX_CHUNK:,}, not {chunk!r}")
    require_known(schedule)
    caching = [routine for routine, task in schedule.tasks() if isinstance(task, Attention)]
    if not caching:
        raise ScheduleError(f"the model has no attention, so prefill has no KV cache to fill; {WAY_OUT}")
    last_region = max(routine.regions[-1] for routine in caching)

    tokens = Buffer("tokens", 0, chunk, 1, "i32")
    width = schedule.routines[0].tasks[-1].values[-1].width
    carry = Buffer("carry", round_up(tokens.end, ALIGNMENT), chunk, round_up(width, LANE_COLUMNS), "f32")
    names = Names(tokens.name, carry.name)
    sent: dict[Link, Buffer] = {}
    for value in (value for routine, task in schedule.tasks() for value in task.values):
        if value.link and value.link.period and value.link not in sent:
            offset, pitch = round_up([carry, *sent.values()][-1].end, ALIGNMENT), round_up(value.width, LANE_COLUMNS)
            sent[value.link] = Buffer(
                names.new(f"sent_{value.link.name}"), offset, chunk, pitch, "f32", value.link.slots
            )
    loops = tuple(
        _Lowering(schedule, routine, carry, sent, names).loop(ends=routine.regions[0] == last_region)
        for routine in schedule.routines
        if routine.regions[0] <= last_region
    )
    final = next(loop for loop in loops if last_region in loop.routine.regions)
    last = [phase for phase in final.phases if isinstance(phase, Heads)][-1]
    scratch_bytes = max(buffer.end for loop in loops for buffer in (carry, *sent.values(), *loop.buffers))
    prefill = Prefill(
        schedule, chunk, THREADS, tokens, carry, tuple(sent.values()), loops, last_region, last, scratch_bytes
    )
    check(prefill)
    return prefill


class _Lowering:
    """Turns a routine's tasks into phases. Its buffers follow those that last, as every routine's do."""

    def __init__(
        self, schedule: Schedule, routine: Routine, carry: Buffer, sent: dict[Link, Buffer], names: Names
    ) -> None:
        self._schedule, self._target, self._routine = schedule, schedule.target, routine
        self._carry, self._sent, self._names, self._chunk = carry, sent, names, carry.rows
        self._lanes = schedule.target.compute.lanes
        self._warps = THREADS // self._lanes
        self._sweep_split = Split(self._warps * PATCH_ROWS * PATCH_COLUMNS // (LANE_COLUMNS * self._lanes))
        self._buffers: list[Buffer] = []
        self._values: dict[Value, Buffer] = {}
        self._routing: Routing | None = None

    def loop(self, ends: bool) -> Loop:
        """If a pass `ends` in the routine's first region, nothing after its last append is ever needed."""
        tasks = list(self._routine.tasks)
        while ends and not isinstance(tasks[-1], Attention):
            tasks.pop()
        phases: list[Phase] = []
        for task in tasks:
            name = f"{self._routine.name}_{task.name}"
            if isinstance(task, Projection):
                phases += self._mixture(task, name) if task.mixes else self._projection(task, name)
            elif isinstance(task, Route):
                phases += self._route(task, name)
            else:
                assert isinstance(task, Attention)
                phases.append(heads := self._heads(task, name))
                if not (ends and task is tasks[-1]):
                    phases.append(self._attend(heads, name))
        return Loop(self._routine, tuple(phases), tuple(self._buffers))

    def _buffer(self, wish: str, pitch: int, element: Element, rows: int | None = None) -> Buffer:
        offset = round_up([self._carry, *self._sent.values(), *self._buffers][-1].end, ALIGNMENT)
        self._buffers.append(Buffer(self._names.new(wish), offset, rows or self._chunk, pitch, element))
        return self._buffers[-1]

    def _of(self, values: Iterable[Value]) -> dict[Value | Reduction | RankSum, Buffer]:
        """The carry changes in place: its last reader is the task that writes the next."""
        found: dict[Value | Reduction | RankSum, Buffer] = {}
        for value in values:
            if value.link:
                self._values[value] = self._sent[value.link]
            elif value.role == "local" and value not in self._values:
                name = f"{self._routine.name}_{value.name}"
                self._values[value] = (
                    self._hidden(value, name)
                    if value.slots
                    else self._buffer(name, round_up(value.width, LANE_COLUMNS), "f32")
                )
            found[value] = self._values.get(value, self._carry)
        return found

    def _hidden(self, value: Value, name: str) -> Buffer:
        pitch = round_up(value.width, STEP_COLUMNS)
        return self._buffer(name, pitch, self._schedule.weight_type, self._chunk * value.slots)

    def _reads(self, formulas: Iterable[Formula]) -> Buffers:
        formulas = list(formulas)
        values = (value for formula in formulas for op in ("received", "kept") for value in formula.attributes(op))
        return self._of(values) | {
            one: self._sent[one.link] for formula in formulas for one in formula.attributes("ranks")
        }

    def _routing_of(self, formulas: Iterable[Formula]) -> Routing | None:
        return self._routing if any(formula.attributes("mixed_vector") for formula in formulas) else None

    def _batch(self, formula: Formula, width: int, parts: int = 0) -> int:
        loads = parts + sum(len(formula.attributes(op)) for op in ("received", "kept", "vector", "lookup"))
        loads += sum(one.chosen for one in formula.attributes("mixed_vector"))
        loads += self._schedule.ranks.count * len(formula.attributes("ranks"))
        room = held_registers(self._target) // (2 * sum_registers(self._target) * max(1, loads))
        return max(1, min(room, _MAX_BATCH, ceil_div(width, LANE_COLUMNS * self._lanes)))

    def _projection(self, task: Projection, name: str) -> Iterator[Phase]:
        swept = [(sweep.formula, sweep.width) for sweep in task.sweeps]
        swept += [(output.formula, output.value.width) for output in task.outputs if not task.matrices]
        reads = self._reads(formula for formula, _ in swept)
        batches = tuple(self._batch(formula, width) for formula, width in swept)
        split, routing = self._sweep_split, self._routing_of(formula for formula, _ in swept)
        if not task.matrices:
            yield Sweeps(
                self._names.new(name), split, reads, self._of(task.values), task, None, batches, routing=routing
            )
            return
        tiling, formulas = choose_tiling(task, self._target), [output.formula for output in task.outputs]
        pitch, rows = round_up(task.sweeps[-1].width, STEP_COLUMNS), round_up(self._chunk, tiling.tokens)
        operand = self._buffer(f"{name}_operand", pitch, self._schedule.weight_type, rows)
        wanted = dict.fromkeys(reduction for formula in formulas for reduction in formula.attributes("reduction"))
        totals = {reduction: self._buffer(f"{name}_{reduction.name}", 1, "f32") for reduction in wanted}
        yield Sweeps(self._names.new(f"{name}_sweeps"), split, reads, totals, task, operand, batches, routing=routing)
        reads = {**self._reads(formulas), **totals}
        yield self._product(task, name, reads, self._of(task.values), operand)

    def _product(self, task: Projection, name: str, reads: Buffers, writes: Buffers, operand: Buffer) -> Product:
        tiling = choose_tiling(task, self._target)
        split = Split(tiling.tokens, groups=sum(map(tiling.strips, task.outputs)))
        routing = self._routing_of(output.formula for output in task.outputs)
        if task.route:
            split = ExpertSplit(split.tokens, split.groups, experts=task.route.experts, chosen=task.route.chosen)
            routing = self._routing
        return Product(self._names.new(f"{name}_product"), split, reads, writes, task, operand, tiling, routing=routing)

    def _route(self, task: Route, name: str) -> Iterator[Phase]:
        self._routing = routing = Routing(
            task,
            self._buffer(f"{name}_picks", task.chosen, "i32"),
            self._buffer(f"{name}_weights", task.chosen, "f32"),
            self._buffer(f"{name}_lists", self._chunk, "i32", task.experts),
            self._buffer(f"{name}_counts", 1, "i32", task.experts),
        )
        yield Choose(self._names.new(name), Split(self._warps), self._reads(task.formulas), {}, task, routing=routing)
        split = Split(self._chunk, groups=task.experts)
        yield Sort(self._names.new(f"{name}_sort"), split, {}, {}, task, self._warps, routing=routing)

    def _mixture(self, task: Projection, name: str) -> Iterator[Phase]:
        """Its operand needs no sweep: the experts' first product has left it in 16 bits."""
        (hidden,), (output,) = task.sweeps[-1].formula.attributes("received"), task.outputs
        value, formula = output.value, output.formula
        parts = self._buffer(f"{name}_parts", round_up(value.width, LANE_COLUMNS), "f32", self._chunk * hidden.slots)
        yield self._product(task, name, {}, {value: parts}, self._values[hidden])
        reads, batches = self._reads([formula]), (self._batch(formula, value.width, hidden.slots),)
        name, split = self._names.new(f"{name}_combine"), self._sweep_split
        yield Combine(name, split, reads, self._of([value]), task, None, batches, parts, routing=self._routing)

    def _heads(self, task: Attention, name: str) -> Heads:
        queries = self._buffer(f"{name}_queries", task.heads * round_up(task.head_dim, self._lanes), "bf16")
        split = Split(self._warps, groups=task.heads + 2 * task.kv_heads)
        return Heads(self._names.new(f"{name}_heads"), split, self._reads(task.formulas), {}, task, queries)

    def _attend(self, heads: Heads, name: str) -> Attend:
        task = heads.task
        patches, slices = shape_attention(task, self._target)
        split = Split(patches * PATCH_ROWS, task.kv_heads, task.heads // task.kv_heads * slices, self._warps)
        return Attend(self._names.new(name), split, {}, self._of(task.values), task, heads.queries, patches, slices)
