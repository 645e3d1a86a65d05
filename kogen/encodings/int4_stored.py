"""How AWQ, GPTQ and compressed-tensors store int4. Each packs eight codes into an int32, the first in the low bits.

AWQ: `qweight` [in, out / 8], `scales` [groups, out] and `qzeros` [groups, out / 8].
GPTQ: the same, but `qweight` is [in / 8, out].
compressed-tensors: `weight_packed` [out, in / 8], `weight_scale` [out, groups], `weight_zero_point` [out / 8, groups].

With act-order, a tensor `g_idx` gives each column's group, and a group's columns are no longer neighbours.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.shards import FLOATS, INTEGERS, Entry
from kogen.checkpoint.stored import DAMAGED, Search, StoredQuantised, require, stored_rows
from kogen.encodings.int4 import LARGEST_CODE, MIDDLE_CODE, WHOLE_ROW, encoding_for, scale_words, two_a_byte
from kogen.errors import CheckpointError
from kogen.ir.encoding import QuantisedMatrix
from kogen.ir.geometry import ceil_div
from kogen.ir.weights import Weight

_WORD_CODES = 8
_IN_ORDER = np.arange(0, 32, 4, dtype=np.uint32)  # The shift of each of a word's codes.
_AWQ_ORDER = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)  # The even ones come first.


def _of_rows(words: Entry, rows: NDArray[Any], shifts: NDArray[Any], transposed: bool, plus: int = 0) -> NDArray[Any]:
    """The codes of these rows, from a tensor in which eight rows share each word. `plus` is added to words first."""
    wanted, place = np.unique(rows // _WORD_CODES, return_inverse=True)
    found = np.ascontiguousarray(words.read(wanted, transposed=transposed)).view(np.uint32) + np.uint32(plus)
    return np.asarray((found[place] >> shifts[rows % _WORD_CODES, None]).astype(np.uint8) & LARGEST_CODE)


@dataclass(frozen=True, kw_only=True)
class _StoredInt4(StoredQuantised, ABC):
    rows: int
    zero_points: Entry | None
    others: tuple[Entry, ...]

    @property
    def entries(self) -> list[Entry]:
        return [self.entry, self.scales, *filter(None, [self.zero_points]), *self.others]

    def whole_rows(self, weight: Weight) -> int:
        return self.rows

    @abstractmethod
    def read(self, rows: NDArray[Any]) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any]]:
        """These rows' codes, two a byte, and their scales and zero points."""

    def quantised(self, weight: Weight) -> QuantisedMatrix:
        assert self.encoding
        codes, scales, zero_points = self.read(np.r_[stored_rows(weight, self.first_row)])
        if not np.isfinite(scales := scales.astype(np.float32)).all():
            raise CheckpointError(f"{self.scales.file}: {self.scales.name} has a scale that is not finite; {DAMAGED}")
        words = scale_words(scales, zero_points)
        if self.scattered and not weight.by_group:  # Each column counts as a group of its own.
            return QuantisedMatrix(self.encoding, codes, words[:, self.scattered.read()], 1)
        if self.scattered:
            byte, half = np.divmod(np.argsort(self.scattered.read(), kind="stable"), 2)
            codes = two_a_byte(np.asarray(codes.take(byte, axis=1) >> 4 * half.astype(np.uint8) & 0xF, np.uint8))
        return QuantisedMatrix(self.encoding, codes, words, self.block[1])


@dataclass(frozen=True, kw_only=True)
class _StoredAwq(_StoredInt4):
    def read(self, rows: NDArray[Any]) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any]]:
        assert self.zero_points
        codes = two_a_byte(_of_rows(self.entry, rows, _AWQ_ORDER, transposed=True))
        zero_points = _of_rows(self.zero_points, rows, _AWQ_ORDER, transposed=True)
        return codes, self.scales.read(rows, transposed=True), zero_points


@dataclass(frozen=True, kw_only=True)
class _StoredGptq(_StoredInt4):
    """Version 1 stores each zero point less one. GPTQModel takes those off the whole word, so a zero borrows."""

    version: int
    symmetric: bool

    def read(self, rows: NDArray[Any]) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any]]:
        assert self.zero_points
        zero_points = _of_rows(
            self.zero_points, rows, _IN_ORDER, transposed=True, plus=0x11111111 * (self.version == 1)
        )
        if self.symmetric and (zero_points == MIDDLE_CODE + (1 if self.version == 1 else -1)).all():
            raise CheckpointError(
                f"{self.zero_points.file}: {self.zero_points.name} has the zero points of the other version of GPTQ; "
                f"set checkpoint_format to {'gptq_v2' if self.version == 1 else 'gptq'} in config.json"
            )
        codes = np.ascontiguousarray(self.entry.read(rows, transposed=True)).view(np.uint8)
        return codes, self.scales.read(rows, transposed=True), zero_points


@dataclass(frozen=True, kw_only=True)
class _StoredCompressed(_StoredInt4):
    """Codes and zero points are signed, and stored plus 8. Early releases left the zero points unpacked."""

    def read(self, rows: NDArray[Any]) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any]]:
        entry, zero_points = self.zero_points, np.array(MIDDLE_CODE)
        if entry and entry.dtype == "I32":
            zero_points = _of_rows(entry, rows, _IN_ORDER, transposed=False)
        elif entry and (zero_points := entry.read(rows) + np.uint8(MIDDLE_CODE)).max() > LARGEST_CODE:
            raise CheckpointError(f"{entry.file}: {entry.name} has a zero point outside -8 to 7; {DAMAGED}")
        return self.entry.read(rows).view(np.uint8), self.scales.read(rows), zero_points


class _Module:
    """The tensors of one matrix, whose `codes` were found. `sizes` are the group sizes that the settings name."""

    def __init__(self, codes: Entry, weight: Weight, search: Search, sizes: Sequence[int]) -> None:
        self.codes, self._entries, self._sizes = codes, search.entries, sizes
        self.rows, self.columns = weight.shape[::-1] if weight.transposed else weight.shape
        if weight.stored_shape != weight.shape:
            raise CheckpointError(
                f"{codes.file}: {codes.name} stacks several int4 matrices, which kogen does not support; save the "
                "checkpoint with a tensor for each expert"
            )
        if self.columns % _WORD_CODES:
            raise CheckpointError(
                f"{codes.file}: {codes.name} is int4, but 8 does not divide its {self.columns} columns"
            )

    def tensor(self, ending: str) -> Entry:
        if entry := self.optional(ending):
            return entry
        raise CheckpointError(f"{self.codes.file}: {self.codes.name} needs {self._name(ending)}, which is missing")

    def optional(self, ending: str, needed: bool = False) -> Entry | None:
        return self.tensor(ending) if needed else self._entries.get(self._name(ending))

    def groups(self, size: int) -> int:
        return ceil_div(self.columns, self._group_columns(size))

    def group_size(self, scales: Entry, transposed: bool) -> int:
        """The first of the named sizes that the shape of the scales fits."""
        shapes = {size: (self.rows, self.groups(size))[:: -1 if transposed else 1] for size in self._sizes}
        size = next((size for size, shape in shapes.items() if shape == scales.shape), self._sizes[0])
        require(scales, shapes[size], tuple(FLOATS))
        return size

    def fields(self, scales: Entry, size: int, index: Entry | None, other: Entry | None = None) -> dict[str, Any]:
        """Those that all layouts have."""
        columns = self._group_columns(size)
        scattered = index if index and self._scatters(index, columns) else None
        return {
            "entry": self.codes,
            "encoding": encoding_for(size),
            "block": (1, columns),
            "scales": scales,
            "rows": self.rows,
            "scattered": scattered,
            "others": tuple(filter(None, (index, other))),
        }

    def transposed_fields(self, act_order: bool) -> dict[str, Any]:
        """AWQ and GPTQ have their scales and zero points alike."""
        scales, zero_points = self.tensor("scales"), self.tensor("qzeros")
        size = self.group_size(scales, transposed=True)
        require(zero_points, (self.groups(size), ceil_div(self.rows, _WORD_CODES)), ("I32",))
        return {"zero_points": zero_points, **self.fields(scales, size, self.optional("g_idx", needed=act_order))}

    def _name(self, ending: str) -> str:
        return f"{self.codes.name.rpartition('.')[0]}.{ending}"

    def _group_columns(self, size: int) -> int:
        return self.columns if size == WHOLE_ROW else min(size, self.columns)

    def _scatters(self, index: Entry, columns: int) -> bool:
        require(index, (self.columns,), INTEGERS)
        found, in_order = index.read(), np.arange(self.columns) // columns
        if not np.array_equal(np.sort(found), in_order):
            raise CheckpointError(
                f"{index.file}: {index.name} does not give each of the groups 0 to {in_order[-1]} its {columns} "
                f"columns; {DAMAGED}"
            )
        return not np.array_equal(found, in_order)


@dataclass(frozen=True)
class Awq:
    """Each of these is a checkpoint's `Reader`, with what its settings say."""

    sizes: tuple[int, ...]

    def __call__(self, codes: Entry, weight: Weight, search: Search) -> StoredQuantised:
        module = _Module(codes, weight, search, self.sizes)
        require(codes, (module.columns, ceil_div(module.rows, _WORD_CODES)), ("I32",))
        return _StoredAwq(**module.transposed_fields(act_order=False))


@dataclass(frozen=True)
class Gptq:
    sizes: tuple[int, ...]
    version: int
    symmetric: bool
    act_order: bool

    def __call__(self, codes: Entry, weight: Weight, search: Search) -> StoredQuantised:
        module = _Module(codes, weight, search, self.sizes)
        require(codes, (module.columns // _WORD_CODES, module.rows), ("I32",))
        return _StoredGptq(**module.transposed_fields(self.act_order), version=self.version, symmetric=self.symmetric)


@dataclass(frozen=True)
class Compressed:
    sizes: tuple[int, ...]
    asymmetric: bool
    act_order: bool

    def __call__(self, codes: Entry, weight: Weight, search: Search) -> StoredQuantised:
        module = _Module(codes, weight, search, self.sizes)
        require(codes, (module.rows, module.columns // _WORD_CODES), ("I32",))
        size = module.group_size(scales := module.tensor("weight_scale"), transposed=False)
        if zero_points := module.optional("weight_zero_point", needed=self.asymmetric):
            rows = module.rows if zero_points.dtype == "I8" else ceil_div(module.rows, _WORD_CODES)
            require(zero_points, (rows, module.groups(size)), ("I32", "I8"))
        index = module.optional("weight_g_idx", needed=self.act_order)
        fields = module.fields(scales, size, index, module.optional("weight_shape"))
        return _StoredCompressed(**fields, zero_points=zero_points)
