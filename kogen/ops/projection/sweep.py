"""A pass over a projection's input."""

from __future__ import annotations

from dataclasses import dataclass

from kogen.ir.formula import Formula
from kogen.ir.geometry import ceil_div
from kogen.ops.projection.terms import Reduction


@dataclass(frozen=True)
class Sweep:
    """One pass of a block over `width` columns, `chunk_stages` stages of them and `poll_rows` rows at a time.

    The formula has a result for each reduction and, if `operand`, a last one that the matrices multiply. Of
    an operand for each expert, it takes those of `together` experts at a time. If the input has several `groups` of
    `width`, each is the operand of an equal part of the tiles.
    """

    width: int
    stages: int
    chunk_stages: int
    reductions: tuple[Reduction, ...]
    operand: bool
    formula: Formula
    poll_rows: int
    together: int = 1
    groups: int = 1

    @property
    def columns(self) -> int:
        """Of all groups."""
        return self.width * self.groups

    @property
    def chunks(self) -> int:
        return ceil_div(self.stages, self.chunk_stages)
