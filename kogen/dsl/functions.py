"""Element-wise functions and row reductions, and the norms and activations composed from them."""

from __future__ import annotations

import math

from kogen.dsl.tensor import Operand, Parameter, Tensor, elementwise, make, node_of, refuse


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


def _reduce(op: str, x: Tensor) -> Tensor:
    node = node_of(x, f"row_{op}")
    if not node.width:
        refuse(f"row_{op} of {node.shape}: it is already one number a row")
    return make(op, (node,), 0, node.heads)


def row_sum(x: Tensor) -> Tensor:
    """The sum along the last axis. It broadcasts back in element-wise work."""
    return _reduce("sum", x)


def row_max(x: Tensor) -> Tensor:
    return _reduce("max", x)


def row_mean(x: Tensor) -> Tensor:
    return row_sum(x) * (1 / x.width)


def softmax(x: Tensor) -> Tensor:
    raised = exp(x - row_max(x))
    return raised / row_sum(raised)


def rms_norm(x: Tensor, gain: Parameter | Tensor | None, eps: float) -> Tensor:
    node_of(x, "rms_norm")
    scaled = x * rsqrt(row_mean(x * x) + eps)
    return scaled if gain is None else scaled * gain


def layer_norm(x: Tensor, gain: Parameter | Tensor | None, bias: Parameter | Tensor | None, eps: float) -> Tensor:
    scaled = rms_norm(x - row_mean(x), gain, eps)
    return scaled if bias is None else scaled + bias


def relu(x: Tensor) -> Tensor:
    return maximum(x, 0.0)


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """The exact GELU, or its tanh approximation."""
    if approximate:
        return 0.5 * x * (1.0 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1.0 + erf(x * math.sqrt(0.5)))


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)). Far below zero, the sum would lose what exp(x) has."""
    small = exp(-abs(x))
    return maximum(x, 0.0) + where(small < 3e-4, small, log(1.0 + small))
