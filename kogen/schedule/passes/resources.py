"""Sizes the grid, each thread's registers and each block's buffers from the descriptor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kogen.errors import ScheduleError
from kogen.ir.geometry import QUAD, SET_ROWS, TILE_ROWS, ceil_div, round_up
from kogen.ir.knobs import MAX_RING_STAGES, Knobs
from kogen.ir.schedule import Batch, Grid, SharedMemory
from kogen.ir.scope import kept_floats
from kogen.ir.task import Task
from kogen.target.isa import Strategy
from kogen.target.schema import Target

_FLOAT = 4
_CONSUMERS = 256
_PRODUCER_REGISTERS = 56
_ROOMY_PRODUCER_REGISTERS = 72
_HOSTED_ROUTED_PRODUCER_REGISTERS = 88
_WORKING_REGISTERS = 144  # What attention needs beside the fragments that it holds.
_CONTROL_BYTES = 64
_BATCH_SLOT_BYTES = 120
_SLOT_DRAFTING_BYTES = 48
_ROUND_BYTES = 64  # Beside a float for each row.
_ROW_BYTES = 48
_ROUTING_BYTES = 48 + MAX_RING_STAGES  # Its counts, and a byte for each stage.
_NEAR_BEST = 1.02


def choose_grid(
    work: Sequence[tuple[int, int]],
    target: Target,
    strategy: Strategy,
    knobs: Knobs,
    hosted: int = 1,
    pacing_tiles: int | None = None,
    routed: bool = False,
) -> Grid:
    """`work` has the tiles of each projection, and the bytes that one of them streams for a token.

    `hosted` ranks share the GPU. Every block needs one of the `pacing_tiles`. If `routed`, experts are streamed.
    """
    compute = target.compute
    if (wanted := knobs.blocks or 1) * hosted > compute.sms:
        each = f" for each of {hosted} ranks" if hosted > 1 else ""
        raise ScheduleError(
            f"blocks is {wanted}{each}, but all blocks must be resident together and {target.name} has "
            f"{compute.sms} SMs; lower blocks"
        )
    warps, banks = knobs.warps or _CONSUMERS // compute.lanes, compute.register_banks
    if warps & (warps - 1) or warps % banks:
        raise ScheduleError(f"warps must be a power of two and a multiple of {banks}, not {warps}")
    if (warps + banks) * compute.lanes > compute.max_threads_per_block:
        raise ScheduleError(
            f"{warps} warps and {banks} producer warps make {(warps + banks) * compute.lanes} threads, but "
            f"{target.name} allows {compute.max_threads_per_block}; lower warps"
        )
    # A phase lasts as long as its busiest block. Of the counts that come near the best, the smallest polls least.
    xcds = max(1, target.xcds // hosted)
    most = min(compute.sms // hosted, pacing_tiles or compute.sms)
    if wanted > most:
        raise ScheduleError(f"blocks is {wanted}, but each must write one of a layer's {most} last tiles; lower blocks")
    counts = range(min(xcds, most), most + 1, xcds)
    busiest = {n: sum(ceil_div(tiles, n) * size for tiles, size in work) for n in counts}
    blocks = knobs.blocks or min(n for n, size in busiest.items() if size <= _NEAR_BEST * busiest[counts[-1]])

    groups, step = warps // banks, target.isa.register_step
    in_bank = compute.registers_per_sm // banks // compute.lanes
    launch = min(in_bank // (groups + 1), compute.max_registers_per_thread) // step * step
    if launch < _PRODUCER_REGISTERS:
        raise ScheduleError(f"{warps} warps leave a thread {launch} registers on {target.name}; lower warps")
    # A producer of TMA copies needs few registers. They move between groups of warps that have one warp in each bank.
    # Its cursors are longer with experts, and where a block must look up its rank, they get no uniform registers.
    # A compiler may deny them those elsewhere too. So consumers that hold no stages, as after a spill, leave them more.
    needed = _ROOMY_PRODUCER_REGISTERS if routed and knobs.rows == 1 and knobs.held_stages == 0 else _PRODUCER_REGISTERS
    needed = min(launch, _HOSTED_ROUTED_PRODUCER_REGISTERS if routed and hosted > 1 else needed)
    spare = launch - needed if strategy == "bulk" else 0
    registers = min(launch + spare // groups, compute.max_registers_per_thread) // step * step
    producer = needed if registers > launch else launch
    loads = registers * 2 // 7 // QUAD
    held = knobs.held_fragments or max(2, min(loads, (registers - _WORKING_REGISTERS) // QUAD))
    grid = Grid(blocks, warps, banks, compute.lanes, knobs.rows, launch, producer, registers, loads, held, routed)
    return replace(grid, saves_registers=knobs.register_use == "least")


def operand_stages(residual_width: int, grid: Grid, target: Target) -> int:
    """The longest chunk of an operand. It leaves two stages, two owner's copies and an eighth for small buffers.

    An operand in chunks is gathered again for each group of tiles. The tasks with many groups read the residual, so a
    chunk need be no longer than that, or than one poll of all rows; the ring has better use for the rest.
    """
    room = target.compute.shared_bytes_per_block * 7 // 8 - 2 * (
        grid.stage_bytes + _FLOAT * kept_floats(residual_width, grid)
    )
    useful = max(ceil_div(residual_width, grid.stage_columns), grid.batch_loads // grid.rows)
    return max(1, min(useful, room // grid.operand_stage_bytes))


def size_buffers(tasks: Sequence[Task], grid: Grid, batch: Batch | None) -> SharedMemory:
    """A block's shared memory without its ring."""
    needs = [task.shared_memory(grid) for task in tasks]
    shortlist = 2 * _FLOAT * grid.consumers
    workspace = round_up(max(shortlist, *(need.workspace_bytes for need in needs)), 128)
    dot_tiles = max(1, *(need.dot_tiles for need in needs))
    reductions = max(1, *(need.reductions for need in needs))
    values = [value for task in tasks for value in task.values]
    ends = [v.kept + kept_floats(v.width, grid) for v in values if v.kept is not None]
    kept = round_up(max(ends + [v.in_blocks + grid.rows * v.pitch for v in values if v.in_blocks is not None]), QUAD)
    scratch = round_up(grid.warps * _FLOAT * (grid.rows * (dot_tiles * TILE_ROWS + reductions) + QUAD), 16)
    total = workspace + 2 * scratch + kept * _FLOAT + _CONTROL_BYTES
    total += grid.warps * QUAD * _FLOAT if grid.rows > 1 else 0  # Attention's duties.
    if batch:
        slot = _BATCH_SLOT_BYTES + round_up(_FLOAT * max(0, grid.rows - SET_ROWS), 8)  # It has room for drafts.
        total += batch.slots * slot + grid.rows * _ROW_BYTES
    if batch and batch.drafter:
        total += batch.slots * _SLOT_DRAFTING_BYTES + _ROUND_BYTES + round_up(grid.rows * _FLOAT, 16)
    if picks := grid.rows * max((task.router.chosen for task in tasks if task.router), default=0):
        total += round_up(picks * (3 * _FLOAT + grid.rows) + _ROUTING_BYTES, 16)
    return SharedMemory(workspace, dot_tiles, reductions, kept, total)
