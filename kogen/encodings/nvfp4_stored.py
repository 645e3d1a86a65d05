"""How ModelOpt and compressed-tensors store NVFP4: two codes a byte, the first in the low bits.

ModelOpt: `weight` [out, in / 2], `weight_scale` [out, in / 16], and `weight_scale_2`, which multiplies. Stacked experts
whose 16-bit tensor is transposed have these transposed too.
compressed-tensors: `weight_packed`, `weight_scale`, and `weight_global_scale`, which divides.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from kogen.checkpoint.config import Config
from kogen.checkpoint.shards import FLOATS, Entry
from kogen.checkpoint.stored import (
    DAMAGED,
    Declared,
    Form,
    Search,
    StoredFormat,
    StoredQuantised,
    in_layers,
    require,
    stored_rows,
)
from kogen.encodings.nvfp4 import GROUP, NVFP4, from_e4m3, two_scales
from kogen.errors import CheckpointError
from kogen.ir.encoding import QuantisedMatrix
from kogen.ir.weights import Weight

_PACKED = "nvfp4-pack-quantized"
_E4M3_NAN = 0x7F  # Larger bytes have a sign.
_FORM = Form(NVFP4, GROUP)


class _ModelOpt(BaseModel):
    group_size: Literal[16] | None = None


class _Scheme(_ModelOpt):
    type: Literal["float"]
    num_bits: Literal[4]
    symmetric: Literal[True] = True


class _Group(BaseModel):
    weights: _Scheme


class _Compressed(BaseModel):
    config_groups: Annotated[dict[str, _Group], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class _StoredNvfp4(StoredQuantised):
    """`tensor_scales` is [layers, parts, 1]: a matrix that is fused from several may have one for each."""

    tensor_scales: Entry
    divides: bool

    @property
    def entries(self) -> list[Entry]:
        return [self.entry, self.scales, self.tensor_scales]

    def quantised(self, weight: Weight) -> QuantisedMatrix:
        rows, layer = np.r_[stored_rows(weight, self.first_row)], self._layer(weight)
        codes, blocks = self.read_codes(weight, weight.transposed), self.scales.read(rows, layer, weight.transposed)
        if (largest := blocks.max()) >= _E4M3_NAN:
            found = "NaN" if largest & _E4M3_NAN == _E4M3_NAN else "negative"
            raise CheckpointError(f"{self.scales.file}: {self.scales.name} has a scale that is {found}; {DAMAGED}")
        if not blocks.all():
            codes *= (blocks > 0).repeat(GROUP // 2, axis=1)

        entry = self.tensor_scales
        stored = entry.read(layer=layer if entry.shape[0] > 1 else (0,)).astype(np.float32)
        with np.errstate(all="ignore"):
            factors = 1 / stored if self.divides else stored
        if not (np.isfinite(stored) & np.isfinite(factors) & (stored >= 0)).all():
            raise CheckpointError(f"{entry.file}: {entry.name} is {stored.ravel()}, which is no scale; {DAMAGED}")
        tensors = factors[rows * len(factors) // self.whole_rows(weight)]
        return QuantisedMatrix(NVFP4, codes, two_scales(from_e4m3(blocks), tensors), GROUP)


class Nvfp4Format(StoredFormat):
    """Its codes look like MXFP4's, so the type of the scales tells them apart."""

    methods = ("compressed-tensors",)
    modelopt_algorithms = ("NVFP4", "W4A16_NVFP4")
    element_types = ()

    def declared(self, config: Config, keys: tuple[str, ...], method: str) -> Declared | None:
        if method in self.modelopt_algorithms:
            config.parse(_ModelOpt, *keys)
        elif config.get(keys[0]).get("format") == _PACKED:
            config.parse(_Compressed, *keys)
        else:
            return None
        return Declared(_FORM, _FORM, None)

    def find(self, name: str, weight: Weight, search: Search) -> StoredQuantised | None:
        packed = search.entries.get(f"{name}_packed")
        if not (codes := packed or search.entries.get(name)) or codes.dtype != "U8":
            return None
        stem = name if name.endswith(".weight") else f"{name}_weight"
        blocks, tensor = f"{stem}_scale", f"{stem}_global_scale" if packed else f"{stem}_scale_2"
        in_e4m3 = blocks in search.entries and search.entries[blocks].dtype == "F8_E4M3"
        if not (packed or in_e4m3 or tensor in search.entries):
            return None
        scales, tensor_scales = search.first_of(codes, [blocks]), search.first_of(codes, [tensor])
        require(codes, _shape(codes, weight, 2), ("U8",))
        require(scales, _shape(codes, weight, GROUP), ("F8_E4M3",))
        return _StoredNvfp4(
            codes,
            encoding=NVFP4,
            block=(1, GROUP),
            scales=scales,
            tensor_scales=_in_parts(tensor_scales, weight, search.parts),
            divides=bool(packed),
        )


def _shape(codes: Entry, weight: Weight, each: int) -> tuple[int, ...]:
    """Of a tensor that has an element for `each` columns."""
    *stack, first, second = weight.stored_shape
    if (columns := first if weight.transposed else second) % GROUP:
        raise CheckpointError(f"{codes.file}: {codes.name} is NVFP4, but {GROUP} does not divide its {columns} columns")
    return (*stack, first // each, second) if weight.transposed else (*stack, first, second // each)


def _in_parts(scales: Entry, weight: Weight, parts: int) -> Entry:
    stack = weight.stored_shape[:-2]
    shapes = [(), (1,), stack, (*stack, 1), (*stack, 1, 1), (*stack, parts)]
    require(scales, scales.shape if scales.shape in shapes else stack, tuple(FLOATS))
    return in_layers(scales, parts if scales.shape == shapes[-1] else 1, 1)
