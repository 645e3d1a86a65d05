"""A weight with an adapter's change merged in. Rows are merged in fp32 as they are read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.shards import Entry
from kogen.checkpoint.stored import Stored, stored_rows
from kogen.ir.weights import Weight

Floats = NDArray[np.float32]
_SUMMED_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class LowRank:
    """`scale * b @ a`, from row `first_row` on. An embedding's is the transpose of that.

    With several `experts`, each has a run of the rows of `a`, and they take turns in the columns of `b`.
    """

    a: Entry
    b: Entry
    scale: float
    embedding: bool = False
    experts: int = 1
    first_row: int = 0

    @property
    def entries(self) -> list[Entry]:
        return [self.a, self.b]

    def apply(self, values: Floats, weight: Weight) -> None:
        rows = stored_rows(weight, self.first_row)
        if self.embedding:
            left, right = self.a.read(rows, transposed=True), self.b.read(transposed=True)
        else:
            rank, expert = self.a.shape[0] // self.experts, weight.expert if self.experts > 1 else 0
            left = self.b.read((rows, slice(expert, None, self.experts)))
            right = self.a.read(slice(expert * rank, (expert + 1) * rank))
        values += (left.astype(np.float32) * np.float32(self.scale)) @ right.astype(np.float32)


@dataclass(frozen=True)
class Magnitude:
    """DoRA gives each row this length. In an `embedding` it is each column, and `column_norms` has their lengths."""

    entry: Entry
    embedding: bool
    column_norms: Floats | None = None

    @property
    def entries(self) -> list[Entry]:
        return [self.entry]

    def apply(self, values: Floats, weight: Weight) -> None:
        if not self.embedding:
            lengths = self.entry.read(stored_rows(weight)).astype(np.float32)
            values *= (lengths / np.linalg.norm(values, axis=1))[:, None]
        else:
            assert self.column_norms is not None
            values *= self.entry.read().astype(np.float32) / self.column_norms


@dataclass(frozen=True)
class AddedBias:
    entry: Entry
    scale: float

    @property
    def entries(self) -> list[Entry]:
        return [self.entry]

    def apply(self, values: Floats, weight: Weight) -> None:
        values += self.entry.read(stored_rows(weight)).astype(np.float32) * np.float32(self.scale)


@dataclass(frozen=True)
class TokenRows:
    """The rows of `entry` replace those of `tokens`."""

    entry: Entry
    tokens: NDArray[np.intp]

    @property
    def entries(self) -> list[Entry]:
        return [self.entry]

    def apply(self, values: Floats, weight: Weight) -> None:
        rows = np.arange(weight.shape[0])[stored_rows(weight)]
        _, places, own = np.intersect1d(rows, self.tokens, return_indices=True)
        values[places] = self.entry.read(own).astype(np.float32)


Change = LowRank | Magnitude | AddedBias | TokenRows


@dataclass(frozen=True)
class Merged:
    """It is 16-bit even if its `base` is quantised: rounding back to the same codes would undo a small change."""

    base: Stored
    changes: tuple[Change, ...]
    encoding: None = None
    block: tuple[int, int] = (1, 1)

    @property
    def entries(self) -> list[Entry]:
        return [*self.base.entries, *(entry for change in self.changes for entry in change.entries)]

    def values(self, weight: Weight) -> NDArray[Any]:
        """As `Stored.values`."""
        values = self.base.values(weight).astype(np.float32, order="C")
        with np.errstate(all="ignore"):  # A request that uses a weight which is not finite fails.
            for change in self.changes:
                change.apply(values, weight)
        return values

    def column_norms(self, weight: Weight) -> Floats:
        (rows, columns), sums = weight.shape, np.zeros(weight.shape[1])
        whole, step = replace(weight, row_share=None, start=0, stop=rows), max(1, _SUMMED_ELEMENTS // columns)
        for first in range(0, rows, step):
            sums += np.square(self.values(whole.piece(first, step))).sum(axis=0, dtype=np.float64)
        return np.sqrt(sums).astype(np.float32)
