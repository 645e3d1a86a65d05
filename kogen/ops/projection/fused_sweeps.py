"""Moves a projection's sweep, such as that of an RMSNorm, into the epilogue of the product that makes its input."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kogen.ir.formula import Constant, Infix
from kogen.ir.geometry import ceil_div
from kogen.ir.prefill import Buffer, Buffers
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.task import Task
from kogen.ir.terms import Received, VectorLoad
from kogen.ops.projection.operands import bare_operand, warpgroup_tiling, with_warpgroups
from kogen.ops.projection.sweep import Sweep
from kogen.ops.projection.terms import Trailing
from kogen.ops.projection.warpgroup_tiling import STRIP_ROWS

if TYPE_CHECKING:
    from kogen.ops.projection.task import Projection


@dataclass(frozen=True)
class FusedSweep:
    """Each strip leaves a partial result in `totals`. With `layers`, it is for the next of that many layers."""

    sweep: Sweep
    reads: Buffers
    operand: Buffer
    totals: Buffers
    layers: int


def work_of(task: Projection) -> Hashable:
    """Tasks with equal work can share an operand."""
    return tuple((sweep.formula, sweep.reductions, sweep.columns) for sweep in task.sweeps)


def fused_reader(task: Task, scope: PrefillScope) -> Projection | None:
    """The first task whose sweep can run in this one's epilogue. It may be of the next layer, if that is alike."""
    writer, regions = with_warpgroups(task, scope), scope.routine.regions
    if not writer or writer.route or writer.matrices > 1 or len(writer.outputs) > 1:
        return None
    (output,) = writer.outputs
    repeats = len(regions) > 1 and regions[-1] - regions[0] == len(regions) - 1
    if output.value.link or any(isinstance(term, Trailing) for term in output.formula.terms):
        return None
    for reader in filter(None, (with_warpgroups(other, scope) for other in scope.routine.tasks)):
        terms, others = reader.operand.formula.terms, reader.sweeps[:-1]
        if others or bare_operand(reader) or work_of(reader) == work_of(writer):
            continue
        if all(isinstance(term, Received | VectorLoad | Constant | Infix) for term in terms):
            values = scope.values_in([reader.operand.formula])
            follows = repeats and output.value.role == "residual_out" and [x.role for x in values] == ["residual_in"]
            if follows or values == [output.value]:
                return reader
    return None


def share_operand(task: Projection, name: str, scope: PrefillScope, fused: bool) -> tuple[Buffer, Buffers]:
    """New buffers for what the task's sweeps make, which later tasks find in the scope."""
    assert warpgroup_tiling(task, scope)
    operand, parts = scope.panels(f"{name}_operand", task.operand.columns), ceil_div(task.operand.columns, STRIP_ROWS)
    reductions = [term for sweep in task.sweeps for term in sweep.reductions]
    totals: Buffers = {term: scope.buffer(f"{name}_{term.name}", parts if fused else 1, "f32") for term in reductions}
    scope.operands[work_of(task)] = operand, totals
    return operand, totals


def fuse_sweep(writer: Projection, scope: PrefillScope) -> FusedSweep | None:
    if not (reader := fused_reader(writer, scope)):
        return None
    name = f"{scope.routine.name}_{reader.name}"
    operand, totals = scope.operands.get(work_of(reader)) or share_operand(reader, name, scope, fused=True)
    layers = len(scope.routine.regions) if writer.values[0].role == "residual_out" else 0
    return FusedSweep(reader.operand, scope.reads([reader.operand.formula]), operand, totals, layers)
