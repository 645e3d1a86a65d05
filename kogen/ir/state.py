"""What a request keeps from one step to the next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kogen.ir.geometry import ALIGNMENT, ELEMENT_BYTES, LANE_BYTES, MAX_ROWS, PAGE_TOKENS, round_up
from kogen.ir.library import Library

if TYPE_CHECKING:
    from kogen.ir.schedule import Routine

# The blocks that read what a step wrote. With `readers`, they are others than the writer, which takes fences. So it
# does with `block_of_span`, but only once a span is full.
Owner = Literal["block_of_span", "block_of_head", "block_of_column", "unit", "readers"]
# How a request goes back to an earlier position. With `truncate`, it only forgets the later ones. With `snapshot`, it
# can do that within its last step, and otherwise needs a copy that was taken at that position.
Rollback = Literal["truncate", "snapshot"]
SNAPSHOTS = LANE_BYTES // 4  # Of each batch slot. One load brings a kernel the host's order for each.
ORDER_BYTES = ALIGNMENT
HISTORY = Library(10, "core/history.j2")
_MASK_BITS = 32


@dataclass(frozen=True)
class CacheLayout:
    """The sizes of a rank's cache, each for PAGE_TOKENS positions.

    A full page has the layers that read all positions. A window page has those that read only the latest `window`.
    """

    page_bytes: int = 0
    window_page_bytes: int = 0
    window: int = 0
    scratch_bytes: int = 0  # In each batch slot.

    @property
    def is_paged(self) -> bool:
        return self.page_bytes + self.window_page_bytes > 0


@dataclass(frozen=True)
class Paging:
    """Where the layers of a state lie in pages. Each takes `layer_bytes`.

    Those that are `windowed` follow each other from `window_offset` in window pages, and the rest from `offset` in
    full pages.
    """

    layer_bytes: int
    windowed: tuple[bool, ...]
    offset: int = 0
    window_offset: int = 0

    @property
    def layers(self) -> int:
        return len(self.windowed)

    @property
    def page_bytes(self) -> int:
        return self.layer_bytes * self.windowed.count(False)

    @property
    def window_page_bytes(self) -> int:
        return self.layer_bytes * self.windowed.count(True)

    @property
    def masks(self) -> list[int]:
        """`windowed` as the bits of words."""
        words = (self.windowed[first : first + _MASK_BITS] for first in range(0, self.layers, _MASK_BITS))
        return [sum(bit << place for place, bit in enumerate(word)) for word in words]


@dataclass(frozen=True)
class State(ABC):
    """A part of a request's cache."""

    owner: Owner

    @property
    @abstractmethod
    def layout(self) -> str:
        """As a schedule spells it."""

    @property
    @abstractmethod
    def size(self) -> str:
        """As a schedule spells it."""

    @property
    def rollback(self) -> Rollback:
        return "truncate"

    @property
    @abstractmethod
    def libraries(self) -> Sequence[Library]:
        """The templates of device code that find a position in it."""

    def owner_in(self, shared_pages: bool) -> Owner:
        """In a kernel whose blocks share pages, any block of a unit may read what the block of a span wrote."""
        return "unit" if shared_pages and self.owner in ("block_of_span", "block_of_head") else self.owner


@dataclass(frozen=True)
class PagedState(State):
    paging: Paging

    @property
    def size(self) -> str:
        paging = self.paging
        full, window = paging.page_bytes // PAGE_TOKENS, paging.window_page_bytes // PAGE_TOKENS
        return f"bytes_per_position={full}" + (f" window_bytes_per_position={window}" if any(paging.windowed) else "")


@dataclass(frozen=True)
class History(PagedState):
    """A table with a row of `row_bytes` for `every` positions. A row lies in the page of the last of them."""

    row_bytes: int
    every: int = 1

    @property
    def layout(self) -> str:
        return f"rows append every={self.every}"

    @property
    def libraries(self) -> Sequence[Library]:
        return (HISTORY,)

    def faults(self, row_bytes: int, layers: int) -> Iterator[str]:
        """For the checker, if `layers` each write rows of `row_bytes`."""
        paging = self.paging
        short = paging.layer_bytes // self.row_bytes * self.every < PAGE_TOKENS or paging.layers < layers
        askew = (paging.offset | paging.window_offset | paging.layer_bytes) % LANE_BYTES
        if self.row_bytes < row_bytes or short or askew:
            yield "a row of its cache overlaps the next, or starts amid a load"


@dataclass(frozen=True, kw_only=True)
class Recall(History):
    """What a drafter recalls of a position: the results of the model's `regions` in bf16, `pitch` elements apart.

    Until the model has passed a position, a drafter that feeds back keeps its own result at the start of the row.
    """

    regions: tuple[int, ...]
    pitch: int

    @property
    def layout(self) -> str:
        return f"rows append recalled_layers={','.join(str(region - 1) for region in self.regions)}"

    @property
    def libraries(self) -> Sequence[Library]:
        return (HISTORY, Library(12, "core/recall.j2"))

    def owner_in(self, shared_pages: bool) -> Owner:
        return "readers" if shared_pages else self.owner


def recall_pitch(width: int) -> int:
    return round_up(width, LANE_BYTES // ELEMENT_BYTES)


@dataclass(frozen=True)
class Scratch(State):
    """A row of `row_bytes` for `every` positions, which does not outlive its task. It lies in the batch slot, unpaged.

    For each page of the context it takes `page_bytes`, and earlier ones take `offset`.
    """

    offset: int
    page_bytes: int
    row_bytes: int
    every: int

    @property
    def layout(self) -> str:
        return f"rows scratch every={self.every}"

    @property
    def size(self) -> str:
        return f"bytes_per_position={self.page_bytes // PAGE_TOKENS}"

    @property
    def libraries(self) -> Sequence[Library]:
        return (HISTORY,)

    def faults(self, row_bytes: int) -> Iterator[str]:
        if self.row_bytes < row_bytes or self.page_bytes * self.every < PAGE_TOKENS * self.row_bytes:
            yield "a row of its cache overlaps the next, or starts amid a load"


@dataclass(frozen=True)
class SnapshotPlace:
    """A recurrent state consists of pieces of `pitch` bytes. In each, snapshots of `size` follow from `first`."""

    pitch: int
    first: int
    size: int


@dataclass(frozen=True)
class Recurrent(State):
    """It has no pages. Each layer takes `layer_bytes` with its `snapshots`, and earlier such states take `offset`.

    These lie downwards from the start of the request's page table, so a draft model moves neither them nor that.
    """

    offset: int
    layers: int
    layer_bytes: int
    snapshots: int
    form: str
    snapshot_place: SnapshotPlace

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

    @property
    def size(self) -> str:
        return f"snapshots={self.snapshots} bytes={self.layers * self.layer_bytes}"

    @property
    def pieces(self) -> int:
        return self.layers * self.layer_bytes // self.snapshot_place.pitch

    def faults(self, layer_bytes: int, routine: Routine) -> Iterator[str]:
        """For the checker, if each layer of the routine writes `layer_bytes`."""
        short = self.layer_bytes < layer_bytes or self.layers < len(routine.regions)
        if short or (self.offset | self.layer_bytes) % LANE_BYTES:
            yield "a layer of its recurrent state overlaps the next, or starts amid a load"
