"""Puts weights on the device in the order in which lanes read them: [tile][matrix][fragment][lane][column]."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.encodings import lossless
from kogen.ir.encoding import ScaledEncoding
from kogen.ir.geometry import QUAD, tile_bytes
from kogen.ir.memory import expert_bytes
from kogen.ir.schedule import Schedule
from kogen.ir.task import awaited
from kogen.ir.values import Value
from kogen.ir.weights import Weight
from kogen.render import abi
from kogen.render.support import SUPPORT_THREADS, render_support
from kogen.runtime.device import Device
from kogen.runtime.layouts import WEIGHT_TYPES, Layout

_FILL_BLOCKS_PER_SM = 4
_VECTOR_SPREAD = 0.1
_DAMPING = 1 / 8


@dataclass(frozen=True)
class Placed:
    """A vector, or matrices that alternate tile by tile."""

    weights: tuple[Weight, ...]
    offset: int
    size: int


def parts_of(schedule: Schedule) -> Iterator[Placed]:
    """Experts come as one, with the size of each. They lie end to end."""
    for packed in schedule.packed:
        for member, parts in enumerate(packed.copies):
            offset = packed.base + member * packed.stride
            for weights in parts:
                size = expert_bytes(weights, schedule.grid.lanes)
                yield Placed(weights, offset, size)
                offset += size * (weights[0].experts or 1)


def placements(schedule: Schedule) -> Iterator[Placed]:
    for part in parts_of(schedule):
        for expert, own in enumerate(zip(*(weight.each_expert for weight in part.weights), strict=True)):
            yield Placed(own, part.offset + expert * part.size, part.size)


def pack_vector(placed: Placed, values: NDArray[Any]) -> NDArray[np.float32]:
    padded = np.zeros((*values.shape[:-1], placed.size // 4), np.float32)
    padded[..., : values.shape[-1]] = values
    return padded


class DeviceWeights:
    def __init__(self, device: Device, schedule: Schedule, address: int | None = None, rank: int = 0) -> None:
        """`address` is that of another model's weights in the same kernel."""
        self.device, self.schedule, self.rank = device, schedule, rank
        self._lanes, self._layout = schedule.grid.lanes, Layout(schedule.target.isa.fragment)
        self.address = address or device.allocate(schedule.weight_bytes)

    @cached_property
    def placed(self) -> dict[Weight, Placed]:
        return {weight: placed for placed in placements(self.schedule) for weight in placed.weights}

    def randomise(self, advance: Callable[[int], None]) -> None:
        """Seeded by each tensor's name. Matrices have standard deviation 1/sqrt(columns) and are made on the device.

        However a tensor is sharded over ranks, it has the same values. Those of `_damped` are smaller.
        """
        device, target = self.device, self.schedule.target
        binary = device.compile(render_support(device.prelude, target), target.architecture)
        fill, fill_codes, fill_lossless = (
            device.load(binary, name, SUPPORT_THREADS) for name in ("fill_random", "fill_codes", "fill_lossless")
        )
        blocks, damped = _FILL_BLOCKS_PER_SM * device.sms, _damped(self.schedule)
        for placed in parts_of(self.schedule):
            experts = placed.weights[0].experts or 1
            for number, weight in enumerate(weight.on(self.rank) for weight in placed.weights):
                if weight.role != "matrix":
                    device.upload(self.address + placed.offset, pack_vector(placed, self._random_vector(weight)))
                    continue
                size, rows = tile_bytes(weight.columns, self._lanes, weight.encoding), weight.read_rows
                matrix = {
                    "to": self.address + placed.offset + number * size,
                    "tile_stride": len(placed.weights) * size,
                    "seed": (_seed(weight) + (self.rank * bool(weight.model_lanes) << 32)) % 2**64,
                    "expert_stride": placed.size,
                    "last_expert": experts - 1,
                    "first_row": rows.start,
                    "last_row": rows[-1],
                    "first_column": weight.read_columns.start,
                    "drawn_columns": len(weight.read_columns),
                    "rows": weight.rows,
                    "columns": weight.columns,
                }
                gain = _DAMPING if weight.names in damped else 1
                bound = gain * math.sqrt(3 / weight.all_columns)
                if isinstance(weight.encoding, ScaledEncoding):
                    deviation = gain / math.sqrt(weight.all_columns)
                    codes = self._layout.random_codes(weight.encoding, weight.columns, deviation)
                    fill_codes.launch(abi.FILL_CODES.native(**matrix, **codes), blocks)
                elif weight.encoding:
                    base = lossless.random_base(bound)
                    fill_lossless.launch(abi.FILL_LOSSLESS.native(**matrix, base=base, bound=bound), blocks)
                else:
                    fp16 = self.schedule.weight_type == "fp16"
                    fill.launch(abi.FILL.native(**matrix, fp16=fp16, bound=bound), blocks)
            advance(experts * placed.size)

    def _random_vector(self, weight: Weight) -> NDArray[Any]:
        random, rows = np.random.default_rng(_seed(weight) + self.rank * bool(weight.model_lanes)), weight.read_rows
        if weight.by_group:  # Ranks that do without the order then compute the same.
            return np.arange(weight.rows)
        if len(weight.shape) == 1 and weight.bound:  # A vocabulary map, which here takes the first tokens.
            return np.zeros(weight.rows)
        if weight.bound:  # Each row lists different numbers.
            count, listed = weight.shape
            steps = random.integers(1, max(2, weight.bound // listed), (count, listed)).cumsum(axis=1)
            return np.asarray((random.integers(weight.bound, size=(count, 1)) + steps).reshape(-1) % weight.bound)
        drawn = random.normal(weight.role == "gain", _VECTOR_SPREAD, (weight.experts or 1, weight.all_rows))
        own: NDArray[Any] = drawn[:, np.minimum(rows.start + np.arange(weight.rows), rows[-1])]
        return own.astype(WEIGHT_TYPES[self.schedule.weight_type])

    def read(self, weight: Weight) -> NDArray[Any]:
        """A weight as the device holds it, [rows, columns] or [rows]."""
        placed = self.placed[weight := weight.on(0)]
        data = np.empty(placed.size, np.uint8)
        self.device.download(self.address + placed.offset, data)
        if weight.role != "matrix":
            return data.view(np.float32)[: weight.rows]
        size = tile_bytes(weight.columns, self._lanes, weight.encoding)
        tiles = data.reshape(-1, len(placed.weights), size)[:, placed.weights.index(weight)]
        if isinstance(weight.encoding, ScaledEncoding):
            return self._layout.unpack_quantised(tiles, weight.encoding).values()[: weight.rows, : weight.columns]
        matrix = self._expand(tiles) if weight.encoding else self._layout.unpack(tiles, self.schedule.weight_type)
        return matrix[: weight.rows, : weight.columns]

    def place_overflow(self, compressed: lossless.Compressed) -> NDArray[np.uint8]:
        """Uploads what its pieces have no room for, and gives the tiles that point there."""
        if not compressed.overflow.size:
            return compressed.tiles(0)
        address = self.device.allocate(compressed.overflow.nbytes)
        self.device.upload(address, compressed.overflow)
        return compressed.tiles(address - self.address)

    def _expand(self, tiles: NDArray[np.uint8]) -> NDArray[Any]:
        offsets = lossless.overflow_offsets(tiles, self._lanes)
        overflow = np.empty((len(offsets), self._lanes, QUAD), np.uint32)
        for offset, corrections in zip(offsets, overflow, strict=True):
            self.device.download(self.address + offset, corrections)
        return lossless.expand(tiles, overflow, self.schedule.target.isa.fragment)


def _damped(schedule: Schedule) -> set[tuple[str, ...]]:
    """In a model with experts, the names of the first matrices after each attention.

    Random attention averages away what differs between tokens and keeps what they share. Undamped, that outgrows the
    rest within a few layers, and from there on all tokens take much the same experts.
    """
    names: set[tuple[str, ...]] = set()
    if not any(routine.router for routine in schedule.routines):
        return names
    attended: set[Value] = set()
    for _, task in schedule.tasks():
        follows = not attended.isdisjoint(awaited(task))
        if follows and task.stream:
            names.update(weight.names for parts in task.stream.weights.copies for part in parts for weight in part)
        elif follows or task.head_layout(schedule, 0):
            attended.update(task.values)
    return names


def _seed(weight: Weight) -> int:
    name = weight.names[0] + (f" {weight.expert} {weight.pattern}" if weight.experts or weight.pattern else "")
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def read_back(ranks: Sequence[DeviceWeights], weight: Weight) -> NDArray[Any]:
    """A weight of the model's own graph or of the ranks', from the ranks that hold it."""
    held = ranks[0].placed
    if weight.on(0) in held:
        return ranks[weight.rank].read(weight)
    if weight.by_group and weight.role != "matrix":  # A random one, which the ranks do without.
        return np.arange(weight.rows)
    plain = partial(replace, encoding=None, by_group=False)  # A share that cuts through a group of columns is 16-bit.
    sharded = next(
        x for x in held if x.names == weight.names and plain(weight) == plain(x, row_share=None, column_share=None)
    )
    share, axis = (sharded.row_share, 0) if sharded.row_share else (sharded.column_share, 1)
    assert share is not None
    parts = {
        span: rank.read(sharded).take(range(span[1] - span[0]), axis)
        for rank, span in zip(ranks, share.spans, strict=True)
    }
    return np.concatenate(list(parts.values()), axis)
