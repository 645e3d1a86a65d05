"""The forms in which a checkpoint stores one weight: wide, FP8 with scales, or MXFP4."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.codes import E8M0_BIAS, LARGEST_MXFP4_SCALE, Coded
from kogen.checkpoint.shards import FLOATS, INTEGERS, Entry
from kogen.dsl.graph import GROUP_COLUMNS, Encoding, Weight
from kogen.errors import CheckpointError

_FP8_SCALES = ("_scale_inv", "_scale")  # Both multiply, whatever their names say.
_PAIRS = ("I8", "U8")
_EXPONENTS = ("U8", "F8_E8M0")
_E8M0_NAN = 0xFF


@dataclass(frozen=True)
class Stored:
    """A scale serves `block` rows and columns. The `encoding` of FP8 is `fp8`, whatever its block."""

    entry: Entry
    encoding: Encoding | None = None
    scales: Entry | None = None
    block: tuple[int, int] = (1, 1)

    def wide_rows(self, weight: Weight, columns: slice) -> NDArray[Any]:
        """Those of `weight.read_rows`."""
        if weight.role == "table":
            return self.entry.read(*_layer_of_stack(weight)).reshape(-1)[weight.read_rows]
        span, wanted = _rows(weight)
        place = [span, *[columns] * (weight.role == "matrix")]
        found = self.entry.read(*_layer_of_stack(weight), *place[:: -1 if weight.transposed else 1])
        return (found.T if weight.transposed else found)[wanted]

    def coded_rows(self, weight: Weight) -> Coded:
        assert self.encoding and self.scales
        stack, (span, wanted) = _layer_of_stack(weight), _rows(weight)
        codes = self.entry.read(*stack, span)
        if self.encoding == "mxfp4":
            scales: NDArray[Any] = self.scales.read(*stack, span).view(np.uint8)
            _check_exponents(self.scales, scales)
        else:
            scales = self.scales.read(*stack)
            scales = scales.view(ml_dtypes.float8_e8m0fnu) if self.scales.dtype in _EXPONENTS else scales
            scales = scales.reshape(-(-weight.shape[0] // self.block[0]), -1)
            scales = scales[np.arange(span.start, span.stop) // self.block[0]].astype(np.float32)
        return Coded(self.encoding, codes.reshape(len(codes), -1), scales, self.block[1]).rows(wanted)


def _check_exponents(entry: Entry, scales: NDArray[np.uint8]) -> None:
    if (largest := int(scales.max())) > LARGEST_MXFP4_SCALE:
        found = "that is NaN" if largest == _E8M0_NAN else f"of 2^{largest - E8M0_BIAS}"
        raise CheckpointError(
            f"{entry.file}: {entry.name} has a scale {found}, and the limit is 2^{LARGEST_MXFP4_SCALE - E8M0_BIAS}; "
            "the checkpoint is probably damaged, so download or quantise it again"
        )


def _layer_of_stack(weight: Weight) -> tuple[int, ...]:
    return () if weight.stored_shape == weight.shape else (weight.rank if weight.lanes else weight.expert,)


def _rows(weight: Weight) -> tuple[slice, NDArray[Any] | slice]:
    """The stored rows that hold `weight.read_rows`, and which of them those are."""
    rows, pattern = weight.read_rows, weight.pattern
    if not pattern:
        return slice(rows.start, rows.stop), slice(None)
    turn, within = np.divmod(rows, pattern.run)
    stored = turn * pattern.period + pattern.first + within
    return slice(stored[0], stored[-1] + 1), stored - stored[0]


def find_stored(
    name: str, weight: Weight, entries: Mapping[str, Entry], block: tuple[int, int] | None
) -> Stored | None:
    """None if the checkpoint lacks it. One of another shape, or an unknown type, is refused."""
    if name not in entries:
        return _mxfp4(name, weight, entries) if f"{name}_blocks" in entries and weight.role == "matrix" else None
    entry, narrow = entries[name], weight.role == "matrix" and not weight.transposed
    if narrow and entry.dtype in _PAIRS and (_scale_name(entry) in entries or _is_halved(entry, weight)):
        return _paired_mxfp4(entry, weight, entries)
    _require(entry, weight.stored_shape, INTEGERS if weight.bound else (*FLOATS, *["F8_E4M3"] * narrow))
    return _fp8(entry, weight, entries, block) if entry.dtype == "F8_E4M3" else Stored(entry)


def _is_halved(entry: Entry, weight: Weight) -> bool:
    return entry.shape == (*weight.stored_shape[:-1], weight.shape[-1] // 2)


def _scale_name(entry: Entry) -> str:
    return entry.name.removesuffix("weight") + "scale"


def _require(entry: Entry, shape: tuple[int, ...], types: tuple[str, ...]) -> None:
    if entry.shape != shape:
        raise CheckpointError(
            f"{entry.file}: {entry.name} is {list(entry.shape)}, but config.json and the architecture "
            f"make it {list(shape)}"
        )
    if entry.dtype not in types:
        raise CheckpointError(f"{entry.file}: {entry.name} is {entry.dtype}; kogen reads {', '.join(types)}")


def _scales_of(entry: Entry, names: list[str], entries: Mapping[str, Entry]) -> Entry:
    if found := next((entries[name] for name in names if name in entries), None):
        return found
    raise CheckpointError(f"{entry.file}: {entry.name} has no scales; the checkpoint lacks {' or '.join(names)}")


def _mxfp4_groups(entry: Entry, weight: Weight) -> int:
    columns, group = weight.shape[not weight.transposed], GROUP_COLUMNS["mxfp4"]
    if columns % group:
        raise CheckpointError(f"{entry.file}: {entry.name} is MXFP4, but {group} does not divide its {columns} columns")
    return columns // group


def _mxfp4(name: str, weight: Weight, entries: Mapping[str, Entry]) -> Stored:
    """Its rows are the outputs, also where the wide form is transposed."""
    blocks, group = entries[f"{name}_blocks"], GROUP_COLUMNS["mxfp4"]
    scales = _scales_of(blocks, [f"{name}_scales"], entries)
    shape = (*weight.stored_shape[:-2], weight.shape[weight.transposed], _mxfp4_groups(blocks, weight))
    _require(blocks, (*shape, group // 2), ("U8",))
    _require(scales, shape, _EXPONENTS)
    return Stored(blocks, "mxfp4", scales, (1, group))


def _paired_mxfp4(entry: Entry, weight: Weight, entries: Mapping[str, Entry]) -> Stored:
    """Under the wide form's name, with two codes a byte."""
    scales, group = _scales_of(entry, [_scale_name(entry)], entries), GROUP_COLUMNS["mxfp4"]
    rows, groups = weight.stored_shape[:-1], _mxfp4_groups(entry, weight)
    _require(entry, (*rows, groups * group // 2), _PAIRS)
    _require(scales, (*rows, groups), _EXPONENTS)
    return Stored(entry, "mxfp4", scales, (1, group))


def _fp8(entry: Entry, weight: Weight, entries: Mapping[str, Entry], block: tuple[int, int] | None) -> Stored:
    scales = _scales_of(entry, [*(entry.name + ending for ending in _FP8_SCALES), _scale_name(entry)], entries)
    stack, (rows, columns) = weight.stored_shape[:-2], weight.shape
    blocks = {(rows,): (1, columns), (rows, 1): (1, columns)} | dict.fromkeys([(), (1,), (1, 1)], (rows, columns))
    if block:
        blocks[-(-rows // block[0]), -(-columns // block[1])] = block
    own = scales.shape[len(stack) :]
    if own not in blocks:
        raise CheckpointError(
            f"{scales.file}: {scales.name} is {list(scales.shape)}, which is no scale for the whole, each row or each "
            f"block of {list(entry.shape)}; check weight_block_size in config.json"
        )
    _require(scales, (*stack, *own), (*FLOATS, *_EXPONENTS))
    return Stored(entry, "fp8", scales, blocks[own])
