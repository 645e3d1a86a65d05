"""How a product with warpgroups divides its work, shared memory and registers."""

from __future__ import annotations

from dataclasses import dataclass

from kogen.ir.geometry import ELEMENT_BYTES, TILE_ROWS, ceil_div, round_up
from kogen.ir.prefill import PREFILL_THREADS, STEP_COLUMNS, Split
from kogen.ir.task import Output
from kogen.ir.warpgroups import TOKEN_STEP, WARPGROUP_WARPS, WGMMA_MOST_COLUMNS, WGMMA_ROWS
from kogen.target.isa import BARRIER_BYTES, REGISTER_BYTES, WIDEST_LOAD_BYTES
from kogen.target.schema import Target

CONSUMERS = 2  # Warpgroups. A third has the producer warp and the epilogue warps.
STRIP_ROWS = CONSUMERS * WGMMA_ROWS
MOST_MATRICES = 2  # A consumer warp has two packed tiles.
PANEL_ROW_BYTES = STEP_COLUMNS * ELEMENT_BYTES
UNIT_ROWS = PREFILL_THREADS * WIDEST_LOAD_BYTES // PANEL_ROW_BYTES  # What a block gathers, and tiles of picks grow by.
TILE_COST_TOKENS = 80  # Loading a tile's weights and staging its sums cost as much as this many more tokens.
_FEWEST_STAGES, _MOST_STAGES = 3, 6
_CONSUMER_SPARE_REGISTERS = 72  # Beside the sums: two steps of weights, two fragments in flight, and addresses.


@dataclass(frozen=True)
class WarpgroupTiling:
    """A tile has up to `tokens` rows, in multiples of `token_step`. The ring holds `stages` panels of them."""

    tokens: int
    token_step: int
    stages: int
    matrices: int
    threads: int
    launch_registers: int
    consumer_registers: int

    @property
    def shared_bytes(self) -> int:
        ring = self.stages * (self.tokens * PANEL_ROW_BYTES + 2 * BARRIER_BYTES)
        return ring + self.tokens * STRIP_ROWS * REGISTER_BYTES + 2 * BARRIER_BYTES

    @property
    def lengths(self) -> range:
        return range(self.token_step, self.tokens + 1, self.token_step)

    @property
    def epilogue_registers(self) -> int:
        return (CONSUMERS + 1) * self.launch_registers - CONSUMERS * self.consumer_registers

    def strips(self, output: Output) -> int:
        return ceil_div(ceil_div(output.value.width, TILE_ROWS) * self.matrices, STRIP_ROWS // TILE_ROWS)


@dataclass(frozen=True)
class Persistent(Split):
    """At most `most` blocks, which take the jobs in turn. Each token makes `rows` rows, and `tokens` of those a job."""

    rows: int = 1
    most: int = 1

    def blocks(self, count: int) -> int:
        return min(self.most, self.groups * ceil_div(count * self.rows, self.tokens))


def choose_warpgroup_tiling(matrices: int, routed: bool, target: Target, chunk: int) -> WarpgroupTiling | None:
    """The longest tile that fits and that a chunk can fill, with the deepest ring."""
    if not target.isa.has_warpgroups or matrices > MOST_MATRICES:
        return None
    compute, step = target.compute, target.isa.register_step
    threads = (CONSUMERS + 1) * WARPGROUP_WARPS * compute.lanes
    launch = compute.registers_per_sm // threads // step * step
    consumer = WGMMA_MOST_COLUMNS // 2 + _CONSUMER_SPARE_REGISTERS
    if threads > compute.max_threads_per_block or not launch <= consumer <= compute.max_registers_per_thread:
        return None
    tilings = (
        WarpgroupTiling(tokens, UNIT_ROWS if routed else TOKEN_STEP, stages, matrices, threads, launch, consumer)
        for tokens in range(min(WGMMA_MOST_COLUMNS, round_up(chunk, TOKEN_STEP)), 0, -TOKEN_STEP)
        for stages in range(_MOST_STAGES, _FEWEST_STAGES - 1, -1)
    )
    fitting = (t for t in tilings if t.shared_bytes <= compute.shared_bytes_per_block)
    return next((t for t in fitting if t.epilogue_registers > _CONSUMER_SPARE_REGISTERS), None)
