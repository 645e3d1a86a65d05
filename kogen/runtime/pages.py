"""The pool of pages that all requests' caches are made of."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from kogen.errors import DeviceError
from kogen.ir.geometry import PAGE_TOKENS, ceil_div
from kogen.runtime.device import Device

# A snapshot page has a recurrent state as it was before one position.
Kind = Literal["full", "window", "snapshot"]
KINDS: tuple[Kind, ...] = get_args(Kind)
STEP_TOKENS = 2048  # A request can count on window pages for so many new positions at a time.
_GROWTH = 4  # A pool grows by at least a quarter, so that it takes few allocations.


class Page(NamedTuple):
    """Its address in each rank."""

    addresses: tuple[int, ...]


class PageTable:
    """The pages of one sequence. Snapshots are keyed on their position, and the others on their number."""

    def __init__(self) -> None:
        self.pages: dict[Kind, dict[int, Page]] = {kind: {} for kind in KINDS}


def numbers_of(start: int, end: int) -> range:
    """The pages that have the positions from `start` up to `end`."""
    return range(max(0, start) // PAGE_TOKENS, ceil_div(end, PAGE_TOKENS)) if end > start else range(0)


class PagePool:
    """It takes device memory when it first needs it, up to `limits` pages of each kind, and never gives any back.

    A page is free if no table has it. Nothing is counted, so an interrupt can neither lose a page nor free it twice.
    """

    def __init__(self, devices: Sequence[Device], sizes: Mapping[Kind, int], limits: Mapping[Kind, int]) -> None:
        """`devices` has the GPU of each rank."""
        self._devices, self.sizes, self.limits = devices, sizes, dict(limits)
        self.kinds = [kind for kind in KINDS if sizes[kind] and kind != "snapshot"]  # Those that kernels address.
        # It takes pages of a kind from some table other than the given one, and says whether it could.
        self.evict: Callable[[Kind, PageTable], bool] = lambda kind, table: False
        self.lacking: Kind | None = None  # The kind that last ran out.
        self._tables = list[weakref.ref[PageTable]]()  # A WeakSet is slow to go through.
        self._pages: dict[Kind, list[Page]] = {kind: [] for kind in KINDS}
        self._free: dict[Kind, list[Page]] = {kind: [] for kind in KINDS}

    @property
    def allocated_bytes(self) -> int:
        """In each rank."""
        return sum(len(pages) * self.sizes[kind] for kind, pages in self._pages.items())

    @property
    def unallocated_bytes(self) -> int:
        """Those that it may yet take in each rank."""
        return sum(limit * self.sizes[kind] for kind, limit in self.limits.items()) - self.allocated_bytes

    def new_table(self) -> PageTable:
        table = PageTable()
        self._tables = [*(ref for ref in self._tables if ref()), weakref.ref(table)]
        return table

    def _pages_of_tables(self, kind: Kind) -> list[dict[int, Page]]:
        return [table.pages[kind] for ref in self._tables if (table := ref())]

    def cover(self, table: PageTable, start: int, ends: Mapping[Kind, int]) -> bool:
        """Gives the table pages of its own for writing from `start` up to each kind's end, and says whether it could.

        A page that it shares is copied. No kernel may be running.
        """
        for kind in self.kinds:
            while not self._cover(table, kind, numbers_of(start, ends[kind])):
                if not self.evict(kind, table):
                    self.lacking = kind
                    return False
        return True

    def take_snapshot(self, table: PageTable) -> Page | None:
        """It must be in the table before the next is taken."""
        while not (pages := self._take("snapshot", 1)):
            if not self.evict("snapshot", table):
                return None
        return pages[0]

    def _cover(self, table: PageTable, kind: Kind, numbers: range) -> bool:
        own = table.pages[kind]
        others = [other for other in self._pages_of_tables(kind) if other and other is not own]
        wanted = [n for n in numbers if n not in own or any(other.get(n) is own[n] for other in others)]
        if (fresh := self._take(kind, len(wanted)) if wanted else []) is None:
            return False
        for number, page in zip(wanted, fresh, strict=True):
            if shared := own.get(number):
                for device, to, source in zip(self._devices, page.addresses, shared.addresses, strict=True):
                    device.copy(to, source, self.sizes[kind])
            own[number] = page
        return True

    def _take(self, kind: Kind, count: int) -> list[Page] | None:
        if len(self._free[kind]) < count:
            used = {page for pages in self._pages_of_tables(kind) for page in pages.values()}
            self._free[kind] = [page for page in self._pages[kind] if page not in used]
        free = self._free[kind]
        if len(free) < count and not self._grow(kind, count - len(free)):
            return None
        taken, free[:] = free[:count], free[count:]
        return taken

    def _grow(self, kind: Kind, least: int) -> bool:
        """A GPU may have run out of memory below the limit, as to another process."""
        pages, size = self._pages[kind], self.sizes[kind]
        room = self.limits[kind] - len(pages)
        if least > room:
            return False
        for count in dict.fromkeys([min(room, max(least, len(pages) // _GROWTH)), least]):
            if starts := self._allocate(count * size):
                fresh = [Page(tuple(start + number * size for start in starts)) for number in range(count)]
                pages += fresh
                self._free[kind] += fresh
                return True
        return False

    def _allocate(self, size: int) -> list[int]:
        starts: list[int] = []
        try:
            for device in self._devices:
                starts.append(device.allocate(size))
        except DeviceError:
            for device, start in zip(self._devices, starts, strict=False):
                device.free(start)
            return []
        return starts
