"""What a request keeps from one step to the next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kogen.ir.geometry import LANE_BYTES
from kogen.ir.library import Library

# The blocks that read what a step wrote. With `readers`, they are others than the writer, which takes fences.
Owner = Literal["block_of_span", "block_of_column", "unit", "readers"]
# How a request goes back to an earlier position. With `truncate`, it only forgets the later ones. The engine's prefix
# cache and the kernel's drafts count on that, so they must change before there can be another way.
Rollback = Literal["truncate"]


@dataclass(frozen=True)
class State(ABC):
    """A part of a request's cache.

    For each page of context, earlier parts take `offset` bytes, and each of its `layers` takes `page_bytes`.
    """

    offset: int
    page_bytes: int
    layers: int
    owner: Owner

    @property
    @abstractmethod
    def layout(self) -> str:
        """As a schedule spells it."""

    @property
    @abstractmethod
    def rollback(self) -> Rollback: ...

    @property
    @abstractmethod
    def libraries(self) -> Sequence[Library]:
        """The templates of device code that find a position in it."""

    def owner_in(self, shared_pages: bool) -> Owner:
        """In a kernel whose blocks share pages, any block of a unit may read what the block of a span wrote."""
        return "unit" if shared_pages and self.owner == "block_of_span" else self.owner

    def bytes_per_position(self, lanes: int) -> int:
        """A page has as many positions as a warp has `lanes`."""
        return self.layers * self.page_bytes // lanes


@dataclass(frozen=True)
class History(State):
    """A table with a row of `row_bytes` for `every` positions."""

    row_bytes: int
    every: int = 1

    @property
    def layout(self) -> str:
        return f"rows append every={self.every}"

    @property
    def rollback(self) -> Rollback:
        return "truncate"

    @property
    def libraries(self) -> Sequence[Library]:
        return (Library(10, "core/history.j2"),)

    def faults(self, row_bytes: int, layers: int, lanes: int) -> Iterator[str]:
        """For the checker, if `layers` each write rows of `row_bytes`."""
        short = self.page_bytes * self.every < lanes * self.row_bytes or self.layers < layers
        if self.row_bytes < row_bytes or short or (self.offset | self.page_bytes) % LANE_BYTES:
            yield "a row of its cache overlaps the next, or starts amid a load"
