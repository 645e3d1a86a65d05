"""Plans prefill from a model's plain tasks, which share a decode schedule's weights, RoPE tables and KV cache."""

from __future__ import annotations

from collections.abc import Iterator

from kogen.errors import ScheduleError
from kogen.ir.geometry import ALIGNMENT, round_up
from kogen.ir.memory import Names
from kogen.ir.prefill import LANE_COLUMNS, PREFILL_THREADS, WAY_OUT, Buffer, Loop, Prefill, PrefillPhase
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.task import all_states
from kogen.ir.values import Link
from kogen.schedule.check.prefill import check
from kogen.schedule.prefill_listing import listing

DEFAULT_CHUNK = 2048
MAX_CHUNK = 1 << 16


def plan_prefill(schedule: Schedule, chunk: int | None = None) -> Prefill:
    """`chunk` is the most tokens that one pass reads."""
    chunk = DEFAULT_CHUNK if chunk is None else chunk
    if type(chunk) is not int or not 1 <= chunk <= MAX_CHUNK:
        raise ScheduleError(f"a prefill chunk is a number of tokens from 1 to {MAX_CHUNK:,}, not {chunk!r}")
    schedule = schedule.plain(schedule) if schedule.plain else schedule
    if obstacle := next(_obstacles(schedule), None):
        raise ScheduleError(f"prefill does not take {obstacle}; {WAY_OUT}")
    caching = [routine for routine, task in schedule.tasks() if all_states(task)]
    if not caching:
        raise ScheduleError(f"the model has no attention, so prefill has no KV cache to fill; {WAY_OUT}")
    last_region = max(routine.regions[-1] for routine in caching)

    tokens = Buffer("tokens", 0, chunk, 1, "i32")
    width = schedule.routines[0].result.width
    residual = Buffer("residual", round_up(tokens.end, ALIGNMENT), chunk, round_up(width, LANE_COLUMNS), "f32")
    names = Names(tokens.name, residual.name)
    sent = _sent_buffers(schedule, residual, names)
    loops = tuple(
        _loop(routine, PrefillScope(schedule, routine, residual, sent, names), ends=routine.regions[0] == last_region)
        for routine in schedule.routines
        if routine.regions[0] <= last_region
    )
    final = next(loop for loop in loops if last_region in loop.routine.regions)
    prefill = Prefill(
        schedule=schedule,
        chunk=chunk,
        threads=PREFILL_THREADS,
        tokens=tokens,
        residual=residual,
        sent=tuple(sent.values()),
        loops=loops,
        last_region=last_region,
        last=next(phase for phase in reversed(final.phases) if phase.fills_state),
        scratch_bytes=max(buffer.end for loop in loops for buffer in (residual, *sent.values(), *loop.buffers)),
        printer=listing,
    )
    check(prefill)
    return prefill


def _obstacles(schedule: Schedule) -> Iterator[str]:
    """No pass reaches the epilogue, so that counts only if it keeps something."""
    for routine, task in schedule.tasks():
        if routine is schedule.routines[-1] and not all_states(task):
            continue
        found = list(task.prefill_obstacles())
        if any(value.recall for value in task.values):
            found.append("a result that is kept for an MTP layer")
        yield from (f"{what}, in {task.name} of {routine.name}" for what in found)


def _sent_buffers(schedule: Schedule, residual: Buffer, names: Names) -> dict[Link, Buffer]:
    """One for each link of the layers. Other ranks read them."""
    sent: dict[Link, Buffer] = {}
    end = residual.end
    for value in (value for _, task in schedule.tasks() for value in task.values):
        if (link := value.link) and link.period and link not in sent:
            name, pitch = names.new(f"sent_{link.name}"), round_up(value.width, LANE_COLUMNS)
            sent[link] = Buffer(name, round_up(end, ALIGNMENT), residual.rows, pitch, "f32", link.buffers)
            end = sent[link].end
    return sent


def _loop(routine: Routine, scope: PrefillScope, ends: bool) -> Loop:
    """If a pass `ends` in the routine's first region, nothing after its last write to the cache is ever needed."""
    tasks = list(routine.tasks)
    while ends and not all_states(tasks[-1]):
        tasks.pop()
    phases: list[PrefillPhase] = []
    for task in tasks:
        phases += task.prefill(f"{routine.name}_{task.name}", scope, only_state=ends and task is tasks[-1])
    return Loop(routine, tuple(phases), tuple(scope.buffers))
