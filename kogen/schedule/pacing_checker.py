"""Checks that no block can run so far ahead that it rewrites a slot which another still reads.

A slot is rewritten two layers on. Its readers are done by then only if no task can run ahead of the carry, the layer's
result follows from every task, and some task reads a whole vector.
"""

from __future__ import annotations

from collections.abc import Iterator

from kogen.schedule.program import Routine
from kogen.schedule.tasks import LatentAttention, Projection, Route, Select, Task, awaited, gathers
from kogen.schedule.values import Value


def pacing_faults(routine: Routine, blocks: int) -> Iterator[str]:
    paced: set[Value] = set()
    whole = False
    for task in routine.tasks:
        if any(value.role == "carry_in" or value in paced for value in _inputs(task, routine)):
            paced.update(task.values)
            whole |= bool(_swept(task))
        else:
            yield f"{task.name}: it waits for nothing of this layer, so it can reuse a slot that is still being read"
    if not whole:
        yield "no task waits for a whole vector, so a block can reuse a slot that is still being read"
    read = {value for task in routine.tasks for value in _inputs(task, routine)}
    for task in routine.tasks[:-1]:
        if not read.intersection(task.values):
            yield f"{task.name}: nothing waits for it, so its inputs can be reused while it reads them"
    if any(map(_reads_parts, routine.tasks)):
        yield from _partial_read_faults(routine, blocks)


def _inputs(task: Task, routine: Routine) -> list[Value]:
    """The values of its own region that it waits for, here or in other ranks."""
    links = {one.link for formula in task.formulas for one in formula.attributes("ranks") if not one.delay}
    sent = [value for other in routine.tasks for value in other.values if value.link in links]
    routed = [task.route.value] if isinstance(task, Projection) and task.route else []
    return awaited(task) + [value for formula in task.formulas for value in formula.attributes("kept")] + sent + routed


def _swept(task: Task) -> list[Value]:
    sweeps = task.sweeps if isinstance(task, Projection) else ()
    return [value for sweep in sweeps if sweep.groups == 1 for value in sweep.formula.attributes("received")]


def _reads_parts(task: Task) -> bool:
    grouped = isinstance(task, Projection) and any(sweep.groups > 1 for sweep in task.sweeps)
    return grouped or bool(gathers(task)) or isinstance(task, LatentAttention | Select)


def _partial_read_faults(routine: Routine, blocks: int) -> Iterator[str]:
    """Then the result need not follow from every block's work. So every block must write some of it, and only after
    all of the carry has been read: a block that leaves a layer knows that all have left the one before."""
    after_carry: set[Value] = set()
    for task in routine.tasks:
        always = set(_inputs(task, routine))
        if isinstance(task, LatentAttention):  # Most steps make no summary, and may need no choice.
            formulas = task.parts["query"] + task.parts["entry"]
            always = {value for formula in formulas for value in formula.attributes("received")}
        if always & after_carry or any(value.role == "carry_in" for value in _swept(task)):
            after_carry.update(task.values)
    last = routine.tasks[-1]
    if isinstance(last, Route) or not after_carry.issuperset(last.values):
        yield "its result waits for no pass over the whole carry, so a block can reuse a slot that is still being read"
    if not isinstance(last, Projection) or last.tiles < blocks:
        yield "a block with no tile of the result can fall behind, and read a slot that has been reused"
