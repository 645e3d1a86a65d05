"""Narrow weights on the host: a code for each element, and a scale for each group of a row's columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogen.ir.weights import GROUP_COLUMNS, Encoding

# FP8 is e4m3fn on every GPU, as checkpoints have it. MXFP4 is e2m1, with scales that are biased powers of two.
_E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
VALUES: dict[Encoding, NDArray[np.float32]] = {
    "fp8": _E4M3,
    "fp8_blocks": _E4M3,
    "mxfp4": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
}
CODES_A_BYTE: dict[Encoding, int] = {"fp8": 1, "fp8_blocks": 1, "mxfp4": 2}
E8M0_BIAS = 127
LARGEST_MXFP4_SCALE = 160  # In e8m0. The kernel folds a scale into a bf16 that has no room for more.
_LARGEST_FP8 = np.nanmax(_E4M3)
_CACHED_ELEMENTS = 1 << 16  # Passes over so many stay in the processor's cache.


@dataclass(frozen=True)
class Coded:
    """`codes` is [rows, bytes], and `scales` [rows, groups]: fp32 for FP8, e8m0 bytes for MXFP4.

    MXFP4 has two codes a byte, the first in the low bits.
    """

    encoding: Encoding
    codes: NDArray[np.uint8]
    scales: NDArray[Any]
    group: int

    def values(self) -> NDArray[np.float32]:
        codes, scales = self.codes, self.scales
        if self.encoding == "mxfp4":
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        each = scales.astype(np.float32).repeat(self.group, axis=1)[:, : codes.shape[1]]
        with np.errstate(all="ignore"):
            return np.asarray(VALUES[self.encoding][codes] * each)

    def rows(self, wanted: NDArray[Any] | slice) -> Coded:
        return replace(self, codes=self.codes[wanted], scales=self.scales[wanted])

    def columns(self, span: range, width: int, encoding: Encoding) -> Coded:
        """In the groups of `encoding`, one of which `span` starts, and with zeros up to `width`."""
        group, each = width if encoding == "fp8" else GROUP_COLUMNS[encoding], CODES_A_BYTE[encoding]
        codes = np.zeros((len(self.codes), width // each), np.uint8)
        codes[:, : len(span) // each] = self.codes[:, span.start // each : span.stop // each]
        groups = np.arange(span.start, span.start + width, group) // self.group
        return Coded(encoding, codes, self.scales.take(groups, axis=1, mode="clip"), group)


def row_runs(matrix: NDArray[Any]) -> Iterator[slice]:
    """Cuts a matrix for work that makes several passes."""
    step = max(1, _CACHED_ELEMENTS // matrix.shape[1])
    return (slice(first, first + step) for first in range(0, len(matrix), step))


@cache
def _nearest_fp8() -> NDArray[np.uint8]:
    """For each bf16. A look-up is several times as fast as the library's cast."""
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
        return np.asarray(every.astype(ml_dtypes.float8_e4m3fn).view(np.uint8))


def quantise_fp8(matrix: NDArray[Any]) -> Coded:
    """Each row's largest element gets the largest code, and others round to nearest."""
    codes, scales = np.empty(matrix.shape, np.uint8), np.empty((len(matrix), 1), np.float32)
    for run in row_runs(matrix):
        rows = matrix[run].astype(np.float32, order="C")
        largest = np.abs(rows).view(np.int32).max(axis=1, keepdims=True).view(np.float32)
        with np.errstate(all="ignore"):
            scales[run] = np.maximum(largest / _LARGEST_FP8, np.finfo(np.float32).tiny)
            bits = (rows / scales[run]).view(np.uint32)
        # The upper half rounds as the whole does, if its last bit says whether the lower half has any.
        codes[run] = _nearest_fp8().take(((bits & 0xFFFF) + 0xFFFF | bits) >> 16)
    return Coded("fp8", codes, scales, matrix.shape[1])
