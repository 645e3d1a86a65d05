"""How prefill cuts a matrix product into blocks and warps, from the target's registers and shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from kogen.errors import ScheduleError
from kogen.ir.encoding import Encoding
from kogen.ir.geometry import ELEMENT_BYTES, LANE_BYTES, ceil_div, round_up
from kogen.ir.prefill import PREFILL_THREADS, STEP_COLUMNS, WAY_OUT, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.task import Output
from kogen.ir.values import Value
from kogen.target.isa import MMA_COLUMNS, MMA_ROWS

_TILE_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class ExpertSplit(Split):
    """Every `tokens` picks of one expert make a job in each group. There are blocks for the worst routing."""

    experts: int = 1
    chosen: int = 1

    def blocks(self, count: int) -> int:
        picks = count * self.chosen
        used = min(self.experts, picks)
        return self.groups * min((picks + used * (self.tokens - 1)) // self.tokens, used * ceil_div(count, self.tokens))


def made_columns(value: Value) -> int:
    """What a product writes of a row. An expert's hidden row is an operand, so it has zeros up to an MMA tile."""
    return round_up(value.width, MMA_COLUMNS) if value.choices else value.width


@dataclass(frozen=True)
class Tiling:
    """A block's warps stand `warps_down` deep along the tokens, and `warps_across` along the weight rows.

    Each has `token_tiles` by `row_tiles` MMA tiles of each matrix. Shared memory holds `stages` steps.
    """

    warps_down: int
    warps_across: int
    token_tiles: int
    row_tiles: int
    matrices: int
    stages: int

    @property
    def tokens(self) -> int:
        return self.warps_down * self.token_tiles * MMA_ROWS

    @property
    def strip_rows(self) -> int:
        return self.warps_across * self.row_tiles * MMA_ROWS

    @property
    def weight_rows(self) -> int:
        return self.strip_rows * self.matrices

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.tokens + self.weight_rows) * STEP_COLUMNS * ELEMENT_BYTES

    def strips(self, output: Output) -> int:
        return ceil_div(made_columns(output.value), self.strip_rows)


def choose_tiling(
    name: str, matrices: int, encoding: Encoding | None, scope: PrefillScope, routed: bool, width: int | None = None
) -> Tiling:
    """The most products for each byte that a block copies, and then for each that a warp reads.

    Weight rows beyond an output's `width` do not count.
    """
    target, warps, room = scope.target, scope.warps, scope.target.compute.shared_bytes_per_block
    copied_rows = PREFILL_THREADS * LANE_BYTES // (STEP_COLUMNS * ELEMENT_BYTES)  # When each thread makes one copy.
    depths = target.isa.prefill_stages
    tilings = (
        Tiling(down, warps // down, tokens, rows, matrices, stages)
        for down, tokens, rows, stages in product(_TILE_COUNTS, _TILE_COUNTS, _TILE_COUNTS, depths)
        if down <= warps and tokens * rows * matrices * scope.mma_registers <= scope.held_registers
    )
    fitting = [
        t for t in tilings if t.shared_bytes <= room and not (t.tokens % copied_rows or t.weight_rows % copied_rows)
    ]
    if most := encoding and encoding.prefill_rows:  # An expert has too few tokens to make up for that with more.
        fitting = [t for t in fitting if t.weight_rows <= most and not (routed and t.tokens > most)]
    if not fitting:
        raise ScheduleError(
            f"{name} has {matrices} matrices, and no tile of them fits in {room:,} bytes of shared memory "
            f"and {scope.held_registers} registers a thread on {target.name}; {WAY_OUT}"
        )

    def merit(t: Tiling) -> tuple[float, ...]:
        def reuse(tokens: int, rows: int) -> float:
            return tokens * rows / (tokens + rows)

        copied = reuse(t.tokens, t.weight_rows) * (width / round_up(width, t.strip_rows) if width else 1)
        return copied, reuse(t.token_tiles, t.row_tiles * t.matrices), t.stages, -t.tokens

    return max(fitting, key=merit)
