"""What an MTP layer reads of the model that it drafts for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from kogen.errors import ModelError
from kogen.ir.formula import Term
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Given, Surroundings
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.state import History, State
from kogen.ir.terms import GatherTerm
from kogen.ops.core.gather import Gather
from kogen.ops.core.tensor import Tensor, make, positive


def recalled(width: int) -> Tensor:
    """In a model's `mtp`, before its layers: what the model's own last layer gave for the token before this one.

    There, a token has the position of the one before it, and the first token is left out.
    """
    return make(Recalled(), (), positive(width, "width"))


@dataclass(frozen=True)
class Recalled(Gather):
    name = "recalled"

    @property
    def given(self) -> Given:
        return "recalled"

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> NoReturn:
        raise LookupError("what an MTP layer recalls has no meaning of its own, and must be among the known nodes")

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        return None if around.part == "prologue" else ModelError(f"{node.where}: kg.recalled belongs before kg.layers")

    def term(self, node: Node, scope: Scope) -> Term:
        return RecalledTerm(node.width, (), scope.context.recall)


@dataclass(frozen=True)
class RecalledTerm(GatherTerm):
    history: History | None

    kind, template = "recalled", "ops/recalled/terms.j2"

    def text(self, arguments: Sequence[str]) -> str:
        return self.kind

    @property
    def states(self) -> Sequence[State]:
        return (self.history,) if self.history else ()

    @property
    def by_element(self) -> bool:
        """It only reads its state, which the model's own pass has written."""
        return True

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        last = next((one.result for one in schedule.routines if schedule.layers in one.regions), None)
        if not (self.history and last and (last.recall, last.width) == (self.history, self.width)):
            yield "the draft recalls what no layer stores, or what another block does"
