"""Soft caps and clamps. One that the activations never come near is not tested, however many tokens are read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kogen.bench.accuracy import Array
from kogen.bench.thresholds import KeyPath, text_settings
from kogen.ir.graph import Node

_KEYS = re.compile(r"\w*(soft_?cap(ping)?|logit_cap|swiglu_limit|clip_qkv|_clamp|_clip)(_list|_value)?")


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
    """The clamp or the soft cap that `node` is, if it is one."""
    return (Cap(bound.value, node.where, bound.reached) for bound in node.op.bounds(node, values))


def merge_caps(caps: list[Cap]) -> list[Cap]:
    """A cap is reached if it is in any layer. The graph's copy of a setting goes by the setting's name."""
    reached = {(cap.value, cap.source) for cap in caps if cap.reached}
    merged: dict[tuple[float, bool], Cap] = {}
    for cap in caps:
        anywhere = (cap.value, cap.source) in reached
        merged.setdefault((cap.value, anywhere), Cap(cap.value, cap.source, anywhere))
    return list(merged.values())
