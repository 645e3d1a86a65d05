"""Reads a model's weights from its checkpoint, a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.codes import Coded, quantise_fp8
from kogen.checkpoint.shards import read_entries
from kogen.checkpoint.stored import Stored, find_stored
from kogen.dsl.graph import Weight
from kogen.errors import CheckpointError

_COMPARED_ELEMENTS = 1 << 24
_ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


class WeightFiles:
    """Opening checks every file, so damage is found before any GPU memory is used.

    `block` is that of FP8 scales. The wide matrices whose names are in `quantised` are read as if stored in FP8.
    """

    def __init__(self, folder: Path, block: tuple[int, int] | None = None) -> None:
        self._folder, self._block, self._entries = folder, block, read_entries(folder)
        self.quantised: set[tuple[str, ...]] = set()

    def check(self, weights: Iterable[Weight]) -> None:
        """Refuse a checkpoint that lacks one of `weights`, or holds it in another shape or an unknown type."""
        for weight in _every(weights):
            first, *others = self._find(weight)
            for other in others:
                self._check_equal(weight, first, other)
            if weight.bound:
                self.read(weight)

    def unused(self, weights: Iterable[Weight]) -> list[str]:
        found = (stored for weight in _every(weights) for stored in self._find(weight))
        used = {entry.name for stored in found for entry in (stored.entry, stored.scales) if entry}
        return sorted(name for name in set(self._entries) - used if not name.endswith(_ACTIVATION_SCALES))

    def all_fp16(self, weights: Iterable[Weight]) -> bool:
        return all(self.stored(weight).entry.dtype == "F16" for weight in weights if weight.role == "matrix")

    def stored(self, weight: Weight) -> Stored:
        return self._find(weight)[0]

    def each_stored(self, weight: Weight) -> list[Stored]:
        """Experts may have a tensor each."""
        return [self.stored(one) for one in _every([weight])]

    def read(self, weight: Weight) -> NDArray[Any]:
        """The weight's rows, [rows, columns] or [rows], in the file's type. Narrow ones are widened to fp32."""
        return self._read(self.stored(weight), weight)

    def read_coded(self, weight: Weight) -> Coded:
        """The same, of a weight that stays narrow."""
        stored, span = self.stored(weight), weight.read_columns
        assert weight.encoding
        if stored.encoding:
            coded = stored.coded_rows(weight)
        else:
            coded = quantise_fp8(stored.wide_rows(weight, slice(None)), slice(span.start, span.stop))
            span = range(len(span))
        return coded.rows(_repeating_last(weight)).columns(span, weight.columns, weight.encoding)

    def _coded(self, stored: Stored, weight: Weight) -> Coded | None:
        if stored.encoding:
            return stored.coded_rows(weight)
        return quantise_fp8(stored.wide_rows(weight, slice(None))) if weight.names in self.quantised else None

    def _read(self, stored: Stored, weight: Weight) -> NDArray[Any]:
        span = weight.read_columns if weight.role == "matrix" else range(0)
        columns = slice(span.start, span.stop)
        if weight.turned:
            found = self._turned(stored, weight)[:, columns]
        else:
            coded = self._coded(stored, weight)
            found = coded.values()[:, columns] if coded else stored.wide_rows(weight, columns)
        found = found[_repeating_last(weight)]
        if weight.bound and not 0 <= found.min() <= found.max() < weight.bound:
            raise CheckpointError(
                f"{stored.entry.file}: {stored.entry.name} has numbers from {found.min()} to {found.max()}, but there "
                f"are {weight.bound} experts"
            )
        return np.pad(found, ((0, 0), (0, weight.columns - len(span)))) if weight.column_share else found

    def _turned(self, stored: Stored, weight: Weight) -> NDArray[Any]:
        rows, height, depth = weight.read_rows, weight.shape[1], weight.all_columns
        first, end = rows.start // height, rows[-1] // height + 1
        whole = replace(weight, turned=0, row_share=None, column_share=None, start=first * depth, stop=end * depth)
        matrices = self._read(stored, whole).reshape(-1, depth, height).transpose(0, 2, 1)
        return matrices.reshape(-1, depth)[rows.start - first * height :][: len(rows)]

    def _find(self, weight: Weight) -> list[Stored]:
        # A checkpoint of the bare model, saved without its head, lacks the first part of each name.
        own = weight.stored_names
        find = partial(find_stored, weight=weight, entries=self._entries, block=self._block)
        if found := list(filter(None, (find(name) or find(name.partition(".")[2]) for name in own))):
            return found
        tieable = own[0].endswith("lm_head.weight") and not weight.lanes
        hint = "; if the head is tied, set tie_word_embeddings in config.json" if tieable else ""
        raise CheckpointError(f"{self._folder}: the checkpoint has no tensor {' or '.join(own)}{hint}")

    def _check_equal(self, weight: Weight, first: Stored, other: Stored) -> None:
        step = max(1, _COMPARED_ELEMENTS * weight.rows // int(np.prod(weight.shape)))
        for lane, first_row in product(range(weight.lanes or 1), range(0, weight.rows, step)):
            rows = weight.on(lane).piece(first_row, step)
            a, b = (self._read(stored, rows).astype(np.float32) for stored in (first, other))
            if not np.array_equal(a, b, equal_nan=True):
                raise CheckpointError(
                    f"{other.entry.file}: {other.entry.name} is tied to {first.entry.name} but differs from it; "
                    "set tie_word_embeddings to false in config.json"
                )


def _every(weights: Iterable[Weight]) -> Iterator[Weight]:
    """One for each tensor."""
    for weight in weights:
        yield from weight.each_expert if weight.stored_names != weight.names else [weight]


def _repeating_last(weight: Weight) -> NDArray[Any] | slice:
    count = len(weight.read_rows)
    return slice(None) if count == weight.rows else np.minimum(np.arange(weight.rows), count - 1)
