"""What the phases that multiply with warpgroups share. `Isa.has_warpgroups` says whether a target can."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kogen.ir.library import Library

WARPGROUP_WARPS = 4
WGMMA_ROWS = 64
WGMMA_MOST_COLUMNS = 256
TOKEN_STEP = 64  # What a product's tiles of tokens grow by. Each length is one more loop to compile.


class Wgmma(NamedTuple):
    """A form of the instruction. It multiplies 64 rows of A with `columns` rows of B, a multiple of 8."""

    columns: int
    element: str
    a_in_registers: bool


def warpgroup_library(forms: Iterable[Wgmma]) -> Library:
    """Barriers, TMA copies and descriptors, with these forms of wgmma."""
    return Library(5, "isa/warpgroups.j2", {"wgmma": frozenset(forms)})
