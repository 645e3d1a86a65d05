"""Decides which projections have a relay, and sizes it."""

from __future__ import annotations

from dataclasses import replace

from kogen.errors import ScheduleError
from kogen.ir.geometry import QUAD, SET_ROWS, ceil_div, is_four_bit, is_scaled, round_up
from kogen.ir.schedule import Grid
from kogen.ir.scope import Scope
from kogen.ir.task import field_values
from kogen.ir.terms import Received, VectorLoad
from kogen.ops.projection.relay import PACKET_WORDS, RelayedProjection, crosses, row_inputs, sum_bytes, totals
from kogen.ops.projection.sweep import Sweep
from kogen.ops.projection.task import Projection

_MOST_POLLS = 24  # The loads that a thread may poll for an operand before a relay's further exchange costs less.
_WORKING_REGISTERS = 116  # Beside the operand.
_FEW_TASKS = 24  # With more, the constants that compilers move out of the loop over layers take many registers.


def is_relayed(task: Projection, scope: Scope) -> bool:
    rows, wanted = scope.grid.rows, scope.knobs_of(task.name).operand
    if not task.matrices or rows == 1:
        return False
    if rows > SET_ROWS and wanted == "polled":
        raise ScheduleError(
            f"operand is polled, which serves up to {SET_ROWS} rows, but this kernel has {rows}; leave out operand"
        )
    if rows > SET_ROWS or wanted != "auto":
        return wanted != "polled"
    polls = (
        rows
        * _inputs_of_a_block(task, scope.grid)
        * sum(sweep.stages * len(sweep.formula.find(Received)) for sweep in task.sweeps)
    )
    return polls > _MOST_POLLS and not scope.is_set_for(task.name, "held_stages")


def _inputs_of_a_block(task: Projection, grid: Grid) -> int:
    """Where each group of tiles has its own, a block polls only those of its tiles."""
    if task.input_groups == 1:
        return row_inputs(task)
    return min(task.input_groups, 1 + ceil_div(task.input_groups, grid.blocks))


def with_relay(task: Projection, scope: Scope) -> RelayedProjection:
    grid, stages, inputs = scope.grid, task.operand.stages, row_inputs(task)
    spare_blocks = min(grid.blocks, task.tiles) // (grid.rows * inputs)
    pieces = 1 if task.operand.reductions else max(1, min(spare_blocks, stages))
    sweeps = [of_one_row(sweep, sweep.stages, grid) for sweep in task.sweeps[:-1]]
    sweeps.append(of_one_row(task.operand, min(SET_ROWS, ceil_div(stages, pieces)), grid))

    loaded, ahead = _stages_in_registers(task, scope)
    words = round_up(QUAD * ceil_div(len(totals(task)), 2) * grid.warps * grid.rows, grid.lanes)
    words += inputs * stages * ceil_div(grid.rows, SET_ROWS) * grid.consumers * PACKET_WORDS
    same = field_values(task)
    same |= {"sweeps": tuple(sweeps), "group_tiles": _group_tiles(task, stages > loaded, scope), "held_stages": 0}
    relay = scope.relay_exchange(task.name, words)
    pieces = min(pieces, sweeps[-1].chunks)
    paired = is_scaled(task.encoding) and _takes_two_places(scope) and same["group_tiles"] * task.matrices > 1
    return RelayedProjection(
        **same,
        relay=relay,
        pieces=pieces,
        loaded_stages=loaded,
        stages_ahead=ahead,
        tiles_together=2 if paired else 1,
    )


def of_one_row(sweep: Sweep, most_stages: int, grid: Grid) -> Sweep:
    loads = len(sweep.formula.find(Received)) + len(sweep.formula.find(VectorLoad))
    most = max(1, min(most_stages, grid.batch_loads // max(1, loads)))
    return replace(sweep, chunk_stages=ceil_div(sweep.stages, ceil_div(sweep.stages, most)), poll_rows=1, together=1)


def _stages_in_registers(task: Projection, scope: Scope) -> tuple[int, int]:
    """Those of the operand that are in use, which fill a place of the ring if they can, and those on their way."""
    grid, context = scope.grid, scope.context
    sets, packing = ceil_div(grid.rows, SET_ROWS), grid.packing(task.encoding)
    packets = (grid.registers - _WORKING_REGISTERS) // PACKET_WORDS
    if context.tasks > _FEW_TASKS:
        packets //= 2
    elif task.route or is_four_bit(task.encoding):
        packets -= 1 + sets if task.mixes else 2  # For each set's choices, or for a longer chunk's codes.
    if context.knobs.held_stages == 0:  # As with a polled operand, this asks for the fewest registers.
        packets //= 2
    room = max(1, packets // sets)
    loaded = min(2 if packing == sets == 1 and _takes_two_places(scope) else packing, task.operand.stages)
    while loaded > room:
        loaded = ceil_div(loaded, 2)
    return loaded, min(loaded, room - loaded)


def _takes_two_places(scope: Scope) -> bool:
    """A turn of a warp takes little longer for two places of the ring than for one, but the ring must be deep."""
    return scope.context.relay_bytes >= 2 * scope.grid.stage_bytes and scope.context.knobs.ring_stages != 1


def _group_tiles(task: Projection, chunked: bool, scope: Scope) -> int:
    """Each group loads the whole operand, so groups are as long as the room for their sums allows."""
    grid = scope.grid
    tiles = ceil_div(task.shared_tiles(grid.rows), grid.blocks)
    most = max(1, scope.context.relay_bytes // (task.matrices * grid.warps * sum_bytes(grid)))
    even = ceil_div(tiles, ceil_div(tiles, most))
    if task.input_groups > 1 and chunked:  # The stream's order cannot follow the inputs' edges.
        return max(n for n in range(1, even + 1) if not crosses(task, n, grid))
    return even
