"""Loads a checkpoint's weights into all ranks side by side.

The work is cut into pieces of a few rows, which several threads read, pack and upload. A piece serves every rank, so
each gets its own shard and no byte is read for one rank only to be dropped. NumPy and the drivers release the GIL.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.weights import WeightFiles
from kogen.encodings.lossless import LOSSLESS, Compressed
from kogen.ir.geometry import TILE_ROWS, tile_bytes
from kogen.ir.schedule import Schedule
from kogen.ir.weights import Weight
from kogen.runtime.layouts import Layout
from kogen.runtime.packing import DeviceWeights, Placed, pack_vector, placements

MAX_THREADS = 8
_PIECE_BYTES = 8 << 20  # In 16 bits: the most that a thread reads at a time.


@dataclass(frozen=True)
class _Piece:
    """Some rows of each weight of `placed`, and their offset among a rank's weights."""

    placed: Placed
    weights: tuple[Weight, ...]
    offset: int


def upload_weights(files: WeightFiles, ranks: Sequence[DeviceWeights], advance: Callable[[int], None]) -> None:
    """`advance` gets the bytes of each piece that is done. When this returns or raises, no thread is left."""
    schedule = ranks[0].schedule
    layout, numbers = Layout(schedule.target.isa.fragment), [rank.rank for rank in ranks]
    locks = {id(rank.device): threading.Lock() for rank in ranks}

    def upload(piece: _Piece) -> int:
        if any(weight.varies for weight in piece.weights):
            shards = _pack(files, piece, numbers, layout, schedule.weight_type)
        else:
            shards = repeat(next(_pack(files, piece, numbers[:1], layout, schedule.weight_type)))
        size = 0
        for rank, shard in zip(ranks, shards, strict=False):
            with locks[id(rank.device)]:
                data = shard if isinstance(shard, np.ndarray) else _with_overflow(rank, shard)
                rank.device.upload(rank.address + piece.offset, data)
            size += data.nbytes
        return size

    threads = min(MAX_THREADS, max(2, len(os.sched_getaffinity(0))))
    pool = ThreadPoolExecutor(threads, "kogen-upload")
    started: deque[Future[int]] = deque()
    try:
        for piece in _pieces(schedule):
            started.append(pool.submit(upload, piece))
            if len(started) > 4 * threads:
                advance(started.popleft().result())
        for future in started:
            advance(future.result())
    finally:
        pool.shutdown(cancel_futures=True)


def _with_overflow(rank: DeviceWeights, matrices: Sequence[Compressed]) -> NDArray[np.uint8]:
    tiles = [rank.place_overflow(matrix) for matrix in matrices]
    return np.stack(tiles, axis=1) if len(tiles) > 1 else tiles[0]


def _pieces(schedule: Schedule) -> Iterator[_Piece]:
    lanes = schedule.grid.lanes
    for placed in placements(schedule):
        first, count = placed.weights[0], len(placed.weights)
        if first.role != "matrix":
            yield _Piece(placed, placed.weights, placed.offset)
            continue
        stride = count * tile_bytes(first.columns, lanes, first.encoding)
        step = TILE_ROWS * max(1, _PIECE_BYTES // (count * tile_bytes(first.all_columns, lanes)))
        for row in range(0, first.rows, step):
            weights = tuple(weight.piece(row, step) for weight in placed.weights)
            yield _Piece(placed, weights, placed.offset + row // TILE_ROWS * stride)


def _pack(
    files: WeightFiles, piece: _Piece, ranks: Sequence[int], layout: Layout, weight_type: str
) -> Iterator[NDArray[Any] | tuple[Compressed, ...]]:
    """The piece as each of `ranks` holds it. Lossless matrices still lack the address of their overflow."""

    def compressed(weight: Weight) -> Iterator[Compressed]:
        return map(layout.pack_lossless, files.read_shards(weight, ranks))

    def tiles(weight: Weight) -> Iterator[NDArray[np.uint8]]:
        if weight.encoding:
            return map(layout.pack_quantised, files.read_quantised_shards(weight, ranks))
        return (layout.pack(rows, weight_type) for rows in files.read_shards(weight, ranks))

    if piece.weights[0].role != "matrix":
        return (pack_vector(piece.placed, values) for values in files.read_shards(piece.weights[0], ranks))
    if piece.weights[0].encoding == LOSSLESS:
        return zip(*map(compressed, piece.weights), strict=True)
    if len(piece.weights) == 1:
        return tiles(piece.weights[0])
    return (np.stack(matrices, axis=1) for matrices in zip(*map(tiles, piece.weights), strict=True))
