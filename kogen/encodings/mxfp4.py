"""MXFP4: e2m1 codes, with a power of two (e8m0) as the scale of each 32 columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.config import Config
from kogen.checkpoint.shards import Entry
from kogen.checkpoint.stored import DAMAGED, Declared, Form, Search, StoredFormat, StoredQuantised, in_layers, require
from kogen.errors import CheckpointError
from kogen.ir.encoding import QuantisedMatrix, RandomFill, ScaledEncoding, stored_places
from kogen.ir.geometry import QUAD
from kogen.ir.weights import Weight
from kogen.target.isa import FragmentLayout
from kogen.target.schema import Costs

LARGEST_SCALE = 160  # In e8m0. The kernel folds a scale into a bf16 that has no room for more.
EXPONENT_TYPES = ("U8", "F8_E8M0")
E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_GROUP = 32
_E8M0_BIAS, _E8M0_NAN = 127, 0xFF
_EXPONENT_SHIFT = 254 - LARGEST_SCALE  # From an e8m0 scale to the exponent that the kernel multiplies by.
# A word's four pairs of codes, of which `tiny` makes bf16 in the fewest shifts and masks. The second of a pair lies 16
# bits further round.
_FIRST_PLACES = ((6, 7, 8, 15), (0, 1, 2, 9), (28, 29, 30, 5), (10, 3, 4, 11))
_PAIR_TYPES = ("I8", "U8")


class E2m1(ScaledEncoding):
    """What MXFP4 and NVFP4 share."""

    bits = 4
    scale_type = np.dtype(np.uint8)
    quantiser = None

    def scale_columns(self, columns: int) -> int:
        return self.group_columns

    def bit_places(self, fragment: FragmentLayout) -> Sequence[Sequence[int]]:
        if fragment.e2m1_nibbles:
            return [stored_places(self.bits)[nibble] for nibble in fragment.e2m1_nibbles]
        return [[(bit + half) % 32 for bit in bits] for bits in _FIRST_PLACES for half in (0, 16)]

    def for_block(self, block: tuple[int, int] | None) -> ScaledEncoding:
        return self

    def zero_bytes(self, scales: NDArray[Any]) -> NDArray[np.uint8]:
        return np.zeros(scales.shape, np.uint8)


class Mxfp4(E2m1):
    name = "mxfp4"
    device_type = "Mxfp4"
    template = "encodings/mxfp4.j2"
    column_multiple = group_columns = _GROUP
    bundle_pieces = 1
    bytes_per_weight = 1 / 2 + 1 / _GROUP

    def dequantise(self, codes: NDArray[np.uint8], scales: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(E2M1_VALUES[codes] * scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32))

    def bundle_groups(self, piece_columns: int) -> int:
        return piece_columns // _GROUP

    def pack_scales(self, matrix: QuantisedMatrix, bundles: int, piece_columns: int) -> NDArray[Any]:
        return np.asarray(matrix.scales + _EXPONENT_SHIFT)

    def unpack_scales(self, scales: NDArray[Any], piece_columns: int) -> NDArray[Any]:
        return np.asarray(np.maximum(scales, _EXPONENT_SHIFT) - _EXPONENT_SHIFT)

    def order_scales(self, scales: NDArray[Any]) -> NDArray[Any]:
        """A word has the scales of one group of each of a piece's four fragments."""
        return scales.reshape(*scales.shape[:3], QUAD, -1).swapaxes(3, 4)

    def random_fill(self, deviation: float) -> RandomFill:
        scale = deviation / math.sqrt(np.mean(E2M1_VALUES**2))
        return RandomFill(0xF, 0, (round(math.log2(scale)) + _E8M0_BIAS + _EXPONENT_SHIFT) * 0x01010101)

    def decode_cycles(self, costs: Costs) -> float:
        return costs.mxfp4_cycles

    def checked_row_bytes(self, pieces: int, piece_columns: int) -> int:
        return pieces * piece_columns * 17 // 32


MXFP4 = Mxfp4()
MXFP4_FORM = Form(MXFP4, _GROUP)


@dataclass(frozen=True, kw_only=True)
class _StoredMxfp4(StoredQuantised):
    def quantised(self, weight: Weight) -> QuantisedMatrix:
        """The stored rows are the outputs, also where the 16-bit tensor is transposed."""
        codes, scales = self.read_codes(weight, transposed=False), self.read_scales(weight).view(np.uint8)
        if (largest := int(scales.max())) > LARGEST_SCALE:
            found = "that is NaN" if largest == _E8M0_NAN else f"of 2^{largest - _E8M0_BIAS}"
            raise CheckpointError(
                f"{self.scales.file}: {self.scales.name} has a scale {found}, and the limit is "
                f"2^{LARGEST_SCALE - _E8M0_BIAS}; {DAMAGED}"
            )
        return QuantisedMatrix(MXFP4, codes, scales, _GROUP)


class Mxfp4Format(StoredFormat):
    """Two codes a byte, as NAME_blocks and NAME_scales, or under the 16-bit tensor's own name."""

    methods = ("mxfp4",)
    modelopt_algorithms = ()
    element_types = ()

    def declared(self, config: Config, keys: tuple[str, ...], method: str) -> Declared:
        return Declared(dense=None, experts=MXFP4_FORM, block=None)

    def find(self, name: str, weight: Weight, search: Search) -> StoredQuantised | None:
        if not (entry := search.entries.get(name)):
            blocks = search.entries.get(f"{name}_blocks")
            return _in_blocks(blocks, search.first_of(blocks, [f"{name}_scales"]), weight) if blocks else None
        if weight.transposed or entry.dtype not in _PAIR_TYPES:
            return None
        halved = entry.shape == (*weight.stored_shape[:-1], weight.shape[-1] // 2)
        if halved or entry.name.removesuffix("weight") + "scale" in search.entries:
            return _in_pairs(entry, search.scales_of(entry), weight)
        return None


def _groups(entry: Entry, weight: Weight) -> int:
    columns = weight.shape[not weight.transposed]
    if columns % _GROUP:
        raise CheckpointError(
            f"{entry.file}: {entry.name} is MXFP4, but {_GROUP} does not divide its {columns} columns"
        )
    return columns // _GROUP


def _in_blocks(blocks: Entry, scales: Entry, weight: Weight) -> StoredQuantised:
    shape = (*weight.stored_shape[:-2], weight.shape[weight.transposed], _groups(blocks, weight))
    require(blocks, (*shape, _GROUP // 2), ("U8",))
    return _stored(blocks, scales, shape)


def _in_pairs(entry: Entry, scales: Entry, weight: Weight) -> StoredQuantised:
    rows, groups = weight.stored_shape[:-1], _groups(entry, weight)
    require(entry, (*rows, groups * _GROUP // 2), _PAIR_TYPES)
    return _stored(entry, scales, (*rows, groups))


def _stored(codes: Entry, scales: Entry, scales_shape: tuple[int, ...]) -> StoredQuantised:
    require(scales, scales_shape, EXPONENT_TYPES)
    return _StoredMxfp4(codes, encoding=MXFP4, scales=in_layers(scales, *scales_shape[-2:]), block=(1, _GROUP))
