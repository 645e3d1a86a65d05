"""A matrix as the kernels read it: a row of bytes for each tile, in the order of the lanes."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.codes import VALUES, Coded
from kogen.dsl.graph import GROUP_COLUMNS, Encoding
from kogen.schedule.geometry import CODE_BITS, QUAD, TILE_ROWS, fragment_places, piece_bytes, round_up

NARROW: dict[str, Any] = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}
Bytes = NDArray[np.uint8]
_LANE_COLUMNS = 8
# For each code in 16 bits, where its bits lie, lowest first. templates/library/codes.j2 says why. Two such halves make
# a word: the first has the even columns, the second the odd ones.
_PLACES: dict[Encoding, tuple[tuple[int, ...], ...]] = {
    "fp8": ((4, 5, 6, 7, 8, 9, 10, 15), (0, 1, 2, 3, 12, 13, 14, 11)),
    "mxfp4": ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)),
}
_EXPONENT_SHIFT = 94  # From an e8m0 scale to the exponent that the kernel multiplies by.
_SCALE_ORDER = {"fp8": (0, 2, 3, 4, 1), "mxfp4": (0, 2, 1, 4, 3)}
_FP8_NAN = 0x7F
_RANDOM_FP8 = (0x9F, 0x40)  # The bits of a random code that are kept, and those that are set.


def _spread(encoding: Encoding) -> NDArray[np.uint16]:
    """[place, code]"""
    codes = np.arange(len(VALUES[encoding]))
    return np.array([sum((codes >> n & 1) << bit for n, bit in enumerate(bits)) for bits in _PLACES[encoding]], "u2")


class Layout:
    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._rows, self._parts = np.transpose(fragment_places(lanes))

    def _deal(self, matrix: NDArray[Any], columns: int) -> NDArray[Any]:
        """[tile, fragment, lane, column], with zeros up to a whole tile and a multiple of `columns`."""
        padded = np.pad(matrix, ((0, -len(matrix) % TILE_ROWS), (0, -matrix.shape[1] % columns)))
        items = padded.view(f"V{_LANE_COLUMNS * matrix.itemsize}")  # A lane's columns move as one.
        tiles = items.reshape(len(padded) // TILE_ROWS, TILE_ROWS, -1, self._lanes // _LANE_COLUMNS)
        dealt = np.ascontiguousarray(tiles.transpose(0, 2, 1, 3)[:, :, self._rows, self._parts])
        return dealt.view(matrix.dtype).reshape(*dealt.shape, _LANE_COLUMNS)

    def _collect(self, dealt: NDArray[Any]) -> NDArray[Any]:
        in_order = dealt.take(np.lexsort((self._parts, self._rows)), axis=2)
        rows = in_order.reshape(len(dealt), -1, TILE_ROWS, self._lanes).transpose(0, 2, 1, 3)
        return rows.reshape(len(dealt) * TILE_ROWS, -1)

    def pack(self, matrix: NDArray[Any], weight_type: str) -> Bytes:
        dealt = self._deal(np.ascontiguousarray(matrix, NARROW[weight_type]).view(np.uint16), self._lanes)
        return dealt.reshape(len(dealt), -1).view(np.uint8)

    def unpack(self, tiles: Bytes, weight_type: str) -> NDArray[Any]:
        dealt = np.ascontiguousarray(tiles).view(np.uint16).reshape(len(tiles), -1, self._lanes, _LANE_COLUMNS)
        return np.asarray(self._collect(dealt).view(NARROW[weight_type]))

    def pack_coded(self, coded: Coded) -> Bytes:
        encoding, columns = coded.encoding, QUAD * self._lanes
        spread, dealt = _spread(encoding), self._deal(np.ascontiguousarray(coded.codes), columns)
        tiles, pieces = len(dealt), dealt.shape[1] // QUAD
        pairs = dealt.reshape(*dealt.shape[:3], -1, len(spread), 2)
        halves = sum(table[pairs[..., place, :]] for place, table in enumerate(spread))
        fragments = 16 // CODE_BITS[encoding]  # In a lane's Words.
        words = np.reshape(halves, (tiles, -1, fragments, self._lanes, 8 // fragments)).transpose(0, 1, 3, 2, 4)
        codes = np.ascontiguousarray(words).reshape(tiles, pieces, -1).view(np.uint8)

        own = _device_scales(coded)
        scales = np.zeros((tiles * TILE_ROWS, pieces * columns // coded.group), own.dtype)
        scales[: len(own), : own.shape[1]] = own
        laid = self._scale_axes(scales, encoding).transpose(_SCALE_ORDER[encoding])
        return np.concatenate([codes, np.ascontiguousarray(laid).reshape(tiles, pieces, -1).view(np.uint8)], 2).reshape(
            tiles, -1
        )

    def _scale_axes(self, scales: NDArray[Any], encoding: Encoding) -> NDArray[Any]:
        """[tile, row, piece, fragment or 1, group]"""
        fragments = QUAD if encoding == "mxfp4" else 1
        groups = QUAD * self._lanes // GROUP_COLUMNS[encoding] // fragments
        return scales.reshape(len(scales) // TILE_ROWS, TILE_ROWS, -1, fragments, groups)

    def unpack_coded(self, tiles: Bytes, encoding: Encoding) -> Coded:
        pieces = tiles.reshape(len(tiles), -1, piece_bytes(self._lanes, encoding))
        size, fragments = QUAD * self._lanes * CODE_BITS[encoding], 16 // CODE_BITS[encoding]
        words = (
            pieces[..., :size].copy().view(np.uint16).reshape(len(tiles), -1, self._lanes, fragments, 8 // fragments)
        )
        halves = words.transpose(0, 1, 3, 2, 4).reshape(len(tiles), -1, self._lanes, 4 // fragments, 1, 2)
        found = [sum((halves >> bit & 1) << n for n, bit in enumerate(bits)) for bits in _PLACES[encoding]]
        codes = self._collect(np.concatenate(found, 4).astype(np.uint8).reshape(*halves.shape[:3], _LANE_COLUMNS))

        group, laid = GROUP_COLUMNS[encoding], pieces[..., size:].copy().view("f4" if encoding == "fp8" else "u1")
        scales = np.empty((len(codes), codes.shape[1] // group), laid.dtype)
        view = self._scale_axes(scales, encoding).transpose(_SCALE_ORDER[encoding])
        view[...] = laid.reshape(view.shape)
        if encoding == "mxfp4":
            scales = np.where(scales == 255, 255, np.maximum(scales, _EXPONENT_SHIFT) - _EXPONENT_SHIFT).astype("u1")
        return Coded(encoding, codes, scales, group)

    def random_codes(self, encoding: Encoding, columns: int) -> dict[str, int]:
        """What `fill_codes` needs for weights whose deviation is near 1/sqrt(columns)."""
        keep, fixed = _RANDOM_FP8 if encoding == "fp8" else (15, 0)
        spread, codes = _spread(encoding), np.arange(len(VALUES[encoding])) & keep | fixed
        scale = 1 / math.sqrt(columns * np.mean(VALUES[encoding][codes] ** 2))
        exponents = (round(math.log2(scale)) + 127 + _EXPONENT_SHIFT) * 0x01010101
        return {
            "lane_words": CODE_BITS[encoding] // QUAD,
            "piece_words": piece_bytes(self._lanes, encoding) // 4,
            "keep": int(spread[:, keep].sum()) * 0x10001,
            "set": int(spread[:, fixed].sum()) * 0x10001,
            "scale": int(np.float32(scale).view(np.uint32)) if encoding == "fp8" else exponents,
        }


def _device_scales(coded: Coded) -> NDArray[Any]:
    """What no scale can express becomes NaN or infinite, and so an error when it is used."""
    if coded.encoding == "mxfp4":
        return np.minimum(coded.scales.astype(np.int32) + _EXPONENT_SHIFT, 255).astype(np.uint8)
    broken = np.pad(
        coded.codes & _FP8_NAN == _FP8_NAN,
        ((0, 0), (0, round_up(coded.codes.shape[1], coded.group) - coded.codes.shape[1])),
    )
    return np.where(broken.reshape(len(broken), -1, coded.group).any(axis=2), np.float32("nan"), coded.scales)
