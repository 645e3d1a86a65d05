"""NVFP4: e2m1 codes, with an e4m3 scale for each 16 columns and an fp32 one for the whole tensor.

A task's rows may come from several tensors, so on the device each row of a bundle repeats its tensor's scale.
nvfp4_stored.py reads checkpoints.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogen.encodings.mxfp4 import E2M1_VALUES, E2m1
from kogen.ir.encoding import QuantisedMatrix, RandomFill
from kogen.ir.geometry import QUAD, ceil_div
from kogen.target.schema import Costs

GROUP = 16
_TWO_SCALES = np.dtype([("tensor", np.float32), ("block", np.uint8)], align=True)
_TENSOR_BYTES = 4
# The kernel's block scale has no sign and five bits of exponent, so that every e4m3 but zero is normal.
_MANTISSA_BITS, _BIAS = 3, 10
_BYTES = np.arange(256)
_BLOCK_SCALES = np.ldexp(1 + _BYTES % 8 / 8, (_BYTES >> _MANTISSA_BITS) - _BIAS).astype(np.float32)
_FROM_E4M3 = np.searchsorted(_BLOCK_SCALES, _BYTES[:0x7F].astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype("f4"))
_DECODE_SHARE = 1.2  # Of MXFP4's cycles: scales multiply the weights, and not their sums.


def from_e4m3(scales: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Of finite scales without a sign. Zero becomes 2^-10, so its codes must be made zero."""
    return np.asarray(_FROM_E4M3.astype(np.uint8)[scales])


def two_scales(blocks: NDArray[np.uint8], tensors: NDArray[Any]) -> NDArray[Any]:
    """The scales of a `QuantisedMatrix`, from those of its blocks in the kernel's form and a tensor's for each row."""
    both = np.empty(blocks.shape, _TWO_SCALES)
    both["block"], both["tensor"] = blocks, tensors
    return both


class Nvfp4(E2m1):
    """A row of a bundle has its block scales and then its tensor's. A word has one of each of a piece's fragments."""

    name = "nvfp4"
    device_type = "Nvfp4"
    template = "encodings/nvfp4.j2"
    column_multiple = group_columns = GROUP
    bundle_pieces = 4
    bytes_per_weight = 1 / 2 + 1 / GROUP

    def dequantise(self, codes: NDArray[np.uint8], scales: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(E2M1_VALUES[codes] * _BLOCK_SCALES[scales["block"]] * scales["tensor"])

    def bundle_groups(self, piece_columns: int) -> int:
        return self.bundle_pieces * piece_columns // GROUP + _TENSOR_BYTES

    def pack_scales(self, matrix: QuantisedMatrix, bundles: int, piece_columns: int) -> NDArray[Any]:
        (rows, groups), each = matrix.scales.shape, self.bundle_groups(piece_columns) - _TENSOR_BYTES
        blocks = np.pad(matrix.scales["block"], ((0, 0), (0, bundles * each - groups)))
        words = blocks.reshape(rows, bundles * self.bundle_pieces, QUAD, -1).swapaxes(2, 3).reshape(rows, bundles, each)
        tensors = matrix.scales["tensor"][:, :1].repeat(bundles, axis=1).view(np.uint8).reshape(rows, bundles, -1)
        return np.concatenate([words, tensors], axis=2).reshape(rows, -1)

    def unpack_scales(self, scales: NDArray[Any], piece_columns: int) -> NDArray[Any]:
        bundles = scales.reshape(len(scales), -1, self.bundle_groups(piece_columns))
        words = bundles[..., :-_TENSOR_BYTES].reshape(len(scales), -1, piece_columns // GROUP // QUAD, QUAD)
        tensors = bundles[:, 0, -_TENSOR_BYTES:].copy().view(np.float32)
        return two_scales(words.swapaxes(2, 3).reshape(len(scales), -1), tensors)

    def order_scales(self, scales: NDArray[Any]) -> NDArray[Any]:
        return scales

    def random_fill(self, deviation: float) -> RandomFill:
        """One word serves as four block scales and as a tensor's scale. The one that fits best has like bytes."""
        top = np.arange(32, 96)[:, None]
        low = top + np.arange(-8, 9)
        words = (top << 24 | low * 0x010101).astype(np.uint32)
        blocks = (3 * _BLOCK_SCALES[low] ** 2 + _BLOCK_SCALES[top] ** 2) / 4
        deviations = np.sqrt(blocks * np.mean(E2M1_VALUES**2)) * words.view(np.float32)
        return RandomFill(0xF, 0, int(words.flat[np.abs(np.log(deviations) - math.log(deviation)).argmin()]))

    def decode_cycles(self, costs: Costs) -> float:
        return _DECODE_SHARE * costs.mxfp4_cycles

    def checked_row_bytes(self, pieces: int, piece_columns: int) -> int:
        return pieces * piece_columns // 2 + ceil_div(pieces, 4) * (piece_columns // 4 + 4)


NVFP4 = Nvfp4()
