"""What the kernels of one model share: weights, RoPE tables, KV caches, and the words that the host watches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogen.errors import DeviceError
from kogen.ir.geometry import PAGE_TOKENS, ceil_div
from kogen.ir.schedule import Schedule
from kogen.ir.state import ORDER_BYTES, SNAPSHOTS
from kogen.ir.weights import Weight
from kogen.render.abi import FIRST_PAGES
from kogen.runtime.device import Device
from kogen.runtime.footprint import bytes_below_cache, garbage_bytes, rope_bytes, slot_bytes, table_entries
from kogen.runtime.logprobs import LogprobRecords
from kogen.runtime.packing import DeviceWeights, read_back
from kogen.runtime.pages import KINDS, Kind, Page, PagePool, PageTable
from kogen.runtime.pool_size import page_sizes, snapshot_states

_UNWRITTEN = -1
_ROPE_ROWS = 8192  # RoPE tables are filled as requests reach their positions, so many at a time.


class _Written(NamedTuple):
    """A page table as the device has it."""

    columns: tuple[dict[int, Page], ...]
    first_entries: tuple[int, ...]


class RankMemory:
    def __init__(self, device: Device, schedule: Schedule, context: int, number: int) -> None:
        self.device, self.number = device, number
        self.weights = DeviceWeights(device, schedule, rank=number)
        self._slot_bytes, self._below_cache = slot_bytes(schedule, context), bytes_below_cache(schedule)
        self._slots = device.allocate(schedule.slots * self._slot_bytes)
        self._garbage = device.allocate(garbage_bytes(schedule))
        self._entries, self._tables = table_entries(context), dict[int, _Written]()
        self.rope = device.allocate(rope_bytes(schedule, context))

    def slot(self, slot: int) -> int:
        """Where all that a batch slot keeps begins."""
        return self._slots + slot * self._slot_bytes

    def cache(self, slot: int) -> int:
        return self.slot(slot) + self._below_cache

    def write_table(self, slot: int, table: PageTable) -> None:
        """As templates/core/pages.j2 reads it."""
        columns = table.pages["full"], table.pages["window"]
        if slot in self._tables and self._tables[slot].columns == columns:
            return
        entries = np.full((self._entries, 2), self._garbage, np.int64)
        for column, pages in enumerate(columns):
            entries[list(pages), column] = [page.addresses[self.number] for page in pages.values()]
        entries -= self.cache(slot)
        self._tables.pop(slot, None)
        self.device.upload(self.cache(slot), entries)
        self._tables[slot] = _Written(tuple(map(dict, columns)), tuple(entries[:FIRST_PAGES].ravel().tolist()))

    def first_entries(self, slot: int) -> tuple[int, ...]:
        return self._tables[slot].first_entries

    def order_snapshots(self, slot: int, orders: Sequence[int]) -> None:
        """Before each kernel that reads into the slot, as in templates/core/recurrent.j2."""
        if self._below_cache:
            words = np.zeros(SNAPSHOTS, np.int32)
            words[: len(orders)] = orders
            self.device.upload(self.cache(slot) - ORDER_BYTES, words)


class ModelMemory:
    """No knob changes how weights or caches are laid out. One kernel runs at a time, on all `devices`.

    Only the first rank meets the host. `device` is its GPU.
    """

    def __init__(
        self, devices: Sequence[Device], schedule: Schedule, context: int, pages: Mapping[Kind, int] | None = None
    ) -> None:
        """`pages` are the pool's limits. By default each batch slot can have the whole context in each kind."""
        self.devices, self.device, self.context, self.slots = devices, devices[0], context, schedule.slots
        self.launches = 0
        self.limit_s = 60.0  # How long the latest launch may take.
        self.slot_bytes = slot_bytes(schedule, context)
        self.needs_snapshots = schedule.needs_snapshots
        self.draft_needs_snapshots = bool(schedule.draft and schedule.draft.needs_snapshots)
        ranks = schedule.ranks
        self.ranks = [RankMemory(devices[n // ranks.hosted], schedule, context, n) for n in range(ranks.present)]
        limits = pages or dict.fromkeys(KINDS, self.slots * ceil_div(context, PAGE_TOKENS))
        self.pool = PagePool([rank.device for rank in self.ranks], page_sizes(schedule), limits)
        self.window, self._states = schedule.cache.window, snapshot_states(schedule)
        self._rope_tables, self._rope_rows = schedule.rope_tables, 0
        self.tables = [self.pool.new_table() for _ in range(self.slots)]
        self._host_tokens, self._host_tokens_at = self.device.allocate_mapped(self.slots * context)
        self._cancel, self.cancel_at = self.device.allocate_mapped(1)
        self.logprobs = LogprobRecords(self.device, self.slots)

    def map_pages(self, slot: int, start: int, end: int, known: int = 0) -> None:
        """Before each kernel that writes these positions of the slot's table.

        A draft model may read further, up to the `known` tokens. It has only full pages, and writes even those that are
        shared: they have the same tokens, and nothing that it writes can change a reply.
        """
        if not self.pool.cover(self.tables[slot], start, {"full": max(end, known), "window": end}):
            raise DeviceError(f"the KV cache has no room for positions {start:,} to {end:,}; give it more tokens")
        self._fill_rope(max(end, known) + PAGE_TOKENS)
        for rank in self.ranks:
            rank.write_table(slot, self.tables[slot])

    def _fill_rope(self, end: int) -> None:
        while (first := self._rope_rows) < min(end, self.context):
            rows = range(first, min(self.context, first + _ROPE_ROWS))
            for table in self._rope_tables:
                angles = table.rope.table(table.head_dim, self.context, rows)
                for rank in self.ranks:
                    rank.device.upload(rank.rope + 4 * (self.context * table.offset + first * table.head_dim), angles)
            self._rope_rows = rows.stop

    def save_snapshot(self, slot: int, number: int, page: Page) -> None:
        """Kernels take and read snapshots in their batch slot, from where they are copied to a page and back."""
        for rank, in_slot, in_page, size, rows, pitch in self._snapshot_parts(slot, number, page):
            rank.device.copy(in_page, in_slot, size, rows, (size, pitch))

    def restore_snapshot(self, slot: int, number: int, page: Page) -> None:
        for rank, in_slot, in_page, size, rows, pitch in self._snapshot_parts(slot, number, page):
            rank.device.copy(in_slot, in_page, size, rows, (pitch, size))

    def _snapshot_parts(
        self, slot: int, number: int, page: Page
    ) -> Iterator[tuple[RankMemory, int, int, int, int, int]]:
        for rank, in_page in zip(self.ranks, page.addresses, strict=True):
            for state in self._states:
                place = state.snapshot_place
                start = rank.cache(slot) - ORDER_BYTES - state.offset - state.layers * state.layer_bytes
                if place.size:
                    in_slot = start + place.first + number * place.size
                    yield rank, in_slot, in_page, place.size, state.pieces, place.pitch
                in_page += state.pieces * place.size

    def extents(self, slot: int, rank: RankMemory) -> list[tuple[int, int]]:
        """The address and size of each of the slot's pages."""
        table, sizes = self.tables[slot], self.pool.sizes
        return [
            (page.addresses[rank.number], sizes[kind])
            for kind in self.pool.kinds
            for _, page in sorted(table.pages[kind].items())
        ]

    def host_tokens(self, slot: int) -> int:
        return self._host_tokens_at + 4 * slot * self.context

    def expect_tokens(self, slot: int, known: int, limit: int) -> None:
        self._host_tokens[slot * self.context :][known:limit] = _UNWRITTEN

    def new_tokens(self, slot: int, known: int, limit: int) -> list[int]:
        """The words after the first `known` that the kernel has published so far."""
        published, words = self._host_tokens[slot * self.context :], list[int]()
        while known + len(words) < limit and (word := int(published[known + len(words)])) != _UNWRITTEN:
            words.append(word)
        return words

    def stop(self) -> None:
        """Have a running kernel leave at a token boundary, and wait until it has."""
        self._cancel[0] = 1
        self.wait(self.limit_s)
        self._cancel[0] = 0

    @contextmanager
    def borrow(self, size: int) -> Iterator[list[int]]:
        """An address in each rank."""
        addresses: list[int] = []
        try:
            for rank in self.ranks:
                addresses.append(rank.device.allocate(size))
            yield addresses
        finally:
            self.stop()
            for rank, address in zip(self.ranks, addresses, strict=False):
                rank.device.free(address)

    def gather(self, addresses: Sequence[int], shape: tuple[int, ...]) -> NDArray[np.float32]:
        """[ranks, *shape]"""
        floats = np.empty((len(self.ranks), *shape), np.float32)
        for rank, address in zip(self.ranks, addresses, strict=True):
            rank.device.download(address, floats[rank.number])
        return floats

    def read_weight(self, weight: Weight) -> NDArray[Any]:
        return read_back([rank.weights for rank in self.ranks], weight)

    def busy(self) -> bool:
        return any(device.busy() for device in self.devices)

    def wait(self, limit_s: float) -> None:
        """For every GPU, even after one has failed: the others may still write to it."""
        errors = []
        for device in self.devices:
            try:
                device.wait(limit_s)
            except DeviceError as error:
                errors.append(error)
        if errors:
            raise errors[0]
