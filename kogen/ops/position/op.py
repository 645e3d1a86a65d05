"""A token's position and a layer's number, as numbers for element-wise work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.ir.formula import Site, Term
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Onset, Op
from kogen.ir.scope import Scope
from kogen.ops.core.recording import recording
from kogen.ops.core.tensor import Tensor, make, node_of, positive, refuse
from kogen.ops.projection.lowering import Fused


def position(like: Tensor, every: int = 1) -> Tensor:
    """The position from 0, divided by `every` and rounded down, as one number for each row or head of `like`."""
    return make(Position(positive(every, "every")), (), 0, node_of(like, "position").heads)


@dataclass(frozen=True)
class Position(Fused):
    every: int

    name, leaf, exact = "position", True, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        shape = (*run.shape(node)[:-1], 1)
        steps = (np.arange(len(run.token_ids)) // self.every).astype(np.float32)
        return np.broadcast_to(steps.reshape(-1, *[1] * (len(shape) - 2)), shape)

    def onsets(self, node: Node) -> Iterable[Onset]:
        return [Onset("the position's step", self.every)] if self.every > 1 else []

    def term(self, node: Node, scope: Scope) -> Term:
        return PositionTerm(self.every)


@dataclass(frozen=True)
class PositionTerm(Term):
    every: int

    kind, template, sites = "position", "ops/position/terms.j2", frozenset(Site)

    def text(self, arguments: Sequence[str]) -> str:
        return f"floor(position / {self.every})" if self.every > 1 else "position"


def layer_number() -> Tensor:
    """From 0. Layers that differ only in what they compute from it share their code, unlike with a Python number."""
    record = recording.get(None)
    if not (record and record.regions) or record.last:
        refuse("layer_number belongs inside kg.layers")
    return make(LayerNumber(len(record.regions) - 1), (), 0)


@dataclass(frozen=True)
class LayerNumber(Fused):
    number: int

    name, leaf, exact = "layer_number", True, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return float(self.number)

    def common_form(self) -> Op:
        return LayerNumber(0)

    def term(self, node: Node, scope: Scope) -> Term:
        return LayerTerm(of_draft=bool(scope.context.prefix))


@dataclass(frozen=True)
class LayerTerm(Term):
    of_draft: bool

    kind, template, sites = "layer_number", "ops/position/terms.j2", frozenset(Site)

    def text(self, arguments: Sequence[str]) -> str:
        return "layer"
