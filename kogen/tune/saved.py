"""Parts of device memory that a sweep changes and puts back."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from kogen.ir.schedule import Schedule
from kogen.runtime.device import Device
from kogen.runtime.memory import ModelMemory
from kogen.runtime.packing import parts_of

Extent = tuple[int, int]  # An address and a size.


class Saved:
    def __init__(self, device: Device, extents: Iterable[Extent]) -> None:
        self._device = device
        self._copies = {address: np.empty(size, np.uint8) for address, size in extents if size}

    def zero(self) -> None:
        for address, copy in self._copies.items():
            self._device.zero(address, copy.size)

    def save(self) -> None:
        for address, copy in self._copies.items():
            self._device.download(address, copy)

    def restore(self) -> None:
        for address, copy in self._copies.items():
            self._device.upload(address, copy)


def cache_extents(memory: ModelMemory) -> Iterator[Extent]:
    """Each batch slot's recurrent state, and its pages for the whole context."""
    for slot in range(memory.slots):
        memory.map_pages(slot, 0, memory.context)
        for rank in memory.ranks:
            yield rank.slot(slot), rank.cache(slot) - rank.slot(slot)
            yield from memory.extents(slot, rank)


def weight_extents(memory: ModelMemory, schedule: Schedule, names: Collection[tuple[str, ...]]) -> Iterator[Extent]:
    for part in parts_of(schedule):
        if part.weights[0].names in names:
            yield from ((rank.weights.address + part.offset, part.size) for rank in memory.ranks)
