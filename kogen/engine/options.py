"""Checks what a caller asks for, before the kernel sees it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from kogen.errors import RequestError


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


def stop_strings(stop: str | Iterable[str] | None) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise RequestError(f"stop must be a non-empty string or a list of them, not {stop!r}")
    return stops
