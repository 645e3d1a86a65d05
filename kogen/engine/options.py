"""Checks what a caller asks for, before the kernel sees it."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from kogen.errors import RequestError
from kogen.runtime.launcher import Sampling

_TEMPERATURES = (1e-20, 1e20)  # Beyond these, fp32 could not tell the difference, but could overflow.


def integer(value: Any, name: str, low: int, high: int | None = None) -> int:
    number = None if isinstance(value, bool) or not isinstance(value, Integral) else int(value)
    if number is None or number < low or (high is not None and number > high):
        span = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise RequestError(f"{name} must be an integer {span}, not {value!r}")
    return number


def token_ids(ids: Any, vocabulary: int) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
        raise RequestError(f"expected a sequence of token ids, not {type(ids).__name__}")
    checked = [integer(token, f"token {index}", 0, vocabulary - 1) for index, token in enumerate(ids)]
    if not checked:
        raise RequestError("the prompt is empty; give at least one token")
    return checked


def sampling(temperature: float, top_k: int | None, top_p: float, seed: int | None, vocabulary: int) -> Sampling:
    if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
        raise RequestError(f"temperature must be 0 (greedy) or more, not {temperature!r}")
    if not (isinstance(top_p, Real) and 0 < top_p <= 1):
        raise RequestError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    top_k = integer(0 if top_k is None else top_k, "top_k", 0)
    seed = secrets.randbits(64) if seed is None else integer(seed, "seed", 0, 2**64 - 1)
    if temperature == 0 or top_k == 1:
        return Sampling()
    low, high = _TEMPERATURES
    return Sampling(min(max(float(temperature), low), high), top_k if top_k < vocabulary else 0, float(top_p), seed)


def stop_strings(stop: str | Iterable[str] | None) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise RequestError(f"stop must be a non-empty string or a list of them, not {stop!r}")
    return stops
