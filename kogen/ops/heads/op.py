"""The view of a vector as heads, the sinks of attention, and the base of the operators that take heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from kogen.ir.formula import Term
from kogen.ir.graph import Node, ordered
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Kind, Op
from kogen.ir.scope import Scope
from kogen.ir.terms import Received
from kogen.ir.weights import Share
from kogen.ops.core.tensor import Parameter, Tensor, flat, make, plain, positive, refuse, weight_of
from kogen.ops.projection.lowering import Fused


def heads(x: Tensor, head_dim: int) -> Tensor:
    """View a vector as heads of `head_dim`. Norms and reductions then work on each head."""
    source = flat(x, "heads")
    head_dim = positive(head_dim, "head_dim")
    if source.width % head_dim:
        refuse(f"a width of {source.width} is not a whole number of heads of {head_dim}")
    return make(Heads(), (source,), head_dim, source.width // head_dim)


def scale_of(scale: float | None, head_dim: int) -> float:
    if scale is not None and not (isinstance(scale, Real) and abs(scale) < 1e30):
        refuse(f"scale must be a number of size below 1e30, not {scale!r}")
    return float(head_dim**-0.5 if scale is None else scale)


def sinks_of(sinks: Parameter | None, count: int) -> tuple[Node, ...]:
    if sinks is None:
        return ()
    return (make(Sinks(), (), 1, count, weight_of(plain(sinks, "attention"), (count,), "bias")).node,)


@dataclass(frozen=True)
class Heads(Fused):
    name, leaf = "heads", True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return inputs[0].reshape(run.shape(node))

    def term(self, node: Node, scope: Scope) -> Term:
        return Received(scope.values[node.inputs[0]])


@dataclass(frozen=True)
class HeadNumbers(Fused):
    """A weight with one number for each head."""

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return np.broadcast_to(np.stack(run.weights(node))[:, None, :, None], (*run.shape(node)[:-1], 1))

    def shard(self, node: Node, share: Share | None, input_share: Share | None, port: int) -> Node:
        return replace(node, heads=share.size, weight=replace(node.own_weight, row_share=share)) if share else node


@dataclass(frozen=True)
class Sinks(HeadNumbers):
    """A score for each head, which attention's task reads itself."""

    name = "sinks"


@dataclass(frozen=True)
class OnHeads(Op):
    """An operator with a task of its own, whose warps each make a head from the vectors that were split into heads."""

    kind = Kind.TASK

    def stored_inputs(self, node: Node) -> Sequence[Node]:
        under = ordered(node.inputs, lambda source: isinstance(source.op, Heads))
        return [source.inputs[0] for source in under if isinstance(source.op, Heads)]
