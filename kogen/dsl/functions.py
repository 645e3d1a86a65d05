"""The norms and activations that are composed from other operators."""

from __future__ import annotations

import math

from kogen.ops.core.functions import erf, exp, log, maximum, rsqrt, sigmoid, tanh, where
from kogen.ops.core.tensor import Parameter, Tensor, node_of
from kogen.ops.reduction.op import row_max, row_sum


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


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Bends `x` so that it stays within plus and minus `cap`, if there is one."""
    return x if cap is None else tanh(x * (1 / cap)) * cap


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)). Far below zero, the sum would lose what exp(x) has."""
    small = exp(-abs(x))
    return maximum(x, 0.0) + where(small < 3e-4, small, log(1.0 + small))
