"""Regular expressions that come with a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Annotated

from pydantic import StringConstraints, TypeAdapter


@cache
def linear_matcher(pattern: str) -> Callable[[str], bool] | None:
    """Tests a whole name in linear time, which Python's own engine does not promise.

    It is None for a pattern that is too large, or that has look-around or back-references.
    """
    try:
        checked = TypeAdapter[str](Annotated[str, StringConstraints(pattern=f"^(?:{pattern})$")])
    except Exception:  # pydantic does not export the type.
        return None
    return checked.validator.isinstance_python
