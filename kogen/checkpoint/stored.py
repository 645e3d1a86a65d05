"""The forms in which a checkpoint stores one weight: wide, FP8 with scales, or MXFP4."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.codes import E8M0_BIAS, LARGEST_MXFP4_SCALE, Coded
from kogen.checkpoint.names import Fused, fused, spellings, unfused
from kogen.checkpoint.shards import FLOATS, INTEGERS, Entry
from kogen.errors import CheckpointError
from kogen.ir.weights import GROUP_COLUMNS, Encoding, Weight

_FP8_SCALES = ("_scale_inv", "_scale", "_weight_scale")  # All multiply, whatever their names say.
_PAIRS = ("I8", "U8")
_EXPONENTS = ("U8", "F8_E8M0")
_E8M0_NAN = 0xFF


@dataclass(frozen=True)
class Stored:
    """A scale serves `block` rows and columns. The `encoding` of FP8 is `fp8`, whatever its block.

    `scales` is [layers, rows of blocks, columns of blocks], with one layer if all of a stack share it. The tensor is
    `stacked` if it has a layer for each expert or lane. The weight's row 0 is its row `first_row`.
    """

    entry: Entry
    encoding: Encoding | None = None
    scales: Entry | None = None
    block: tuple[int, int] = (1, 1)
    stacked: bool = False
    first_row: int = 0

    @property
    def entries(self) -> list[Entry]:
        return [self.entry, self.scales] if self.scales else [self.entry]

    def values(self, weight: Weight) -> NDArray[Any]:
        """The whole rows of `weight.read_rows`, in the file's type. Quantised ones are widened to fp32."""
        if self.encoding:
            return self.coded(weight).values()
        if weight.role == "table":
            return self.entry.read(layer=self._layer(weight)).reshape(-1)[weight.read_rows]
        return self.entry.read(stored_rows(weight, self.first_row), self._layer(weight), weight.transposed)

    def coded(self, weight: Weight) -> Coded:
        """The same rows, as they are stored."""
        assert self.encoding and self.scales
        layer, rows = self._layer(weight), stored_rows(weight, self.first_row)
        codes = self.entry.read(rows, layer, weight.transposed and self.encoding == "fp8")
        numbers = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, slice) else rows
        blocks, block_of_row = np.unique(numbers // self.block[0], return_inverse=True)
        scales = self.scales.read(blocks, layer if self.scales.shape[0] > 1 else (0,))[block_of_row]
        if self.encoding == "mxfp4":
            scales = scales.view(np.uint8)
            _check_exponents(self.scales, scales)
        else:
            scales = scales.view(ml_dtypes.float8_e8m0fnu) if self.scales.dtype in _EXPONENTS else scales
            scales = scales.astype(np.float32)
        return Coded(self.encoding, codes.reshape(len(codes), -1), scales, self.block[1])

    def _layer(self, weight: Weight) -> tuple[int, ...]:
        return (weight.rank if weight.lanes else weight.expert,) if self.stacked else ()


def _check_exponents(entry: Entry, scales: NDArray[np.uint8]) -> None:
    if (largest := int(scales.max())) > LARGEST_MXFP4_SCALE:
        found = "that is NaN" if largest == _E8M0_NAN else f"of 2^{largest - E8M0_BIAS}"
        raise CheckpointError(
            f"{entry.file}: {entry.name} has a scale {found}, and the limit is 2^{LARGEST_MXFP4_SCALE - E8M0_BIAS}; "
            "the checkpoint is probably damaged, so download or quantise it again"
        )


def stored_rows(weight: Weight, first: int = 0) -> slice | NDArray[Any]:
    """The outputs of the stored tensor that are `weight.read_rows`, if the weight starts at row `first`."""
    rows, pattern = weight.read_rows, weight.pattern
    if not pattern:
        return slice(first + rows.start, first + rows.stop)
    turn, within = np.divmod(rows, pattern.run)
    stored: NDArray[Any] = first + turn * pattern.period + pattern.first + within
    return slice(stored[0], stored[-1] + 1, pattern.period) if pattern.run == 1 else stored


def find_fused(
    fused: Fused, weight: Weight, entries: Mapping[str, Entry], block: tuple[int, int] | None
) -> Stored | None:
    """An expert's matrix, in the tensor that has those of all experts."""
    if weight.role != "matrix" or weight.transposed or not weight.experts:
        return None
    rows, columns = weight.shape
    stacked = replace(weight, names=(fused.name,), shape=(fused.parts * rows, columns))
    if not (stored := find_stored(fused.name, stacked, entries, block, fused.parts)):
        return None
    if stored.scales and stored.block == block and fused.parts > 1 and rows % stored.block[0]:
        raise CheckpointError(
            f"{stored.scales.file}: {stored.scales.name} has blocks of {stored.block[0]} rows, and an expert's gate "
            f"has {rows}, so it is unclear where its scales end; save the checkpoint with a tensor for each expert"
        )
    return replace(stored, first_row=fused.part * rows)


def find_unfused(
    name: str, weight: Weight, entries: Mapping[str, Entry], block: tuple[int, int] | None
) -> Stored | None:
    """The reverse: one matrix of the fused tensor `name`, in a checkpoint that has a tensor for each."""
    names = unfused(name, weight.expert)
    if not names or weight.role != "matrix" or weight.transposed or weight.pattern or not weight.experts:
        return None
    rows = weight.shape[0] // len(names)
    if not rows or (part := weight.start // rows) != (weight.stop - 1) // rows:
        return None
    stored = find_stored(names[part], replace(weight, shape=(rows, weight.shape[1]), experts=0), entries, block)
    return stored and replace(stored, first_row=-part * rows)


def find_stored(
    name: str, weight: Weight, entries: Mapping[str, Entry], block: tuple[int, int] | None, parts: int = 1
) -> Stored | None:
    """None if the checkpoint lacks it. One of another shape, or an unknown type, is refused.

    A matrix that is fused from several `parts` may have a scale for each.
    """
    stored = _find_form(name, weight, entries, block, parts)
    return stored and replace(stored, stacked=weight.stored_shape != weight.shape)


def _find_form(
    name: str, weight: Weight, entries: Mapping[str, Entry], block: tuple[int, int] | None, parts: int
) -> Stored | None:
    matrix = weight.role == "matrix"
    if name not in entries:
        return _mxfp4(name, weight, entries) if matrix and f"{name}_blocks" in entries else None
    entry = entries[name]
    paired = matrix and not weight.transposed and entry.dtype in _PAIRS
    if paired and (_scale_name(entry) in entries or _is_halved(entry, weight)):
        return _paired_mxfp4(entry, weight, entries)
    _require(entry, weight.stored_shape, INTEGERS if weight.bound else (*FLOATS, "F8_E4M3") if matrix else (*FLOATS,))
    return _fp8(entry, weight, entries, block, parts) if entry.dtype == "F8_E4M3" else Stored(entry)


def _is_halved(entry: Entry, weight: Weight) -> bool:
    return entry.shape == (*weight.stored_shape[:-1], weight.shape[-1] // 2)


def _scale_name(entry: Entry) -> str:
    return entry.name.removesuffix("weight") + "scale"


def _scale_names(entry: Entry) -> list[str]:
    return [*(entry.name + ending for ending in _FP8_SCALES), _scale_name(entry)]


def _in_layers(scales: Entry, rows: int, columns: int) -> Entry:
    return replace(scales, shape=(math.prod(scales.shape) // (rows * columns), rows, columns))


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
    return Stored(blocks, "mxfp4", _in_layers(scales, *shape[-2:]), (1, group))


def _paired_mxfp4(entry: Entry, weight: Weight, entries: Mapping[str, Entry]) -> Stored:
    """Under the wide form's name, with two codes a byte."""
    scales, group = _scales_of(entry, _scale_names(entry), entries), GROUP_COLUMNS["mxfp4"]
    rows, groups = weight.stored_shape[:-1], _mxfp4_groups(entry, weight)
    _require(entry, (*rows, groups * group // 2), _PAIRS)
    _require(scales, (*rows, groups), _EXPONENTS)
    return Stored(entry, "mxfp4", _in_layers(scales, rows[-1], groups), (1, group))


def _fp8(
    entry: Entry, weight: Weight, entries: Mapping[str, Entry], block: tuple[int, int] | None, parts: int
) -> Stored:
    scales = _scales_of(entry, _scale_names(entry), entries)
    rows, columns = weight.shape[::-1] if weight.transposed else weight.shape
    blocks: dict[tuple[int, ...], tuple[int, int]] = {}  # For each shape of a matrix's scales, what one serves.
    if weight.transposed:
        blocks[1, rows] = (1, columns)
    else:
        blocks[parts,] = blocks[parts, 1] = (rows // parts, columns)
        blocks[rows,] = blocks[rows, 1] = (1, columns)
    blocks[()] = blocks[1,] = blocks[1, 1] = (rows, columns)
    if block and not weight.transposed:
        down, across = -(-rows // block[0]), -(-columns // block[1])
        blocks[down, across] = blocks[down, 1, across, 1] = block  # The second is ModelOpt's.
    stack = weight.stored_shape[:-2] if scales.shape not in ((), (1,)) else ()
    own = scales.shape[len(stack) :]
    if own not in blocks:
        raise CheckpointError(
            f"{scales.file}: {scales.name} is {list(scales.shape)}, which is no scale for the whole, each row or each "
            f"block of {list(entry.shape)}; check weight_block_size in config.json"
        )
    _require(scales, (*stack, *own), (*FLOATS, *_EXPONENTS))
    height, width = blocks[own]
    return Stored(entry, "fp8", _in_layers(scales, -(-rows // height), -(-columns // width)), (height, width))


class Tensors:
    """Those of one checkpoint. `family` is its model_type, and `block` that of its FP8 scales."""

    def __init__(self, entries: Mapping[str, Entry], family: str, block: tuple[int, int] | None = None) -> None:
        self.entries, self._family, self._block = entries, family, block

    def find(self, weight: Weight) -> list[Stored]:
        """One for each of its tied names that is there."""
        return [stored for name in weight.stored_names if (stored := self._find(name, weight))]

    def names(self, weight: Weight) -> list[str]:
        """All that `find` looks for."""
        own = [spelling for name in weight.stored_names for spelling in spellings(self._family, name)]
        return own + [found.name for found in map(fused, own) if found]

    def _find(self, name: str, weight: Weight) -> Stored | None:
        for spelling in spellings(self._family, name):
            if stored := find_stored(spelling, weight, self.entries, self._block):
                return stored
        for place in filter(None, map(fused, spellings(self._family, name))):
            if stored := find_fused(place, weight, self.entries, self._block):
                return stored
        for spelling in spellings(self._family, name):
            if stored := find_unfused(spelling, weight, self.entries, self._block):
                return stored
        return None
