"""Lays the work over the chip's dies and caches."""

from __future__ import annotations

from kogen.ir.geometry import ALIGNMENT
from kogen.ir.schedule import Grid, Placement
from kogen.target.schema import Target


def place(grid: Grid, target: Target, hosted: int) -> Placement:
    """A rank that shares its GPU lies in few IODs, so its exchanges get no copies."""
    xcds, l2s = target.xcds, min(max(1, target.l2_count // hosted), grid.blocks)
    if not target.chiplets or target.iods == 1 or hosted > 1:
        return Placement(xcds, l2s, 1, ALIGNMENT, ALIGNMENT, ())
    # The lowest bits number the pieces. Those beyond the page are unknown until the kernel has timed its loads.
    page, lists = target.chiplets.page_bytes, [sorted(bits) for bits in target.chiplets.address_bits]
    flips = tuple(sum(1 << bit for bit in bits[1:] if 1 << bit < page) for bits in lists)
    return Placement(xcds, l2s, target.iods, 1 << lists[0][0], page, flips)
