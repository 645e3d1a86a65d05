"""The units in which weights and the KV cache are laid out. Only the lanes of a warp differ between targets.

A fragment is one tile's rows over as many columns as a warp has lanes: 16 bytes for each lane. Quantised weights come
in pieces: the codes of the fragments that a warp takes from a stage. A bundle is a header, such as some scales, and its
pieces; a tile's last bundle may lack pieces.
"""

from __future__ import annotations

from kogen.ir.encoding import Encoding, ScaledEncoding
from kogen.ir.weights import Weight
from kogen.target.isa import CACHE_LINE_BYTES, FRAGMENT_ROWS, WIDEST_LOAD_BYTES

ELEMENT_BYTES, FLOAT_BYTES = 2, 4
TILE_ROWS = FRAGMENT_ROWS  # A tile: this many output rows of a matrix, over all of its columns.
LANE_BYTES = WIDEST_LOAD_BYTES
ALIGNMENT = CACHE_LINE_BYTES  # Buffers that are polled start on a multiple of these bytes, away from each other.
QUAD = 4  # Exchanged words that one thread polls with one load; also the fragments that a warp takes from a stage.
SET_ROWS = FRAGMENT_ROWS  # Tokens that one `inner_product` serves.
MAX_ROWS = 2 * SET_ROWS  # Tokens in a step.
PAGE_TOKENS = 256  # The positions in a page of the cache.
MAX_BATCH_VOCABULARY = 1 << 26  # The bits above a token's id tell the host about drafts.
EXCHANGE_BUFFERS = 2  # An exchange is double-buffered.
MAX_LINKED_LAYERS = 250  # A link's buffer may be unused for a whole token, and its 8-bit tag counts every region.


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def piece_bytes(lanes: int, encoding: Encoding) -> int:
    return TILE_ROWS * QUAD * lanes * encoding.bits // 8


def scale_bytes(lanes: int, encoding: Encoding) -> int:
    """Of a bundle, or of whatever else its header has."""
    return encoding.header_bytes(QUAD * lanes)


def tile_bytes(columns: int, lanes: int, encoding: Encoding | None = None) -> int:
    if encoding:
        pieces = ceil_div(columns, QUAD * lanes)
        bundles = ceil_div(pieces, encoding.bundle_pieces)
        return pieces * piece_bytes(lanes, encoding) + bundles * scale_bytes(lanes, encoding)
    return round_up(columns, lanes) * TILE_ROWS * ELEMENT_BYTES


def stored_bytes(weight: Weight) -> float:
    """As a checkpoint has it."""
    elements = weight.rows * (weight.columns if weight.role == "matrix" else 1)
    return elements * (weight.encoding.bytes_per_weight if weight.encoding else ELEMENT_BYTES)


def share_of(count: int, part: int, parts: int) -> range:
    """How tiles are sharded over blocks, and blocks over dies."""
    return range(ceil_div(part * count, parts), ceil_div((part + 1) * count, parts))


def packing(encoding: Encoding | None, long_places: bool = False) -> int:
    """How many times a stage's columns one place in the ring holds: what fits in 16 bits, or what first fills it."""
    bits = encoding.bits if encoding else 8 * ELEMENT_BYTES
    return ceil_div(8 * ELEMENT_BYTES, bits) if long_places else 8 * ELEMENT_BYTES // bits


def is_scaled(encoding: Encoding | None) -> bool:
    """Such weights have a product of their own, in which they are the large operand."""
    return isinstance(encoding, ScaledEncoding)


def is_four_bit(encoding: Encoding | None) -> bool:
    """Their products are bound by arithmetic and not by memory."""
    return encoding is not None and encoding.bits == 4


def span_stages(chunk_stages: int, encoding: Encoding | None) -> int:
    """The stages of the operand that meet all tiles of a group before the next do. A chunk has one span or several."""
    return min(chunk_stages, packing(encoding)) if is_scaled(encoding) else chunk_stages
