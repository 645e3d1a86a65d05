"""What the families with recurrent layers share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Literal

from pydantic import Field

import kogen.dsl as kg
from kogen.ops.convolution.op import MAX_TAPS
from kogen.ops.recurrence.op import MAX_HEAD

Taps = Annotated[int, Field(ge=2, le=MAX_TAPS)]
StateSize = Annotated[int, Field(gt=0, le=MAX_HEAD)]
HybridLayers = list[Literal["linear_attention", "full_attention"]]
_L2_EPS = 1e-6


def convolved(parts: Sequence[kg.Tensor], module: kg.Parameter, taps: int, bias: bool = False) -> list[kg.Tensor]:
    """One convolution has the channels of all `parts`, one after the other."""
    *firsts, count = accumulate((x.width for x in parts), initial=0)
    pairs = zip(parts, firsts, strict=True)
    return [kg.convolution(x, module.weight, taps, module.bias if bias else None, (first, count)) for x, first in pairs]


def delta_rule(q: kg.Tensor, k: kg.Tensor, v: kg.Tensor, log_decay: kg.Tensor, beta: kg.Tensor) -> kg.Tensor:
    """With queries and keys of length 1, and the result in heads again."""
    q, k = (x * kg.rsqrt(kg.row_sum(x * x) + _L2_EPS) for x in (q, k))
    return kg.heads(kg.recurrence(q * q.width**-0.5, k, v, log_decay, kg.heads(kg.sigmoid(beta), 1)), v.width)


def check_groups(config: kg.Config, key: str, groups: int, heads: int) -> None:
    if heads % groups:
        raise config.fault(key, f"{groups} does not divide the {heads} heads of the recurrent layers")
