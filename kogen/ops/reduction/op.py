"""A reduction along the last axis. Over a whole row it is a sweep of a projection, and over a head a warp does it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from kogen.ir.formula import Site, Term
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Kind
from kogen.ir.scope import Scope
from kogen.ir.weights import UNLISTED
from kogen.ops.core.tensor import Tensor, make, node_of, refuse
from kogen.ops.projection.lowering import Fused


def row_sum(x: Tensor) -> Tensor:
    """The sum along the last axis. It broadcasts back in element-wise work."""
    return _reduce("sum", x)


def row_max(x: Tensor) -> Tensor:
    return _reduce("max", x)


def _reduce(rule: Literal["sum", "max"], x: Tensor) -> Tensor:
    node = node_of(x, f"row_{rule}")
    if not node.width:
        refuse(f"row_{rule} of {node.shape}: it is already one number a row")
    return make(Reduce(rule), (node,), 0, node.heads)


@dataclass(frozen=True)
class WarpReduction(Term):
    rule: str

    macro, template, sites = "reduce", "ops/reduction/terms.j2", (Site.HEAD, Site.PREFILL_HEAD)

    @property
    def kind(self) -> str:
        return self.rule


@dataclass(frozen=True)
class Reduce(Fused):
    rule: Literal["sum", "max"] = field(metadata=UNLISTED)  # The equations give it.

    kind = Kind.ROW

    @property
    def name(self) -> str:
        return self.rule

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return (np.sum if self.rule == "sum" else np.max)(inputs[0], axis=-1, keepdims=True)

    def term(self, node: Node, scope: Scope) -> Term:
        return WarpReduction(self.rule)
