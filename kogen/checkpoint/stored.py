"""How a checkpoint stores one weight: as plain numbers, or in one of the quantised formats of kogen/encodings."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.config import Config
from kogen.checkpoint.names import FusedTensor, fused, fused_without_gate, joined_filters, spellings, unfused
from kogen.checkpoint.shards import FLOATS, INTEGERS, Entry
from kogen.errors import CheckpointError
from kogen.ir.encoding import QuantisedMatrix, ScaledEncoding
from kogen.ir.weights import Weight

_SCALE_ENDINGS = ("_scale_inv", "_scale", "_weight_scale")  # All multiply, whatever their names say.
DAMAGED = "the checkpoint is probably damaged, so download or quantise it again"
Reader = Callable[[Entry, Weight, "Search"], "StoredQuantised"]  # Finds a matrix's other tensors, from its codes.


@dataclass(frozen=True)
class Stored:
    """If the weight is quantised, a scale serves `block` rows and columns.

    The tensor is `stacked` if it has a layer for each expert or lane. The weight's row 0 is its row `first_row`.
    """

    entry: Entry
    encoding: ScaledEncoding | None = None
    block: tuple[int, int] = (1, 1)
    stacked: bool = False
    first_row: int = 0
    name: str = ""  # That of the tensor in 16 bits, which a quantised one may not share.
    scattered: Entry | None = None  # With act-order a group's columns may lie anywhere, and this has each one's group.

    @property
    def entries(self) -> list[Entry]:
        return [self.entry]

    def values(self, weight: Weight) -> NDArray[Any]:
        """The whole rows of `weight.read_rows`, in the file's type. Quantised ones are dequantised to fp32."""
        if weight.role == "table":
            table = self.entry.read(layer=self._layer(weight)).reshape(-1)
            return (np.argsort(table, kind="stable") if weight.by_group else table)[weight.read_rows]
        return self.entry.read(stored_rows(weight, self.first_row), self._layer(weight), weight.transposed)

    def whole_rows(self, weight: Weight) -> int:
        """The outputs of the stored matrix, of which `weight` may be a part."""
        return weight.shape[1] if weight.transposed else self.entry.shape[self.stacked]

    def _layer(self, weight: Weight) -> tuple[int, ...]:
        return (weight.rank if weight.model_lanes else weight.expert,) if self.stacked else ()


@dataclass(frozen=True, kw_only=True)
class StoredQuantised(Stored, ABC):
    """`scales` is [layers, rows of blocks, columns of blocks], with one layer if all of a stack share it.

    A format with further tensors, such as zero points, adds them as fields and to `entries`.
    """

    scales: Entry

    @property
    def entries(self) -> list[Entry]:
        return [self.entry, self.scales]

    @abstractmethod
    def quantised(self, weight: Weight) -> QuantisedMatrix:
        """The whole rows of `weight.read_rows`. Damaged codes or scales are refused."""

    def values(self, weight: Weight) -> NDArray[Any]:
        return self.quantised(weight).values()

    def read_codes(self, weight: Weight, transposed: bool) -> NDArray[Any]:
        """[rows, bytes]"""
        codes = self.entry.read(stored_rows(weight, self.first_row), self._layer(weight), transposed)
        return codes.reshape(len(codes), -1)

    def read_scales(self, weight: Weight) -> NDArray[Any]:
        """[rows, groups], in the file's type."""
        rows = stored_rows(weight, self.first_row)
        numbers = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, slice) else rows
        blocks, block_of_row = np.unique(numbers // self.block[0], return_inverse=True)
        scales = self.scales.read(blocks, self._layer(weight) if self.scales.shape[0] > 1 else (0,))
        return np.asarray(scales[block_of_row])


@dataclass(frozen=True)
class Form:
    """A matrix's encoding, and the columns that share a scale in the checkpoint. None means the whole row.

    With act-order, `scattered` is the last part of the name of the tensor that has each column's group.
    """

    encoding: ScaledEncoding
    scale_columns: int | None
    scattered: str = ""


@dataclass(frozen=True)
class Declared:
    """What a checkpoint's settings say of its matrices. A `block` is the rows and columns that share a scale.

    There is a `reader` where only the settings can tell how the tensors are laid out.
    """

    dense: Form | None
    experts: Form | None
    block: tuple[int, int] | None
    reader: Reader | None = None


@dataclass(frozen=True)
class Search:
    """Where a matrix is looked for. One that is fused from several `parts` may have a scale for each."""

    entries: Mapping[str, Entry]
    block: tuple[int, int] | None
    parts: int
    reader: Reader | None

    def scales_of(self, codes: Entry) -> Entry:
        """Under any of the names that publishers give them."""
        names = [*(codes.name + ending for ending in _SCALE_ENDINGS), codes.name.removesuffix("weight") + "scale"]
        return self.first_of(codes, names)

    def first_of(self, codes: Entry, scale_names: Sequence[str]) -> Entry:
        if found := next((self.entries[name] for name in scale_names if name in self.entries), None):
            return found
        raise CheckpointError(
            f"{codes.file}: {codes.name} has no scales; the checkpoint lacks {' or '.join(scale_names)}"
        )


class StoredFormat(ABC):
    """How checkpoints declare and store quantised matrices. Several formats may lead to one `Encoding`."""

    @property
    @abstractmethod
    def methods(self) -> Sequence[str]:
        """The values of `quant_method` that may mean it."""

    @property
    @abstractmethod
    def modelopt_algorithms(self) -> Sequence[str]:
        """The values of ModelOpt's `quant_algo` that mean it, in capitals."""

    @property
    @abstractmethod
    def element_types(self) -> Sequence[str]:
        """The safetensors types that it reads from a tensor with the 16-bit one's name and shape."""

    @abstractmethod
    def declared(self, config: Config, keys: tuple[str, ...], method: str) -> Declared | None:
        """Reads the settings under `keys`, which name this method or algorithm.

        None leaves them to an earlier format with the same method.
        """

    @abstractmethod
    def find(self, name: str, weight: Weight, search: Search) -> StoredQuantised | None:
        """The matrix, or None if it is not in this format. One with a wrong shape or without scales is refused."""


def stored_rows(weight: Weight, first: int = 0) -> slice | NDArray[Any]:
    """The outputs of the stored tensor that are `weight.read_rows`, if the weight starts at row `first`."""
    rows, pattern = weight.read_rows, weight.pattern
    if not pattern:
        return slice(first + rows.start, first + rows.stop)
    turn, within = np.divmod(rows, pattern.run)
    stored: NDArray[Any] = first + turn * pattern.period + pattern.first + within
    return slice(stored[0], stored[-1] + 1, pattern.period) if pattern.run == 1 else stored


def in_layers(scales: Entry, rows: int, columns: int) -> Entry:
    return replace(scales, shape=(math.prod(scales.shape) // (rows * columns), rows, columns))


def require(entry: Entry, shape: tuple[int, ...], types: Sequence[str]) -> None:
    if entry.shape != shape:
        raise CheckpointError(
            f"{entry.file}: {entry.name} is {list(entry.shape)}, but config.json and the architecture "
            f"make it {list(shape)}"
        )
    if entry.dtype not in types:
        raise CheckpointError(f"{entry.file}: {entry.name} is {entry.dtype}; kogen reads {', '.join(types)}")


class Tensors:
    """Those of one checkpoint. `family` is its model_type, and `declared` what its settings say."""

    def __init__(
        self,
        entries: Mapping[str, Entry],
        family: str,
        formats: Sequence[StoredFormat],
        declared: Declared | None = None,
    ) -> None:
        self.entries, self._family, self._formats = entries, family, formats
        self._block, self._reader = (declared.block, declared.reader) if declared else (None, None)

    def find(self, weight: Weight) -> list[Stored]:
        """One for each of its tied names that is there."""
        return [stored for name in weight.stored_names if (stored := self._find(name, weight))]

    def names(self, weight: Weight) -> list[str]:
        """All that `find` looks for."""
        own = [spelling for name in weight.stored_names for spelling in spellings(self._family, name)]
        return own + [found.name for found in map(fused, own) if found]

    def _find(self, name: str, weight: Weight) -> Stored | None:
        for spelling in spellings(self._family, name):
            if stored := self._find_named(spelling, weight):
                return stored
        places = (form(x) for form in (fused, fused_without_gate) for x in spellings(self._family, name))
        for place in filter(None, places):
            if stored := self._find_fused(place, weight):
                return stored
        for spelling in spellings(self._family, name):
            if stored := self._find_unfused(spelling, weight) or self._find_joined(spelling, weight):
                return stored
        return None

    def _find_named(self, name: str, weight: Weight, parts: int = 1) -> Stored | None:
        """None if the checkpoint lacks it. One of another shape, or an unknown type, is refused."""
        formats = self._formats if weight.role == "matrix" else ()
        search, stacked = Search(self.entries, self._block, parts, self._reader), weight.stored_shape != weight.shape
        for stored_format in formats:
            if stored := stored_format.find(name, weight, search):
                return replace(stored, stacked=stacked, name=name)
        if not (entry := self.entries.get(name)):
            return None
        if not entry.shape:  # PyTorch saves one number without an axis.
            entry = replace(entry, shape=(1,))
        quantised = [element for stored_format in formats for element in stored_format.element_types]
        require(entry, weight.stored_shape, INTEGERS if weight.bound else (*FLOATS, *quantised))
        return Stored(entry, stacked=stacked, name=name)

    def _find_fused(self, fused: FusedTensor, weight: Weight) -> Stored | None:
        """An expert's matrix, in the tensor that has those of all experts."""
        if weight.role != "matrix" or weight.transposed or not weight.experts:
            return None
        rows, columns = weight.shape
        stacked = replace(weight, names=(fused.name,), shape=(fused.parts * rows, columns))
        if not (stored := self._find_named(fused.name, stacked, fused.parts)):
            return None
        cuts_a_block = stored.block == self._block and fused.parts > 1 and rows % stored.block[0]
        if isinstance(stored, StoredQuantised) and cuts_a_block:
            raise CheckpointError(
                f"{stored.scales.file}: {stored.scales.name} has blocks of {stored.block[0]} rows, and an expert's "
                f"gate has {rows}, so it is unclear where its scales end; save the checkpoint with a tensor for each "
                "expert"
            )
        return replace(stored, first_row=fused.part * rows)

    def _find_unfused(self, name: str, weight: Weight) -> Stored | None:
        """The reverse: one matrix of the fused tensor `name`, in a checkpoint that has a tensor for each."""
        names = unfused(name, weight.expert)
        if not names or weight.role != "matrix" or weight.transposed or weight.pattern or not weight.experts:
            return None
        rows = weight.shape[0] // len(names)
        if not rows or (part := weight.start // rows) != (weight.stop - 1) // rows:
            return None
        stored = self._find_named(names[part], replace(weight, shape=(rows, weight.shape[1]), experts=0))
        return stored and replace(stored, first_row=-part * rows)

    def _find_joined(self, name: str, weight: Weight) -> Stored | None:
        """A convolution's filters, in a tensor that has those of several one after the other."""
        if weight.role != "table" or not (joined := joined_filters(name)):
            return None
        whole, part, parts = joined
        if not (stored := self._find_named(whole, replace(weight, shape=(parts * weight.shape[0], *weight.shape[1:])))):
            return None
        skipped = part * math.prod(weight.shape) * np.dtype(FLOATS[stored.entry.dtype]).itemsize
        return replace(stored, entry=replace(stored.entry, shape=weight.shape, offset=stored.entry.offset + skipped))
