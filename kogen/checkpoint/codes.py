"""Narrow weights on the host: a code for each element, and a scale for each group of a row's columns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogen.dsl.graph import GROUP_COLUMNS, Encoding

# FP8 is e4m3fn on every GPU, as checkpoints have it. MXFP4 is e2m1, with scales that are biased powers of two.
VALUES: dict[Encoding, NDArray[np.float32]] = {
    "fp8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "mxfp4": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
}
_LARGEST_FP8 = float(np.nanmax(VALUES["fp8"]))


@dataclass(frozen=True)
class Coded:
    """`codes` is [rows, columns], and `scales` [rows, groups]: fp32 for FP8, e8m0 bytes for MXFP4."""

    encoding: Encoding
    codes: NDArray[np.uint8]
    scales: NDArray[Any]
    group: int

    def values(self) -> NDArray[np.float32]:
        scales = self.scales.view(ml_dtypes.float8_e8m0fnu) if self.encoding == "mxfp4" else self.scales
        each = scales.astype(np.float32)[:, np.arange(self.codes.shape[1]) // self.group]
        with np.errstate(all="ignore"):
            return np.asarray(VALUES[self.encoding][self.codes] * each)

    def rows(self, wanted: NDArray[Any] | slice) -> Coded:
        return replace(self, codes=self.codes[wanted], scales=self.scales[wanted])

    def columns(self, span: range, width: int) -> Coded:
        """In the kernel's groups, one of which `span` starts, and with zeros up to `width`."""
        group = GROUP_COLUMNS[self.encoding]
        codes = np.pad(self.codes[:, span.start : span.stop], ((0, 0), (0, width - len(span))))
        firsts = np.minimum(np.arange(span.start, span.start + width, group), self.codes.shape[1] - 1)
        return Coded(self.encoding, codes, self.scales[:, firsts // self.group], group)


def quantise_fp8(matrix: NDArray[Any]) -> Coded:
    """Each group's largest element gets the largest code. Others round to nearest."""
    (rows, columns), group = matrix.shape, GROUP_COLUMNS["fp8"]
    groups = np.pad(matrix.astype(np.float32), ((0, 0), (0, -columns % group))).reshape(rows, -1, group)
    with np.errstate(all="ignore"):
        scales = np.maximum(np.abs(groups).max(axis=2) / np.float32(_LARGEST_FP8), np.finfo(np.float32).tiny)
        codes = (groups / scales[..., None]).astype(ml_dtypes.float8_e4m3fn)
    return Coded("fp8", codes.view(np.uint8).reshape(rows, -1)[:, :columns], scales, group)
