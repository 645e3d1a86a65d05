"""Places weights, exchanges, RoPE tables, the KV cache and traces in device memory."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from kogen.ir.geometry import (
    ALIGNMENT,
    ELEMENT_BYTES,
    EXCHANGE_BUFFERS,
    FLOAT_BYTES,
    PAGE_TOKENS,
    TILE_ROWS,
    ceil_div,
    round_up,
    tile_bytes,
)
from kogen.ir.schedule import Placement
from kogen.ir.state import CacheLayout, History, Owner, Paging, Recall, Recurrent, Scratch, SnapshotPlace, recall_pitch
from kogen.ir.values import Exchange, Link, Packed, Parts, Payload, RopeTable, Rotary
from kogen.ir.weights import Weight

_LINE_WORDS = ALIGNMENT // 4
_VECTOR_BYTES = 512  # Vectors are padded so that the matrices after them start on whole lines.


def vector_bytes(vector: Weight) -> int:
    return round_up(vector.rows * FLOAT_BYTES, _VECTOR_BYTES)


def expert_bytes(part: tuple[Weight, ...], lanes: int) -> int:
    """Of one expert's share of a part, or of the whole of any other."""
    first = part[0]
    if first.role != "matrix":
        return vector_bytes(first)
    return ceil_div(first.rows, TILE_ROWS) * len(part) * tile_bytes(first.columns, lanes, first.encoding)


def part_bytes(parts: Parts, index: int, lanes: int) -> int:
    return (parts[index][0].experts or 1) * expert_bytes(parts[index], lanes)


def as_borrowed(copies: tuple[Parts, ...], borrowed: bool) -> tuple[Parts, ...]:
    return tuple(tuple(tuple(replace(w, borrowed=borrowed) for w in part) for part in parts) for parts in copies)


class Names:
    """Hands out distinct identifiers."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(taken)

    def new(self, wish: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "_", wish.lower()).strip("_")[:48].rstrip("_")
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}{number}"
        self._taken.add(name)
        return name


class DeviceMemory:
    def __init__(self, lanes: int, placement: Placement) -> None:
        self._lanes, self._placement = lanes, placement
        self.packed: dict[tuple[Parts, ...], Packed] = {}
        self.lent: dict[tuple[Parts, ...], Packed] = {}  # The model's, once its drafter has begun.
        self._same_tensors = False
        self.exchanges: list[Exchange] = []
        self.links: list[Link] = []
        self.inbox_bytes = 0
        self.rope_tables: dict[tuple[Rotary, int], RopeTable] = {}
        self.weight_bytes = 0
        self._words = {1: 0, placement.copies: 0}  # Taken so far, by the number of copies.
        self.cache = CacheLayout()
        self.recurrent_bytes = 0
        self.trace_floats = 0
        self._weight_names = Names()
        self._exchange_names, self._link_names = Names(), Names()

    def begin_drafter(self, same_tensors: bool) -> None:
        """Its tensors may have the names of the model's. They are the same only if it has the model's checkpoint."""
        self.lent, self.packed, self._same_tensors = self.packed, {}, same_tensors

    def pack(self, name: str, copies: tuple[Parts, ...]) -> Packed:
        """Weights that are asked for twice, like a tied embedding, are stored once."""
        if len(set(copies)) == 1:
            copies = copies[:1]
        table = self.lent if self._same_tensors and copies in self.lent else self.packed
        if copies[0][0][0].borrowed:
            table, copies = self.lent, as_borrowed(copies, False)
        if copies not in table:
            size = sum(part_bytes(copies[0], index, self._lanes) for index in range(len(copies[0])))
            size = round_up(size, ALIGNMENT)
            stride = size if len(copies) > 1 else 0
            table[copies] = Packed(self._weight_names.new(name), self.weight_bytes, stride, copies)
            self.weight_bytes += size * len(copies)
        return table[copies]

    def exchange(self, name: str, words: int, payload: Payload, broadcast: bool, arrivals: int = 0) -> Exchange:
        """A copy in each IOD pays only for a `broadcast`, whose words each have readers all over the chip."""
        words, copies = round_up(words, _LINE_WORDS), self._placement.copies if broadcast else 1
        offset, counter = self._take(copies, EXCHANGE_BUFFERS * words), self._take(1, _LINE_WORDS) if arrivals else 0
        name = self._exchange_names.new(name)
        self.exchanges.append(Exchange(len(self.exchanges), name, offset, words, payload, copies, counter, arrivals))
        return self.exchanges[-1]

    def link(self, name: str, words: int, buffers: int, payload: Payload, *regions: int) -> Link:
        offset, name = self.inbox_bytes // 4, self._link_names.new(name)
        self.links.append(Link(len(self.links), name, offset, words, buffers, payload, *regions))
        self.inbox_bytes += round_up(4 * buffers * words, ALIGNMENT)
        return self.links[-1]

    def _take(self, copies: int, words: int) -> int:
        self._words[copies] += words
        return self._words[copies] - words

    @property
    def exchange_bytes(self) -> int:
        return 4 * self._words[1]

    @property
    def copied_bytes(self) -> int:
        copies = self._placement.copies
        return copies * round_up(4 * self._words[copies], self._placement.piece_bytes) if copies > 1 else 0

    def rope_table(self, rope: Rotary, head_dim: int) -> RopeTable:
        offset = sum(table.head_dim for table in self.rope_tables.values())
        return self.rope_tables.setdefault((rope, head_dim), RopeTable(rope, head_dim, offset))

    def paging(self, layer_bytes: int, windows: Sequence[int | None]) -> Paging:
        """`windows` has, for each layer, how many of the latest positions a token reads, or None for all."""
        cache, windowed = self.cache, tuple(window is not None for window in windows)
        paging = Paging(round_up(layer_bytes, ALIGNMENT), windowed, cache.page_bytes, cache.window_page_bytes)
        self.cache = replace(
            cache,
            page_bytes=cache.page_bytes + paging.page_bytes,
            window_page_bytes=cache.window_page_bytes + paging.window_page_bytes,
            window=max([cache.window, *filter(None, windows)]),
        )
        return paging

    def history(self, windows: Sequence[int | None], owner: Owner, row_bytes: int, every: int = 1) -> History:
        return History(owner, self.paging(ceil_div(PAGE_TOKENS, every) * row_bytes, windows), row_bytes, every)

    def recall(self, regions: tuple[int, ...], width: int) -> Recall:
        pitch = recall_pitch(width)
        rows = self.history([None], "block_of_column", len(regions) * pitch * ELEMENT_BYTES)
        return Recall(rows.owner, rows.paging, rows.row_bytes, regions=regions, pitch=pitch)

    def scratch(self, row_bytes: int, every: int) -> Scratch:
        offset, size = self.cache.scratch_bytes, round_up(ceil_div(PAGE_TOKENS * row_bytes, every), ALIGNMENT)
        self.cache = replace(self.cache, scratch_bytes=offset + size)
        return Scratch("readers", offset, size, row_bytes, every)

    def recurrent(
        self, layers: int, owner: Owner, layer_bytes: int, snapshots: int, form: str, place: SnapshotPlace
    ) -> Recurrent:
        offset, self.recurrent_bytes = self.recurrent_bytes, self.recurrent_bytes + layers * layer_bytes
        return Recurrent(owner, offset, layers, layer_bytes, snapshots, form, place)

    def trace(self, floats: int) -> int:
        self.trace_floats += floats
        return self.trace_floats - floats
