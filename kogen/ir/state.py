"""What a request keeps from one step to the next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kogen.ir.geometry import ALIGNMENT, LANE_BYTES, MAX_ROWS
from kogen.ir.library import Library

if TYPE_CHECKING:
    from kogen.ir.schedule import Routine

# The blocks that read what a step wrote. With `readers`, they are others than the writer, which takes fences.
Owner = Literal["block_of_span", "block_of_column", "unit", "readers"]
# How a request goes back to an earlier position. With `truncate`, it only forgets the later ones. With `snapshot`, it
# can do that within its last step, and otherwise needs a copy that was taken at that position.
Rollback = Literal["truncate", "snapshot"]
SNAPSHOTS = LANE_BYTES // 4  # Of each batch slot. One load brings a kernel the host's order for each.
ORDER_BYTES = ALIGNMENT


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

    def size(self, lanes: int) -> str:
        """As a schedule spells it. A page has as many positions as a warp has `lanes`."""
        return f"bytes_per_position={self.layers * self.page_bytes // lanes}"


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


@dataclass(frozen=True)
class Recurrent(State):
    """It has no pages. Each layer takes `layer_bytes` with its `snapshots`, and earlier such states take `offset`.

    These lie downwards from the start of the request's cache, so a draft model moves neither them nor the pages.
    """

    layer_bytes: int
    snapshots: int
    form: str

    @property
    def layout(self) -> str:
        return self.form

    @property
    def rollback(self) -> Rollback:
        return "snapshot"

    @property
    def libraries(self) -> Sequence[Library]:
        values = {"snapshots": SNAPSHOTS, "step_positions": MAX_ROWS, "order_bytes": ORDER_BYTES}
        return (Library(11, "core/recurrent.j2", values),)

    def size(self, lanes: int) -> str:
        return f"snapshots={self.snapshots} bytes={self.layers * self.layer_bytes}"

    def faults(self, layer_bytes: int, routine: Routine) -> Iterator[str]:
        """For the checker, if each layer of the routine writes `layer_bytes`."""
        short = self.layer_bytes < layer_bytes or self.layers < len(routine.regions)
        if short or (self.offset | self.layer_bytes) % LANE_BYTES:
            yield "a layer of its recurrent state overlaps the next, or starts amid a load"
