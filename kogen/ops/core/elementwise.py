"""Work on single elements, and the numbers that it takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kogen.ir.formula import Constant, Infix, Site, Term
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import TANH_BENDS, Array, Bound
from kogen.ir.scope import Scope
from kogen.ir.weights import UNLISTED
from kogen.ops.projection.lowering import Fused

_MEANINGS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "greater": np.greater,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_SMALLEST_BOUND = 1e-3  # One below this guards a division, or is that of a ReLU.


@dataclass(frozen=True)
class Call(Term):
    """Of a function in templates/ops/core/functions.j2."""

    function: str

    macro, template, sites = "function", "ops/core/terms.j2", frozenset(Site)

    @property
    def kind(self) -> str:
        return self.function


@dataclass(frozen=True)
class Elementwise(Fused):
    function: str = field(metadata=UNLISTED)  # The equations give it.

    elementwise = True

    @property
    def name(self) -> str:
        return self.function

    @property
    def multiplies(self) -> bool:
        return self.function == "mul"

    @property
    def adds(self) -> bool:
        return self.function == "add"

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return _MEANINGS[self.function](*inputs)

    def bounds(self, node: Node, values: Mapping[Node, Array]) -> Iterable[Bound]:
        """The clamp `minimum(x, c)` or `maximum(x, c)`, or the soft cap `c * tanh(x)`."""
        if self.function not in ("minimum", "maximum", "mul"):
            return
        for constant, other in (node.inputs, node.inputs[::-1]):
            if (value := abs(constant.op.literal or 0)) <= _SMALLEST_BOUND:
                continue
            if not self.multiplies:
                yield Bound(value, bool((values[node] != values[other]).any()))
            elif other.op == Elementwise("tanh"):
                yield Bound(value, bool((np.abs(values[other.inputs[0]]) > TANH_BENDS).any()))

    def term(self, node: Node, scope: Scope) -> Term:
        return Infix(_SIGNS[self.function]) if self.function in _SIGNS else Call(self.function)


@dataclass(frozen=True)
class Number(Fused):
    value: float

    name = "constant"

    @property
    def literal(self) -> float:
        return self.value

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return self.value

    def term(self, node: Node, scope: Scope) -> Term:
        return Constant(self.value)


def times_one(node: Node) -> Node:
    """An equal node that a map computes, so that each of its elements has an owner."""
    one = Node(Number(1.0), (), 0, where=node.where)
    return Node(Elementwise("mul"), (node, one), node.width, node.heads, where=node.where)
