"""The terms that only a projection has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kogen.ir.formula import Site, Term

_TEMPLATE = "ops/projection/terms.j2"


@dataclass(frozen=True)
class Dot(Term):
    """The product of the operand with one of the task's matrices."""

    matrix: int

    kind, template, sites = "dot", _TEMPLATE, (Site.OUTPUT, Site.PREFILL_ROW)

    def text(self, arguments: Sequence[str]) -> str:
        return f"dot{self.matrix}"


@dataclass(frozen=True)
class Reduction(Term):
    """The result of a sweep, by the `rule` of an operator that works on whole rows."""

    name: str
    rule: str

    kind, template, sites = "reduction", _TEMPLATE, (Site.SWEEP, Site.OUTPUT, Site.PREFILL_ROW)

    def text(self, arguments: Sequence[str]) -> str:
        return self.name
