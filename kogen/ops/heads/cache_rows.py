"""A cache with a row of bf16 for each token or group of tokens, which MLA and the indexer both keep."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import ceil

import numpy as np
from numpy.typing import NDArray

from kogen.ir.formula import Formula
from kogen.ir.geometry import ELEMENT_BYTES, round_up
from kogen.ir.library import Library
from kogen.ir.schedule import Routine
from kogen.ir.scope import Scope
from kogen.ir.state import History
from kogen.ir.task import View
from kogen.ops.heads.formulas import head_view, takes_quads

CACHE_SPAN = 64  # The dimensions of a row that a warp weighs. Rows are padded to this.
CACHE_ROWS = Library(80, "ops/heads/cache_rows.j2", {"cache_span": CACHE_SPAN})


def cache_rows(width: int, scope: Scope, every: int = 1, windows: Sequence[int | None] = ()) -> History:
    return scope.history("readers", round_up(width, CACHE_SPAN) * ELEMENT_BYTES, every, windows)


def cache_row_faults(rows: History, width: int, routine: Routine) -> Iterator[str]:
    return rows.faults(ceil(width / CACHE_SPAN) * CACHE_SPAN * ELEMENT_BYTES, len(routine.regions))


def whole_groups(count: int, every: int) -> NDArray[np.bool_]:
    """For each of `count` tokens, the groups of `every` tokens that have ended by then."""
    return np.arange(count // every) < (np.arange(count)[:, None] + 1) // every


def vector_view(formulas: Sequence[Formula], widths: Sequence[int]) -> View:
    """One warp makes all parts of a vector, after one wait for all that they need."""
    *firsts, width = accumulate(widths, initial=0)
    parts = [
        {**head_view(f"part{number}", formula, f"part{number}_"), "width": widths[number], "first": firsts[number]}
        for number, formula in enumerate(formulas)
    ]
    for part in parts:
        part["quads"] = takes_quads(part, part["width"]) and part["first"] % 2 == 0
    return {"parts": parts, "width": width}
