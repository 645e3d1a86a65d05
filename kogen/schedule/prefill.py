"""Plans prefill from a finished decode schedule, whose weights, RoPE tables and KV cache it shares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product

from kogen.errors import ScheduleError
from kogen.schedule.formula import Formula
from kogen.schedule.geometry import ALIGNMENT, ELEMENT_BYTES, LANE_BYTES, ceil_div, round_up
from kogen.schedule.memory import Names
from kogen.schedule.phases import (
    LANE_COLUMNS,
    PATCH_COLUMNS,
    PATCH_ROWS,
    STEP_COLUMNS,
    Attend,
    Buffer,
    Buffers,
    Element,
    Heads,
    Loop,
    Phase,
    Prefill,
    Product,
    Split,
    Sweeps,
    Tiling,
)
from kogen.schedule.prefill_checker import check
from kogen.schedule.program import Attention, Link, Projection, RankSum, Reduction, Routine, Schedule, Value
from kogen.target.schema import Target

DEFAULT_CHUNK = 2048
MAX_CHUNK = 1 << 16
_THREADS = 256
_PATCH_COUNTS = (1, 2, 4, 8)
_MAX_BATCH = 4
_STAGES = {"nvidia": (3, 2), "amd": (2,)}  # Copies that rest in registers can be only one step ahead.
_WAY_OUT = "read the prompt through the decode kernel"


def plan_prefill(schedule: Schedule, chunk: int | None = None) -> Prefill:
    """`chunk` is the most tokens that one pass reads."""
    chunk = DEFAULT_CHUNK if chunk is None else chunk
    if type(chunk) is not int or not 1 <= chunk <= MAX_CHUNK:
        raise ScheduleError(f"a prefill chunk is a number of tokens from 1 to {MAX_CHUNK:,}, not {chunk!r}")
    caching = [routine for routine, task in schedule.tasks() if isinstance(task, Attention)]
    if not caching:
        raise ScheduleError(f"the model has no attention, so prefill has no KV cache to fill; {_WAY_OUT}")
    if (
        schedule.routes
        or schedule.grid.narrow
        or any(task.sinks for _, task in schedule.tasks() if isinstance(task, Attention))
    ):
        raise ScheduleError(f"prefill takes no experts, sinks or narrow weights; {_WAY_OUT}")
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
        schedule, chunk, _THREADS, tokens, carry, tuple(sent.values()), loops, last_region, last, scratch_bytes
    )
    check(prefill)
    return prefill


def _held_registers(target: Target) -> int:
    """What a thread may keep through a loop: half of its registers. The others are for what passes through."""
    return ceil_div(min(target.compute.registers_per_sm // _THREADS, target.compute.max_registers_per_thread), 2)


def _sum_registers(target: Target) -> int:
    """Of one patch product's sums. A patch takes as many."""
    return PATCH_ROWS * PATCH_ROWS // target.compute.lanes


def _choose_tiling(task: Projection, target: Target) -> Tiling:
    """The most products for each byte that a block copies, and then for each that a warp reads."""
    warps, room = _THREADS // target.compute.lanes, target.compute.shared_bytes_per_block
    copied_rows = _THREADS * LANE_BYTES // (STEP_COLUMNS * ELEMENT_BYTES)  # When each thread makes one copy.
    tilings = (
        Tiling(down, warps // down, tokens, rows, task.matrices, stages)
        for down, tokens, rows, stages in product(_PATCH_COUNTS, _PATCH_COUNTS, _PATCH_COUNTS, _STAGES[target.vendor])
        if down <= warps and tokens * rows * task.matrices * _sum_registers(target) <= _held_registers(target)
    )
    fitting = [
        t for t in tilings if t.shared_bytes <= room and not (t.tokens % copied_rows or t.weight_rows % copied_rows)
    ]
    if not fitting:
        raise ScheduleError(
            f"{task.name} has {task.matrices} matrices, and no tile of them fits in {room:,} bytes of shared memory "
            f"and {_held_registers(target)} registers a thread on {target.name}; {_WAY_OUT}"
        )

    def merit(t: Tiling) -> tuple[float, ...]:
        def reuse(tokens: int, rows: int) -> float:
            return tokens * rows / (tokens + rows)

        return reuse(t.tokens, t.weight_rows), reuse(t.token_patches, t.row_patches * t.matrices), t.stages, -t.tokens

    return max(fitting, key=merit)


def _shape_attention(task: Attention, target: Target) -> tuple[int, int]:
    """A warp's patches of tokens and the slices of a head, such that its queries and sums stay in registers."""
    room = _held_registers(target) // _sum_registers(target) * 3 // 4  # The rest is for scores.
    queries, sums = ceil_div(task.head_dim, PATCH_COLUMNS), ceil_div(task.head_dim, PATCH_ROWS)
    if queries >= room:
        raise ScheduleError(
            f"a head has {task.head_dim} dimensions, and prefill has registers for {(room - 1) * PATCH_COLUMNS} on "
            f"{target.name}; {_WAY_OUT}"
        )
    return 2 if 2 * (queries + sums) <= room else 1, ceil_div(sums, room - queries)


class _Lowering:
    """Turns a routine's tasks into phases. Its buffers follow those that last, as every routine's do."""

    def __init__(
        self, schedule: Schedule, routine: Routine, carry: Buffer, sent: dict[Link, Buffer], names: Names
    ) -> None:
        self._schedule, self._target, self._routine = schedule, schedule.target, routine
        self._carry, self._sent, self._names, self._chunk = carry, sent, names, carry.rows
        self._lanes = schedule.target.compute.lanes
        self._warps = _THREADS // self._lanes
        self._buffers: list[Buffer] = []
        self._values: dict[Value, Buffer] = {}

    def loop(self, ends: bool) -> Loop:
        """If a pass `ends` in the routine's first region, nothing after its last append is ever needed."""
        tasks = list(self._routine.tasks)
        while ends and not isinstance(tasks[-1], Attention):
            tasks.pop()
        phases: list[Phase] = []
        for task in tasks:
            name = f"{self._routine.name}_{task.name}"
            if isinstance(task, Projection):
                phases += self._projection(task, name)
            elif isinstance(task, Attention):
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
                self._values[value] = self._buffer(name, round_up(value.width, LANE_COLUMNS), "f32")
            found[value] = self._values.get(value, self._carry)
        return found

    def _reads(self, formulas: Iterable[Formula]) -> Buffers:
        formulas = list(formulas)
        values = (value for formula in formulas for op in ("received", "kept") for value in formula.attributes(op))
        return self._of(values) | {
            one: self._sent[one.link] for formula in formulas for one in formula.attributes("ranks")
        }

    def _batch(self, formula: Formula, width: int) -> int:
        loads = sum(len(formula.attributes(op)) for op in ("received", "kept", "vector", "lookup"))
        loads += self._schedule.ranks.count * len(formula.attributes("ranks"))
        room = _held_registers(self._target) // (2 * _sum_registers(self._target) * max(1, loads))
        return max(1, min(room, _MAX_BATCH, ceil_div(width, LANE_COLUMNS * self._lanes)))

    def _projection(self, task: Projection, name: str) -> Iterator[Phase]:
        swept = [(sweep.formula, sweep.width) for sweep in task.sweeps]
        swept += [(output.formula, output.value.width) for output in task.outputs if not task.matrices]
        reads = self._reads(formula for formula, _ in swept)
        batches = tuple(self._batch(formula, width) for formula, width in swept)
        split = Split(self._warps * PATCH_ROWS * PATCH_COLUMNS // (LANE_COLUMNS * self._lanes))
        if not task.matrices:
            yield Sweeps(self._names.new(name), split, reads, self._of(task.values), task, None, batches)
            return
        tiling, formulas = _choose_tiling(task, self._target), [output.formula for output in task.outputs]
        pitch, rows = round_up(task.sweeps[-1].width, STEP_COLUMNS), round_up(self._chunk, tiling.tokens)
        operand = self._buffer(f"{name}_operand", pitch, self._schedule.weight_type, rows)
        wanted = dict.fromkeys(reduction for formula in formulas for reduction in formula.attributes("reduction"))
        totals = {reduction: self._buffer(f"{name}_{reduction.name}", 1, "f32") for reduction in wanted}
        yield Sweeps(self._names.new(f"{name}_sweeps"), split, reads, totals, task, operand, batches)
        split = Split(tiling.tokens, groups=sum(map(tiling.strips, task.outputs)))
        reads = {**self._reads(formulas), **totals}
        yield Product(self._names.new(f"{name}_product"), split, reads, self._of(task.values), task, operand, tiling)

    def _heads(self, task: Attention, name: str) -> Heads:
        queries = self._buffer(f"{name}_queries", task.heads * round_up(task.head_dim, self._lanes), "bf16")
        split = Split(self._warps, groups=task.heads + 2 * task.kv_heads)
        return Heads(self._names.new(f"{name}_heads"), split, self._reads(task.formulas), {}, task, queries)

    def _attend(self, heads: Heads, name: str) -> Attend:
        task = heads.task
        patches, slices = _shape_attention(task, self._target)
        split = Split(patches * PATCH_ROWS, task.kv_heads, task.heads // task.kv_heads * slices, self._warps)
        return Attend(self._names.new(name), split, {}, self._of(task.values), task, heads.queries, patches, slices)
