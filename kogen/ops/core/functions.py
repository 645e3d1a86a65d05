"""The DSL's element-wise functions, and its ways to name a weight."""

from __future__ import annotations

from dataclasses import replace

from kogen.ir.weights import Pattern
from kogen.ops.core.tensor import (
    Operand,
    Parameter,
    Tensor,
    elementwise,
    make,
    names_of,
    natural,
    node_of,
    plain,
    positive,
    refuse,
    vector_node,
    weight_of,
)
from kogen.ops.core.vectors import Scalar


def exp(x: Tensor) -> Tensor:
    return elementwise("exp", x)


def log(x: Tensor) -> Tensor:
    return elementwise("log", x)


def sqrt(x: Tensor) -> Tensor:
    return elementwise("sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    return elementwise("rsqrt", x)


def tanh(x: Tensor) -> Tensor:
    return elementwise("tanh", x)


def erf(x: Tensor) -> Tensor:
    return elementwise("erf", x)


def sigmoid(x: Tensor) -> Tensor:
    return elementwise("sigmoid", x)


def maximum(a: Operand, b: Operand) -> Tensor:
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return elementwise("minimum", a, b)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is not zero, else `b`. Comparisons give 1 or 0."""
    return elementwise("where", condition, a, b)


def tied(*weights: Parameter) -> Parameter:
    """One tensor under several names. The checkpoint may hold any of them; those it holds must be equal."""
    names = [name for weight in weights for name in names_of(plain(weight, "tied"))]
    if any(weight._model_lanes for weight in weights):
        refuse("tie the weights first, and then give them to `own`")
    return Parameter(*names)


def vector(weight: Parameter, like: Tensor, zeroed: tuple[int, int, int] | None = None) -> Tensor:
    """A weight as long as the last axis of `like`, as a tensor: `1 + kg.vector(w.weight, like=x)`.

    With `zeroed=(period, first, count)`, of every `period` elements the `count` from `first` on are zero.
    """
    node = vector_node(weight, node_of(like, "vector"), "bias")
    if zeroed is None:
        return Tensor(node)
    period, first, count = (natural(number, "each of zeroed") for number in zeroed)
    if first + count > positive(period, "the period of zeroed"):
        refuse(f"a period of {period} elements has no {count} from element {first} on")
    return Tensor(replace(node, weight=replace(node.own_weight, zeroed=Pattern(period, first, count))))


def scalar(weight: Parameter, index: int = 0, count: int = 1) -> Tensor:
    """Element `index` of a weight that has `count`, as one number a row."""
    whole = weight_of(plain(weight, "scalar"), (positive(count, "count"),), "gain")
    if natural(index, "index") >= count:
        refuse(f"a weight of {count} elements has no element {index}")
    return make(Scalar(), (), 0, weight=whole.piece(int(index), 1))
