"""Soft caps and clamps. One that the activations never come near is not tested, however many tokens are read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.bench.accuracy import Array
from kogen.bench.thresholds import KeyPath, text_settings
from kogen.dsl.graph import Node

_KEYS = re.compile(r"\w*(soft_?cap(ping)?|logit_cap|swiglu_limit|clip_qkv|_clamp|_clip)(_list|_value)?")
_SMALLEST = 1e-3  # A bound below this guards a division, or is that of a ReLU.
_BENT = 0.5  # From here on, tanh is 8% or more from a straight line.


@dataclass(frozen=True)
class Cap:
    value: float
    source: str
    reached: bool


def caps_in_settings(settings: Mapping[str, Any]) -> dict[KeyPath, float]:
    return {
        path: float(value)
        for path, value in text_settings(settings)
        if _KEYS.fullmatch(path[-1]) and type(value) in (int, float) and 0 < value < math.inf
    }


def caps_at(node: Node, values: Mapping[Node, Array]) -> Iterator[Cap]:
    """The clamp `minimum(x, c)` or `maximum(x, c)`, or the soft cap `c * tanh(x)`, if `node` is one."""
    if node.op not in ("minimum", "maximum", "mul"):
        return
    for bound, other in (node.inputs, node.inputs[::-1]):
        if bound.op != "constant" or not _SMALLEST < abs(bound.attribute) < math.inf:
            continue
        if node.op != "mul":
            yield Cap(abs(bound.attribute), node.where, bool((values[node] != values[other]).any()))
        elif other.op == "tanh":
            yield Cap(abs(bound.attribute), node.where, bool((np.abs(values[other.inputs[0]]) > _BENT).any()))


def merge_caps(caps: list[Cap]) -> list[Cap]:
    """A cap is reached if it is in any layer. The graph's copy of a setting goes by the setting's name."""
    reached = {(cap.value, cap.source) for cap in caps if cap.reached}
    merged: dict[tuple[float, bool], Cap] = {}
    for cap in caps:
        anywhere = (cap.value, cap.source) in reached
        merged.setdefault((cap.value, anywhere), Cap(cap.value, cap.source, anywhere))
    return list(merged.values())
