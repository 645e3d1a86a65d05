"""Weights that element-wise work takes: a vector, an expert's vector, or one number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.ir.formula import Site, Term
from kogen.ir.geometry import stored_bytes
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.memory import vector_bytes
from kogen.ir.scope import Scope
from kogen.ir.terms import VectorLoad
from kogen.ir.values import Packed
from kogen.ops.projection.lowering import Fused

_TEMPLATE = "ops/core/terms.j2"


@dataclass(frozen=True)
class ExpertVector(Term):
    """That of the expert whose tile is being finished."""

    packed: Packed

    kind, template, sites, reads_route = "expert_vector", _TEMPLATE, (Site.OUTPUT, Site.PREFILL_ROW), True
    loads_ahead = True

    @property
    def pitch(self) -> int:
        """The floats from one expert's to the next."""
        return vector_bytes(self.packed.first) // 4

    def text(self, arguments: Sequence[str]) -> str:
        return f"{self.packed.name}[expert]"

    def weight_bytes(self, experts: float) -> float:
        return stored_bytes(self.packed.first) * experts


@dataclass(frozen=True)
class MixedVector(ExpertVector):
    """The weighted sum of the vectors of a row's `chosen` experts."""

    chosen: int

    kind = "mixed_vector"

    def text(self, arguments: Sequence[str]) -> str:
        return f"mixed({self.packed.name})"

    @property
    def loads(self) -> int:
        return self.chosen


@dataclass(frozen=True)
class Vector(Fused):
    """That of an expert has the route as its input."""

    name, leaf = "vector", True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        if not node.own_weight.experts:
            return np.stack([np.broadcast_to(vector, run.shape(node)[1:]) for vector in run.weights(node)])
        _, weights = np.split(inputs[0], 2, axis=-1)
        each = np.empty((*weights.shape, node.width), np.float32)
        for picks, vector in run.expert_weights(node, inputs[0]):
            each[picks] = vector
        return each if node.choices else (each * weights[..., None]).sum(axis=2)

    def axis_inputs(self, node: Node) -> Sequence[Node]:
        return ()

    def term(self, node: Node, scope: Scope) -> Term:
        packed = scope.pack_weight(node)
        if not node.own_weight.experts:
            return VectorLoad(packed)
        return ExpertVector(packed) if node.choices else MixedVector(packed, node.inputs[0].width // 2)


@dataclass(frozen=True)
class ScalarLoad(Term):
    packed: Packed

    kind, template, sites = "scalar", _TEMPLATE, frozenset(Site)
    loads_ahead = True

    def text(self, arguments: Sequence[str]) -> str:
        return self.packed.name


@dataclass(frozen=True)
class Scalar(Fused):
    name, leaf = "scalar", True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return np.stack(run.weights(node))[:, None]

    def term(self, node: Node, scope: Scope) -> Term:
        return ScalarLoad(scope.pack_weight(node))
