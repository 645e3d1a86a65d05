"""Checks that no block can run so far ahead that it rewrites a buffer which another still reads.

A buffer is rewritten two layers on. Its readers are done by then only if no task can run ahead of the residual, the
layer's result follows from every task, and some task reads a whole vector.
"""

from __future__ import annotations

from collections.abc import Iterator

from kogen.ir.formula import find_terms
from kogen.ir.schedule import Routine
from kogen.ir.task import Task, awaited
from kogen.ir.terms import AllReduced, Kept
from kogen.ir.values import Value


def pacing_faults(routine: Routine, blocks: int) -> Iterator[str]:
    paced: set[Value] = set()
    whole = False
    for task in routine.tasks:
        if any(value.role == "residual_in" or value in paced for value in _inputs(task, routine)):
            paced.update(task.values)
            whole |= bool(task.reads.whole)
        else:
            yield f"{task.name}: it waits for nothing of this layer, so it can reuse a buffer that is still being read"
    if not whole:
        yield "no task waits for a whole vector, so a block can reuse a buffer that is still being read"
    read = {value for task in routine.tasks for value in _inputs(task, routine)}
    for task in routine.tasks[:-1]:
        if not read.intersection(task.values):
            yield f"{task.name}: nothing waits for it, so its inputs can be reused while it reads them"
    if any(task.reads.in_parts for task in routine.tasks):
        yield from _partial_read_faults(routine, blocks)


def _inputs(task: Task, routine: Routine) -> list[Value]:
    """The values of its own region that it waits for, here or in other ranks."""
    links = {term.link for term in find_terms(task.formulas, AllReduced) if not term.delay}
    sent = [value for other in routine.tasks for value in other.values if value.link in links]
    routed = [task.stream.route.value] if task.stream and task.stream.route else []
    return awaited(task) + [term.value for term in find_terms(task.formulas, Kept)] + sent + routed


def _partial_read_faults(routine: Routine, blocks: int) -> Iterator[str]:
    """Then the result need not follow from every block's work. So every block must write some of it, and only after
    all of the residual has been read: a block that leaves a layer knows that all have left the one before."""
    after_residual: set[Value] = set()
    for task in routine.tasks:
        always = set(_inputs(task, routine)).difference(task.reads.seldom)
        if always & after_residual or any(value.role == "residual_in" for value in task.reads.whole):
            after_residual.update(task.values)
    last = routine.tasks[-1]
    if last.router or not after_residual.issuperset(last.values):
        yield "its result waits for no pass over the whole residual, so a block can reuse a buffer that is still read"
    if last.writes.tiles < blocks:
        yield "a block with no tile of the result can fall behind, and read a buffer that has been reused"
