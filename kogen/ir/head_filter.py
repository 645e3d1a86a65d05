"""The int8 copy with which a kernel bounds the logits, so that it computes only a few from the LM head itself."""

from __future__ import annotations

from dataclasses import dataclass

from kogen.ir.geometry import TILE_ROWS, ceil_div, tile_bytes

ROW_BOUND_BYTES = 8  # A row's scale, and the norms of its codes and of their error.
FULL_HEAD_STEPS = 512  # For so long, a block in which too many rows survive leaves the filter out.


@dataclass(frozen=True)
class HeadFilter:
    """The head is at `base` among the weights, and has `tiles` of `columns`.

    Each tile of the copy holds a pair of the head's, so it has their size and streams as they do. No knob changes it.
    `most_top_k` is the largest top-k for which the filter can find a bound.
    """

    base: int
    tiles: int
    columns: int
    most_top_k: int

    @property
    def pairs(self) -> int:
        return ceil_div(self.tiles, 2)

    def copy_bytes(self, lanes: int) -> int:
        return self.pairs * (tile_bytes(self.columns, lanes) + 2 * TILE_ROWS * ROW_BOUND_BYTES)

    def bytes_read(self, rows: int) -> int:
        """By a step, without padding, and without the few rows that survive."""
        return rows * (self.columns + ROW_BOUND_BYTES)
