"""bf16 in 12.25 bits, with every weight exact.

A weight's low byte is kept whole. Its high byte has the sign and the top seven bits of the exponent, and becomes a code
of four bits: the sign, and three bits that count up from a base. Each row of a piece has its own base, which gives it a
window of 16 exponents that ends at its largest weight. An escape is a weight outside the window. Its code gets the low
three of the seven bits right, and a correction of four bits flips those of the others that are wrong.

A piece's header has the bases and lists its corrections. A piece with more than the list holds overflows: the header
then says where in memory there is a correction for every weight. So a piece has one size whatever its weights are, and
the schedule needs none of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogen.ir.encoding import Encoding
from kogen.ir.geometry import ELEMENT_BYTES, LANE_BYTES, QUAD, TILE_ROWS, round_up
from kogen.target.isa import ISAS, FragmentLayout
from kogen.target.schema import Costs

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]

WIDEST_FRAGMENT = max((isa.fragment for isa in ISAS), key=lambda fragment: fragment.lanes)
RANDOM_ESCAPE_RATE = 1e-4  # Trained models have about as many: `python -m benchmarks.lossless`.
_LEAST_SAVING = 0.1  # Of a matrix's bytes. Below that, decoding costs what is saved.
_LANE_COLUMNS = 8
_STEPS = 7  # From a base to the top of its window.
_OVERFLOWS = 0x80  # Set in each base of a piece.
_CODE_BITS, _CORRECTED_BITS = np.uint32(0x87878787), np.uint32(0x78787878)  # Of four high bytes.
_NIBBLE_SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)


class Lossless(Encoding):
    name = "lossless"
    bits = 12
    group_columns = bundle_pieces = 1
    bytes_per_weight = 12.25 / 8
    device_type = "Lossless"
    template = "encodings/lossless.j2"
    prefill_type = "LosslessWeights"
    prefill_rows = 128

    def header_bytes(self, piece_columns: int) -> int:
        return piece_columns // 4

    def gains_on(self, columns: int) -> bool:
        """On every target. A row is padded to whole pieces, and the kernel can skip only whole fragments of them."""
        padded = round_up(columns, QUAD * WIDEST_FRAGMENT.lanes) * self.bytes_per_weight
        return columns % WIDEST_FRAGMENT.lanes == 0 and padded <= (1 - _LEAST_SAVING) * columns * ELEMENT_BYTES

    def holds_shards(self, spans: Sequence[tuple[int, int]], columns: int) -> bool:
        """The zeros that fill a short shard would all be escapes."""
        return self.gains_on(columns) and all(stop - start == columns for start, stop in spans)

    def decode_cycles(self, costs: Costs) -> float:
        return costs.fp8_cycles  # It takes about as many instructions.

    def checked_row_bytes(self, pieces: int, piece_columns: int) -> int:
        return pieces * piece_columns * 49 // 32


LOSSLESS = Lossless()


def random_base(bound: float) -> int:
    """The base under which about `RANDOM_ESCAPE_RATE` of uniform weights within this `bound` are escapes."""
    return round((math.log2(RANDOM_ESCAPE_RATE * bound) + 127) / 2)


def _piece_type(lanes: int) -> np.dtype[Any]:
    """The kernel's `LosslessPiece`. Eight low bytes, or a word of codes, are a lane's part of a fragment."""
    listed = (LOSSLESS.header_bytes(QUAD * lanes) - TILE_ROWS) // 2
    return np.dtype(
        [
            ("bases", "u1", TILE_ROWS),
            ("escapes", "u2", listed),
            ("low", "u8", (2, lanes, 2)),
            ("codes", "u4", (lanes, QUAD)),
        ]
    )


def _overflows(pieces: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(pieces["bases"][..., 0] >= _OVERFLOWS)


def _overflow_places(pieces: NDArray[Any]) -> NDArray[np.int64]:
    """A view of each header's last eight bytes. They count a lane's loads from the start of the weights."""
    return np.asarray(pieces["escapes"][..., -4:].view(np.int64)[..., 0])


@dataclass(frozen=True)
class Compressed:
    """`pieces` is [tile, piece]. `overflow` is [piece that overflows, lane, fragment]: all its corrections."""

    pieces: NDArray[Any]
    overflow: Words
    escapes: int

    def tiles(self, overflow_offset: int) -> Bytes:
        """A row of bytes for each tile, if `overflow` lies so many bytes after the start of the weights."""
        places = overflow_offset // LANE_BYTES + self.overflow.shape[1] * np.arange(len(self.overflow))
        _overflow_places(self.pieces)[_overflows(self.pieces)] = places
        return self.pieces.view(np.uint8)


def compress(weights: NDArray[Any], fragment: FragmentLayout) -> Compressed:
    """Weights of another type are first rounded to bf16. What lies past the last column need not decode to zero."""
    matrix = np.ascontiguousarray(weights, ml_dtypes.bfloat16).view(np.uint16)
    lanes, (rows, columns) = fragment.lanes, matrix.shape
    if rows % TILE_ROWS or columns % (QUAD * lanes):
        matrix = np.pad(matrix, ((0, -rows % TILE_ROWS), (0, -columns % (QUAD * lanes))))
    tiles, count = len(matrix) // TILE_ROWS, matrix.shape[1] // (QUAD * lanes)

    high = (matrix >> 8).astype(np.uint8).reshape(len(matrix), count, -1)
    bases = np.maximum((high & 0x7F).max(axis=2, keepdims=True), _STEPS) - _STEPS
    codes = (high - bases) & _STEPS | high & 0x80
    wrong = ((codes + bases) ^ high).reshape(len(matrix), -1)
    wrong[:, columns:] = 0

    # A word has four bits for each of a lane's eight columns, so a second four lie between the first.
    first, second = _halves(codes)
    code_words = first | second >> 4 | second << 28
    first, second = _halves(wrong)
    corrections = _to_lanes(first >> 3 | second << 1, tiles, count, fragment)

    pieces = np.zeros((tiles, count), _piece_type(lanes))
    pieces["bases"] = bases.reshape(tiles, TILE_ROWS, count).swapaxes(1, 2)
    pieces["codes"] = _to_lanes(code_words, tiles, count, fragment)
    low = _to_lanes(matrix.astype(np.uint8).view(np.uint64), tiles, count, fragment)
    pieces["low"] = low.reshape(tiles, count, lanes, 2, 2).swapaxes(2, 3)
    _list_escapes(pieces.reshape(-1), corrections.reshape(-1, lanes * QUAD))
    return Compressed(pieces, corrections[_overflows(pieces)], int(np.count_nonzero(wrong)))


def _halves(each_byte: Bytes) -> tuple[Words, Words]:
    words = each_byte.reshape(-1).view(np.uint32)
    return words[::2], words[1::2]


def _lane_order(fragment: FragmentLayout, count: int) -> NDArray[np.intp]:
    """[piece, lane, fragment]: which eight columns of a tile lie there, counted row by row."""
    rows, parts = np.transpose(fragment.places())
    numbers = np.arange(count * QUAD * fragment.lanes).reshape(TILE_ROWS, count, QUAD, -1)
    return np.asarray(numbers[rows, :, :, parts].swapaxes(0, 1))


def _to_lanes(items: NDArray[Any], tiles: int, count: int, fragment: FragmentLayout) -> NDArray[Any]:
    """[tile, piece, lane, fragment], from one item for each eight columns of a matrix."""
    return items.reshape(tiles, -1).take(_lane_order(fragment, count), axis=1)


def _list_escapes(pieces: NDArray[Any], corrections: Words) -> None:
    """An entry of the list has a correction's place among those of its piece, and then its four bits."""
    room = pieces["escapes"].shape[1]
    overflows = np.count_nonzero(corrections, axis=1) > room  # These are not taken apart, which bounds the work.
    piece, word = np.nonzero((corrections != 0) & ~overflows[:, None])
    nibbles = corrections[piece, word, None] >> _NIBBLE_SHIFTS & 0xF
    found, place = np.nonzero(nibbles)
    piece, entries = piece[found], (word[found] * _LANE_COLUMNS + place) << 4 | nibbles[found, place]
    overflows |= np.bincount(piece, minlength=len(pieces)) > room
    turn, listed = np.arange(len(piece)) - np.searchsorted(piece, piece), ~overflows[piece]
    pieces["escapes"][piece[listed], turn[listed]] = entries[listed]
    pieces["bases"][overflows] |= _OVERFLOWS


def overflow_offsets(tiles: Bytes, lanes: int) -> list[int]:
    """For each piece of these tiles that overflows, the bytes from the start of the weights to its corrections."""
    pieces = np.ascontiguousarray(tiles).view(_piece_type(lanes))
    return [int(place) * LANE_BYTES for place in _overflow_places(pieces)[_overflows(pieces)]]


def expand(tiles: Bytes, overflow: Words, fragment: FragmentLayout) -> NDArray[Any]:
    """The bf16 matrix, with its padding, as the kernel decodes it."""
    pieces = np.ascontiguousarray(tiles).view(_piece_type(fragment.lanes))
    overflows, order = _overflows(pieces), _lane_order(fragment, pieces.shape[1]).reshape(-1).argsort()

    corrections = np.zeros((*pieces.shape, fragment.lanes * QUAD), np.uint32)
    tile, piece, turn = np.nonzero(pieces["escapes"] * ~overflows[..., None])
    entries = pieces["escapes"][tile, piece, turn].astype(np.uint32)
    np.bitwise_or.at(corrections, (tile, piece, entries >> 7), (entries & 0xF) << (entries >> 4 & 7) * 4)
    corrections[overflows] = overflow.reshape(-1, fragment.lanes * QUAD)

    def in_rows(items: NDArray[Any]) -> NDArray[Any]:
        return items.reshape(len(pieces), -1).take(order, axis=1).reshape(len(pieces) * TILE_ROWS, pieces.shape[1], -1)

    codes, corrections = in_rows(pieces["codes"]), in_rows(corrections)
    bases = pieces["bases"].swapaxes(1, 2).reshape(*codes.shape[:2], 1, 1) % _OVERFLOWS * np.uint32(0x01010101)
    high = (np.stack([codes, codes << 4 | codes >> 28], axis=-1) & _CODE_BITS) + bases
    high ^= np.stack([corrections << 3, corrections >> 1], axis=-1) & _CORRECTED_BITS
    low = in_rows(pieces["low"].swapaxes(2, 3)).view(np.uint8).reshape(len(codes), -1)
    return np.asarray((high.view(np.uint8).reshape(low.shape).astype(np.uint16) << 8 | low).view(ml_dtypes.bfloat16))
