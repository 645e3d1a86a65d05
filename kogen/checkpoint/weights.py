"""Reads a model's weights from its checkpoint, a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.adapter import Adapter
from kogen.checkpoint.merged import Merged
from kogen.checkpoint.names import is_of_other_part
from kogen.checkpoint.stored import Stored, StoredQuantised, Tensors, stored_rows
from kogen.errors import CheckpointError
from kogen.ir.encoding import QuantisedMatrix, Quantiser, ScaledEncoding
from kogen.ir.weights import Weight

_COMPARED_ELEMENTS = 1 << 24
# These serve only to quantise activations or the KV cache.
_ACTIVATION_SCALES = (
    *("input_scale", ".input_scale_ub", "input_global_scale", ".input_zero_point", "activation_scale"),
    *(".output_scale", ".prob_scale", ".k_zero_point", ".v_zero_point"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_bias", ".v_bias"),
)
# Older versions of transformers saved these, which follow from the settings.
_BUFFERS = (".attention.bias", ".attention.masked_bias", ".rotary_emb.inv_freq")
# ModelOpt's, and those that AutoAWQ puts behind the activation function of an MLP without a gate.
_SMOOTHING = ("pre_quant_scale", ".act.scales", ".gelu_impl.scales")
_DRAFTING = "mtp."  # An MTP layer beside the model changes no reply.


class WeightFiles:
    """The `tensors` of a checkpoint, with its `adapter` merged into them. Several threads may read at once.

    The 16-bit matrices whose names are in `quantisers` are quantised as they are read.
    """

    def __init__(self, folder: Path, tensors: Tensors, adapter: Adapter | None = None) -> None:
        self._folder, self.tensors, self._adapter = folder, tensors, adapter
        self.quantisers: dict[tuple[str, ...], Quantiser] = {}

    def check(self, weights: Sequence[Weight]) -> None:
        """Refuse a checkpoint that lacks one of `weights`, or holds it in another shape or an unknown type."""
        for entry in (entry for name, entry in self.tensors.entries.items() if name.endswith(_SMOOTHING)):
            raise CheckpointError(
                f"{entry.file}: {entry.name} rescales a matrix's input, as SmoothQuant and some forms of AWQ do, which "
                "kogen does not support; quantise the model with GPTQ, plain FP8 or NVFP4"
            )
        for weight in _every(weights):
            copies = self._find(weight)
            for other in copies[1:]:
                self._check_equal(weight, copies[0], other)
            if weight.bound:
                self.read(weight)

    def unused(self, weights: Iterable[Weight]) -> list[str]:
        used: set[str] = set()
        for weight in _every(weights):
            used.update(entry.name for stored in self._find(weight) for entry in stored.entries)
            if self._adapter:  # It may replace the tensor.
                used.update(self.tensors.names(self._adapter.in_base(weight)))
        rest = (name for name in set(self.tensors.entries) - used if not is_of_other_part(name))
        rest = (name for name in rest if not name.startswith(_DRAFTING))
        return sorted(name for name in rest if not name.endswith((*_ACTIVATION_SCALES, *_BUFFERS)))

    def all_fp16(self, weights: Iterable[Weight]) -> bool:
        """Of the base model's matrices. An adapter's are often fp32 whatever its base."""
        matrices = (weight for weight in weights if weight.role == "matrix")
        if self._adapter:
            matrices = (weight for weight in matrices if not self._adapter.replacement(weight))
        return all(self._find(weight)[0].entry.dtype == "F16" for weight in matrices)

    def stored(self, weight: Weight) -> Stored | Merged:
        first = self._find(weight)[0]
        return self._adapter.merged(weight, first) if self._adapter else first

    def each_stored(self, weight: Weight) -> list[Stored | Merged]:
        """Experts may have a tensor each."""
        return [self.stored(one) for one in _every([weight])]

    def read(self, weight: Weight) -> NDArray[Any]:
        """The weight's rows, [rows, columns] or [rows], in the file's type. Quantised or merged ones are fp32."""
        return next(self.read_shards(weight, [weight.rank]))

    def read_shards(self, weight: Weight, ranks: Iterable[int]) -> Iterator[NDArray[Any]]:
        """What `read` gives on each of `ranks`. Rows whose columns they shard are read once for all of them."""
        stored = self.stored(weight)
        for shards in _sharing_rows(weight, ranks):
            rows = self._values(stored, shards[0])[_repeating_last(shards[0])]
            for shard in shards:
                if shard.column_share:
                    span = shard.read_columns
                    yield np.pad(rows[:, span.start : span.stop], ((0, 0), (0, shard.columns - len(span))))
                else:
                    yield rows

    def read_quantised_shards(self, weight: Weight, ranks: Iterable[int]) -> Iterator[QuantisedMatrix]:
        """The same, of a weight that stays quantised."""
        stored = self.stored(weight)
        assert isinstance(weight.encoding, ScaledEncoding)
        for shards in _sharing_rows(weight, ranks):
            rows = self._quantised(stored, shards[0]).rows(_repeating_last(shards[0]))
            for shard in shards:
                yield rows.columns(shard.read_columns, shard.columns, weight.encoding)

    def _values(self, stored: Stored | Merged, weight: Weight) -> NDArray[Any]:
        """Whole rows."""
        if weight.turned:
            return self._turned(stored, weight)
        if weight.column_parts:
            return _column_part(stored, weight)
        found = self._quantised(stored, weight).values() if weight.names in self.quantisers else stored.values(weight)
        if zeroed := weight.zeroed:
            places = np.arange(weight.shape[0])[stored_rows(weight)] % zeroed.period - zeroed.first
            found[(places >= 0) & (places < zeroed.run)] = 0
        if weight.bound and not 0 <= found.min() <= found.max() < weight.bound:
            raise CheckpointError(
                f"{stored.entries[0].file}: {stored.entries[0].name} has numbers from {found.min()} to {found.max()}, "
                f"but there are {weight.bound} experts"
            )
        return found

    def _quantised(self, stored: Stored | Merged, weight: Weight) -> QuantisedMatrix:
        """Whole rows, so that a row has the same scales however it is sharded."""
        if isinstance(stored, StoredQuantised):
            return stored.quantised(weight)
        return self.quantisers[weight.names](stored.values(weight))

    def _turned(self, stored: Stored | Merged, weight: Weight) -> NDArray[Any]:
        rows, height, depth = weight.read_rows, weight.shape[1], weight.all_columns
        first, end = rows.start // height, rows[-1] // height + 1
        whole = replace(weight, turned=0, row_share=None, column_share=None, start=first * depth, stop=end * depth)
        matrices = self._values(stored, whole).reshape(-1, depth, height).transpose(0, 2, 1)
        return matrices.reshape(-1, depth)[rows.start - first * height :][: len(rows)]

    def _find(self, weight: Weight) -> list[Stored]:
        """Each copy of the tensor, before anything is merged into it."""
        if self._adapter:
            if replacement := self._adapter.replacement(weight):
                return [replacement]
            weight = self._adapter.in_base(weight)
        if found := self.tensors.find(weight):
            return found
        own = weight.stored_names
        tieable = own[0].endswith("lm_head.weight") and not weight.model_lanes
        hint = "; if the head is tied, set tie_word_embeddings in config.json" if tieable else ""
        raise CheckpointError(f"{self._folder}: the checkpoint has no tensor {' or '.join(own)}{hint}")

    def _check_equal(self, weight: Weight, first: Stored, other: Stored) -> None:
        step = max(1, _COMPARED_ELEMENTS * weight.rows // int(np.prod(weight.shape)))
        for lane, first_row in product(range(weight.model_lanes or 1), range(0, weight.rows, step)):
            rows = weight.on(lane).piece(first_row, step)
            a, b = (self._values(stored, rows).astype(np.float32) for stored in (first, other))
            if not np.array_equal(a, b, equal_nan=True):
                raise CheckpointError(
                    f"{other.entry.file}: {other.entry.name} is tied to {first.entry.name} but differs from it; "
                    "set tie_word_embeddings to false in config.json"
                )


def _column_part(stored: Stored | Merged, weight: Weight) -> NDArray[Any]:
    """Of plain numbers, only that part is copied from the file."""
    columns = slice(weight.column_part * weight.all_columns, (weight.column_part + 1) * weight.all_columns)
    if isinstance(stored, Merged) or stored.encoding:
        return stored.values(replace(weight, column_parts=0, column_part=0))[:, columns]
    return stored.entry.read((stored_rows(weight), columns))


def _sharing_rows(weight: Weight, ranks: Iterable[int]) -> list[list[Weight]]:
    """The weight on each of `ranks`, in runs that have the same rows."""
    shards = [weight.on(rank) for rank in ranks]
    return [[shard] for shard in shards] if weight.model_lanes or weight.row_share else [shards]


def _every(weights: Iterable[Weight]) -> Iterator[Weight]:
    """One for each expert, since each may have a tensor of its own."""
    for weight in weights:
        yield from weight.each_expert


def _repeating_last(weight: Weight) -> NDArray[Any] | slice:
    count = len(weight.read_rows)
    return slice(None) if count == weight.rows else np.minimum(np.arange(weight.rows), count - 1)
