"""The terms that only a projection has."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from kogen.ir.formula import Site, Term
from kogen.ir.prefill import Buffer, PrefillPhase
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.task import Output, Task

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


@dataclass(frozen=True)
class Trailing(Term):
    """The last step of an output, which needs its first argument of earlier tokens too.

    In prefill those are with other blocks. So the projection stores that argument, and a further phase does the rest.
    """

    @classmethod
    @abstractmethod
    def phase(cls, task: Task, name: str, inputs: Sequence[tuple[Output, Buffer]], scope: PrefillScope) -> PrefillPhase:
        """For all of the task's outputs that end in this kind of term, each with the buffer of its argument."""
