"""A checkpoint's tensors without their quantisation, for a reference that cannot read the format itself."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.checkpoint.merged import Merged
from kogen.checkpoint.shards import FLOATS, INTEGERS
from kogen.checkpoint.stored import Stored
from kogen.checkpoint.weights import WeightFiles
from kogen.ir.weights import Weight


def dequantised_tensors(files: WeightFiles, weights: Iterable[Weight]) -> dict[str, NDArray[Any]]:
    """The base model's, in fp32 and by their 16-bit names. A quantised tensor that no weight reads is left out."""
    tensors: dict[str, NDArray[Any]] = {}
    done: set[str] = set()
    for weight in (one for whole in weights for one in whole.each_expert):
        stored = files.stored(weight)
        stored = stored.base if isinstance(stored, Merged) else stored
        if stored.encoding and stored.entry.name not in done:
            layers = [_matrix(stored, one) for one in (weight.each_expert if stored.stacked else [weight])]
            tensors[stored.name] = np.stack(layers) if stored.stacked else layers[0]
            done.update(entry.name for entry in stored.entries)
    for name, entry in files.tensors.entries.items():
        if name not in done and entry.dtype in (*FLOATS, *INTEGERS):
            values = entry.read().reshape(entry.shape)
            tensors[name] = values.astype(np.float32) if entry.dtype in FLOATS else values
    return tensors


def _matrix(stored: Stored, weight: Weight) -> NDArray[Any]:
    """The whole matrix, of which `weight` may be a part."""
    rows = stored.whole_rows(weight)
    whole = replace(weight, start=0, stop=rows, pattern=None, turned=0, by_group=False)
    values = replace(stored, first_row=0).values(whole)
    return np.ascontiguousarray(values.T) if weight.transposed else values
