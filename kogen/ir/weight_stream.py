"""A task's part of the weight stream."""

from __future__ import annotations

from dataclasses import dataclass

from kogen.ir.encoding import Encoding
from kogen.ir.geometry import tile_bytes
from kogen.ir.head_filter import HeadFilter
from kogen.ir.task import Router
from kogen.ir.values import Packed


@dataclass(frozen=True)
class WeightStream:
    """`matrices` of `columns` for each of `tiles`, in chunks of `chunk_stages` and groups of `group_tiles`.

    The task takes its first `held_stages` from the ring before it waits for its input.

    With a `route`, only the experts that some row chose are streamed. If the task `mixes`, each tile is summed over
    them. Otherwise each of them has `tiles`, and blocks share them all.
    """

    weights: Packed
    tiles: int
    matrices: int
    columns: int
    chunk_stages: int
    group_tiles: int
    held_stages: int
    route: Router | None
    mixes: bool
    filter: HeadFilter | None = None  # Most steps stream its copy in place of the weights.
    place_tiles: int = 1  # Of one expert, that share a place in the ring and one copy.
    blocks: range | None = None  # That share its tiles, if not all do.
    sliced: bool = False  # Its tiles are slices of the columns of the matrix's tiles.

    @property
    def encoding(self) -> Encoding | None:
        return self.weights.first.encoding

    def tile_bytes(self, lanes: int) -> int:
        return tile_bytes(self.columns, lanes, self.encoding)

    def shared_tiles(self, rows: int = 1) -> int:
        """The tiles that blocks share in a step."""
        return self.tiles if self.mixes else self.tiles * self._experts(rows)

    def tile_matrices(self, rows: int = 1) -> int:
        """The matrices that each of those has."""
        return self.matrices * self._experts(rows) if self.mixes else self.matrices

    def step_bytes(self, lanes: int, rows: int = 1) -> int:
        return self.shared_tiles(rows) * self.tile_matrices(rows) * self.tile_bytes(lanes)

    def _experts(self, rows: int) -> int:
        return round(self.route.distinct(rows)) if self.route else 1
