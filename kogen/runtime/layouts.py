"""A matrix as the kernels read it: a row of bytes for each tile, in the order of the lanes."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.codes import CODES_A_BYTE, E8M0_BIAS, LARGEST_MXFP4_SCALE, VALUES, Coded, row_runs
from kogen.ir.geometry import (
    BUNDLE_PIECES,
    CODE_BITS,
    QUAD,
    TILE_ROWS,
    bundle_groups,
    ceil_div,
    piece_bytes,
    scale_bytes,
    tile_bytes,
)
from kogen.ir.weights import Encoding
from kogen.target.isa import FragmentLayout

NARROW: dict[str, Any] = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}
Bytes = NDArray[np.uint8]
_LANE_COLUMNS = 8
_MXFP4_HALF = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))  # templates/library/codes.j2 says why.
# By the bits of a code: for each column of a word, where they lie, lowest first.
_PLACES = {
    8: [list(range(first, first + 8)) for first in range(0, 32, 8)],
    4: [[bit + half for bit in bits] for bits in _MXFP4_HALF for half in (0, 16)],
}
_EXPONENT_SHIFT = 254 - LARGEST_MXFP4_SCALE  # From an e8m0 scale to the exponent that the kernel multiplies by.
_FP8_NAN = 0x7F
_RANDOM_FP8 = (0x9F, 0x40)  # The bits of a random code that are kept, and those that are set.


def _spread(encoding: Encoding) -> NDArray[np.uint32]:
    """[column, code]"""
    codes, places = np.arange(len(VALUES[encoding])), _PLACES[CODE_BITS[encoding]]
    return np.array([sum((codes >> n & 1) << bit for n, bit in enumerate(bits)) for bits in places], "u4")


@cache
def _word_tables(encoding: Encoding) -> NDArray[np.uint32]:
    """For either half of a stored word and each value of it, its bits in the kernel's word."""
    bits, spread, halves = CODE_BITS[encoding], _spread(encoding), np.arange(1 << 16)
    tables = np.zeros((2, len(halves)), np.uint32)
    for column in range(32 // bits):
        half, shift = divmod(column * bits, 16)
        tables[half] |= spread[column, halves >> shift & (1 << bits) - 1]
    return tables


class Layout:
    def __init__(self, fragment: FragmentLayout) -> None:
        self._lanes = fragment.lanes
        self._rows, self._parts = np.transpose(fragment.places())
        self._lane_order = cache(self._find_lane_order)

    def _deal(self, matrix: NDArray[Any], columns: int) -> NDArray[Any]:
        """[tile, fragment, lane, column], with zeros up to a whole tile and a multiple of `columns`."""
        rows_short, columns_short = -len(matrix) % TILE_ROWS, -matrix.shape[1] % columns
        padded = np.pad(matrix, ((0, rows_short), (0, columns_short))) if rows_short or columns_short else matrix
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

    def _find_lane_order(self, pieces: int, encoding: Encoding) -> NDArray[np.intp]:
        """For each place among a tile's codes, which eight columns lie there, counted row by row."""
        numbers = np.arange(TILE_ROWS * pieces * QUAD * self._lanes // _LANE_COLUMNS)
        parts = numbers.reshape(TILE_ROWS, pieces * QUAD, -1).transpose(1, 0, 2)[:, self._rows, self._parts]
        fragments = 16 // CODE_BITS[encoding]  # In a lane's Words.
        return parts.reshape(-1, fragments, self._lanes).transpose(0, 2, 1).reshape(-1)

    def _bundle_bytes(self, encoding: Encoding) -> int:
        return scale_bytes(self._lanes, encoding) + BUNDLE_PIECES[encoding] * piece_bytes(self._lanes, encoding)

    def pack_coded(self, coded: Coded) -> Bytes:
        encoding, (rows, width) = coded.encoding, coded.codes.shape
        columns = width * CODES_A_BYTE[encoding]
        tiles, bundles = ceil_div(rows, TILE_ROWS), ceil_div(columns, BUNDLE_PIECES[encoding] * QUAD * self._lanes)
        pieces = bundles * BUNDLE_PIECES[encoding]
        padded = np.zeros((tiles * TILE_ROWS, pieces * piece_bytes(self._lanes, encoding) // TILE_ROWS), np.uint8)
        padded[:rows, :width] = coded.codes
        if CODE_BITS[encoding] < 8:  # The kernel takes whole bytes as they are stored.
            halves, words, (low, high) = padded.view(np.uint16), padded.view(np.uint32), _word_tables(encoding)
            for run in row_runs(padded):
                words[run] = low.take(halves[run, ::2]) | high.take(halves[run, 1::2])
        items = padded.view(f"u{CODE_BITS[encoding]}").reshape(tiles, -1)  # Eight codes have a byte for each bit.
        codes = items.take(self._lane_order(pieces, encoding), axis=1).view(np.uint8).reshape(tiles, bundles, -1)

        own = _device_scales(coded).repeat(bundles if encoding == "fp8" else 1, axis=1)
        scales = np.zeros((tiles * TILE_ROWS, bundles * bundle_groups(self._lanes, encoding)), own.dtype)
        scales[: len(own), : own.shape[1]] = own
        laid = np.ascontiguousarray(self._in_bundles(scales, encoding)).reshape(tiles, bundles, -1).view(np.uint8)
        whole = np.concatenate([laid, codes], axis=2).reshape(tiles, -1)
        return whole[:, : tile_bytes(columns, self._lanes, encoding)]

    def _in_bundles(self, scales: NDArray[Any], encoding: Encoding) -> NDArray[Any]:
        """A view of [rows, groups] in the kernel's order. MXFP4 has a word for a group of each of four fragments."""
        tiles, groups = len(scales) // TILE_ROWS, bundle_groups(self._lanes, encoding)
        if encoding == "mxfp4":
            return scales.reshape(tiles, TILE_ROWS, -1, QUAD, groups // QUAD).transpose(0, 2, 1, 4, 3)
        return scales.reshape(tiles, TILE_ROWS, -1, groups).transpose(0, 2, 3, 1)

    def unpack_coded(self, tiles: Bytes, encoding: Encoding) -> Coded:
        size, first, bits = self._bundle_bytes(encoding), scale_bytes(self._lanes, encoding), CODE_BITS[encoding]
        bundles = np.pad(tiles, ((0, 0), (0, -tiles.shape[1] % size))).reshape(len(tiles), -1, size)
        words = bundles[..., first:].copy().view("u4").reshape(len(tiles), -1, self._lanes, 16 // bits, bits // 4)
        words = words.transpose(0, 1, 3, 2, 4).reshape(len(tiles), -1, self._lanes, bits // 4)
        found = [sum((words >> bit & 1) << n for n, bit in enumerate(places)) for places in _PLACES[bits]]
        codes = self._collect(np.stack(found, 4).astype(np.uint8).reshape(*words.shape[:3], _LANE_COLUMNS))

        laid = bundles[..., :first].copy().view("u1" if encoding == "mxfp4" else "f4")
        scales = np.empty((len(codes), laid.size // len(codes)), laid.dtype)
        view, group = self._in_bundles(scales, encoding), codes.shape[1] // scales.shape[1]
        view[...] = laid.reshape(view.shape)
        if encoding == "mxfp4":
            codes, scales = codes[:, ::2] | codes[:, 1::2] << 4, np.maximum(scales, _EXPONENT_SHIFT) - _EXPONENT_SHIFT
        return Coded(encoding, codes, scales, group)

    def random_codes(self, encoding: Encoding, columns: int, deviation: float) -> dict[str, int]:
        """What `fill_codes` needs for weights of about this standard deviation."""
        keep, fixed = (15, 0) if encoding == "mxfp4" else _RANDOM_FP8
        spread, codes = _spread(encoding), np.arange(len(VALUES[encoding])) & keep | fixed
        scale = deviation / math.sqrt(np.mean(VALUES[encoding][codes] ** 2))
        exponents = (round(math.log2(scale)) + E8M0_BIAS + _EXPONENT_SHIFT) * 0x01010101
        return {
            "lane_words": CODE_BITS[encoding] // QUAD,
            "scale_words": scale_bytes(self._lanes, encoding) // 4,
            "bundle_words": self._bundle_bytes(encoding) // 4,
            "tile_words": tile_bytes(columns, self._lanes, encoding) // 4,
            "keep": int(spread[:, keep].sum()),
            "set": int(spread[:, fixed].sum()),
            "scale": exponents if encoding == "mxfp4" else int(np.float32(scale).view(np.uint32)),
        }


def _device_scales(coded: Coded) -> NDArray[Any]:
    """Some kernels would read a code that is NaN as 480, so its scale becomes NaN, and an error when it is used."""
    if coded.encoding == "mxfp4":
        return np.asarray(coded.scales + _EXPONENT_SHIFT)
    if (sizes := coded.codes & _FP8_NAN).max() < _FP8_NAN:
        return coded.scales
    largest = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[1], coded.group), axis=1)
    return np.where(largest == _FP8_NAN, np.float32("nan"), coded.scales)
