"""The prefill kernels of a projection whose input has groups of any size, each with a matrix of its own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil

from kogen.ir.library import Library
from kogen.ir.prefill import STEP_COLUMNS, Accesses, Buffer, PhaseCode, PrefillPhase
from kogen.ir.values import Value
from kogen.ops.projection.phases import LIBRARIES, Product

_TEMPLATE = "ops/projection/grouped_phases.j2"
_GROUPS = Library(15, "ops/projection/prefill_groups.j2")


@dataclass(frozen=True)
class GroupOperands(PrefillPhase):
    """Each group of `columns` of the stored `source` becomes an operand of its own, one below the other."""

    source: Value
    columns: int
    operands: Buffer
    batch: int

    def other_accesses(self) -> Accesses:
        return Accesses((), [self.operands])

    def faults(self, chunk: int) -> Iterable[str]:
        pitch = ceil(self.columns / STEP_COLUMNS) * STEP_COLUMNS
        return self.size_faults(self.operands, chunk * self.source.width // self.columns, pitch)

    def facts(self, lanes: int) -> Iterable[str]:
        return [f"template=group_operands groups={self.split.groups} block_tokens={self.split.tokens}"]

    def equations(self) -> list[str]:
        return [f"operand = {self.source.name}"]

    def code(self, lanes: int) -> PhaseCode:
        return PhaseCode(_TEMPLATE, "operands", {"phase": self}, [*LIBRARIES, _GROUPS])


@dataclass(frozen=True)
class GroupedProduct(Product):
    """Each group has strips of its own."""

    def faults(self, chunk: int) -> Iterable[str]:
        groups, tokens = self.task.input_groups, self.tiling.tokens
        if self.operand.rows % (groups * tokens):
            yield f"{self.name} copies {tokens} rows at a time of {groups} operands with {self.operand.rows} in all"
        if self.split.groups // groups * self.tiling.strip_rows * groups < self.task.values[0].width:
            yield f"{self.name} has too few strips for each of its {groups} groups"

    def facts(self, lanes: int) -> Iterable[str]:
        return [*super().facts(lanes), f"input_groups={self.task.input_groups}"]

    def code(self, lanes: int) -> PhaseCode:
        plain, groups = super().code(lanes), self.task.input_groups
        width, strips = self.task.values[0].width // groups, self.split.groups // groups
        view = plain.view | {
            "group": {"width": width, "strips": strips, "rows": self.operand.rows // groups},
            "whole_strips": width == strips * self.tiling.strip_rows,
        }
        return plain._replace(view=view, libraries=[*plain.libraries, _GROUPS])
