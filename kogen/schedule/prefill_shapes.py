"""How much of a product or of attention a warp of prefill takes, from the target's registers and shared memory."""

from __future__ import annotations

from itertools import product

from kogen.errors import ScheduleError
from kogen.schedule.geometry import ELEMENT_BYTES, LANE_BYTES, ceil_div
from kogen.schedule.phases import PATCH_COLUMNS, PATCH_ROWS, STEP_COLUMNS, Tiling
from kogen.schedule.prefill_scope import WAY_OUT
from kogen.schedule.tasks import Attention, Projection
from kogen.target.schema import Target

THREADS = 256
_PATCH_COUNTS = (1, 2, 4, 8)
_STAGES = {"nvidia": (3, 2), "amd": (2,)}  # Copies that rest in registers can be only one step ahead.


def held_registers(target: Target) -> int:
    """What a thread may keep through a loop: half of its registers. The others are for what passes through."""
    return ceil_div(min(target.compute.registers_per_sm // THREADS, target.compute.max_registers_per_thread), 2)


def sum_registers(target: Target) -> int:
    """Of one patch product's sums. A patch takes as many."""
    return PATCH_ROWS * PATCH_ROWS // target.compute.lanes


def choose_tiling(task: Projection, target: Target) -> Tiling:
    """The most products for each byte that a block copies, and then for each that a warp reads."""
    warps, room = THREADS // target.compute.lanes, target.compute.shared_bytes_per_block
    copied_rows = THREADS * LANE_BYTES // (STEP_COLUMNS * ELEMENT_BYTES)  # When each thread makes one copy.
    tilings = (
        Tiling(down, warps // down, tokens, rows, task.matrices, stages)
        for down, tokens, rows, stages in product(_PATCH_COUNTS, _PATCH_COUNTS, _PATCH_COUNTS, _STAGES[target.vendor])
        if down <= warps and tokens * rows * task.matrices * sum_registers(target) <= held_registers(target)
    )
    fitting = [
        t for t in tilings if t.shared_bytes <= room and not (t.tokens % copied_rows or t.weight_rows % copied_rows)
    ]
    if not fitting:
        raise ScheduleError(
            f"{task.name} has {task.matrices} matrices, and no tile of them fits in {room:,} bytes of shared memory "
            f"and {held_registers(target)} registers a thread on {target.name}; {WAY_OUT}"
        )

    def merit(t: Tiling) -> tuple[float, ...]:
        def reuse(tokens: int, rows: int) -> float:
            return tokens * rows / (tokens + rows)

        return reuse(t.tokens, t.weight_rows), reuse(t.token_patches, t.row_patches * t.matrices), t.stages, -t.tokens

    return max(fitting, key=merit)


def shape_attention(task: Attention, target: Target) -> tuple[int, int]:
    """A warp's patches of tokens and the slices of a head, such that its queries and sums stay in registers."""
    room = held_registers(target) // sum_registers(target) * 3 // 4  # The rest is for scores.
    queries, sums = ceil_div(task.head_dim, PATCH_COLUMNS), ceil_div(task.head_dim, PATCH_ROWS)
    if queries >= room:
        raise ScheduleError(
            f"a head has {task.head_dim} dimensions, and prefill has registers for {(room - 1) * PATCH_COLUMNS} on "
            f"{target.name}; {WAY_OUT}"
        )
    return 2 if 2 * (queries + sums) <= room else 1, ceil_div(sums, room - queries)
