"""Lets the phase that makes a value write it as the operand of the products that read it."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from kogen.ir.prefill import STEP_COLUMNS, Buffer
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.task import Task
from kogen.ir.terms import Received
from kogen.ir.values import Value
from kogen.ops.projection.warpgroup_tiling import STRIP_ROWS, WarpgroupTiling, choose_warpgroup_tiling

if TYPE_CHECKING:
    from kogen.ops.projection.task import Projection


def warpgroup_tiling(task: Projection, scope: PrefillScope) -> WarpgroupTiling | None:
    """None if the task has no product, or the portable one."""
    if not task.matrices or not scope.warpgroups:
        return None
    if (groups := task.input_groups) > 1:  # Each must have whole panels and whole strips.
        rows = task.values[0].width // groups * task.matrices
        if task.operand.width % STEP_COLUMNS or rows % STRIP_ROWS:
            return None
    return choose_warpgroup_tiling(task.matrices, bool(task.route), scope.target, scope.chunk)


def with_warpgroups(task: Task, scope: PrefillScope) -> Projection | None:
    """The task, if it is a projection that multiplies with warpgroups. No other plain task streams weights."""
    projection = cast("Projection", task)
    return projection if task.stream and warpgroup_tiling(projection, scope) else None


def bare_operand(task: Projection) -> Value | None:
    """The value that the task multiplies as it is, if its sweeps do nothing else."""
    terms = [step.term for sweep in task.sweeps for step in sweep.formula.steps]
    alone = len(terms) == 1 and not task.operand.reductions
    return terms[0].value if alone and isinstance(terms[0], Received) else None


def result_of(value: Value, scope: PrefillScope) -> Buffer:
    """For a writer that can store panels. It gets them if the value is only ever multiplied as it is."""

    def multiplies(reader: Task) -> bool:
        if not (task := with_warpgroups(reader, scope)) or bare_operand(task) != value:
            return False
        return value not in scope.values_in([output.formula for output in task.outputs])

    readers = scope.readers_of(value)
    whole = value.role == "local" and not value.link and value.width % STEP_COLUMNS == 0
    if whole and readers and all(map(multiplies, readers)):
        scope.give(value, scope.panels(scope.name_of(value), value.width))
    return scope.buffer_of(value)


def rounded_rows(value: Value, scope: PrefillScope) -> Buffer | None:
    """Rows of bf16 for the value, if that is all that its readers would make of it."""
    readers = scope.readers_of(value)
    if value.role != "local" or value.link or not readers or not all(task.only_rounds(value) for task in readers):
        return None
    scope.give(value, scope.buffer(scope.name_of(value), value.width, "bf16", rounded=True))
    return scope.buffer_of(value)
