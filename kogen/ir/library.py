"""Device code that only some kernels include."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Library:
    """A template that a kernel includes once if any of its parts asks for it.

    Libraries are included by `order`, so each must have a higher one than those that it uses. Every template finds
    the `values` of all of them in `kernel`. Two values of one name are joined with `|`.
    """

    order: int
    template: str
    values: Mapping[str, Any] = field(default_factory=dict)


def join_libraries(libraries: Iterable[Library]) -> tuple[list[str], dict[str, Any]]:
    """Their templates in order, and their values."""
    in_order = sorted(libraries, key=lambda library: library.order)
    values: dict[str, Any] = {}
    for library in in_order:
        for name, value in library.values.items():
            values[name] = values.get(name, value) | value
    return list(dict.fromkeys(library.template for library in in_order)), values
