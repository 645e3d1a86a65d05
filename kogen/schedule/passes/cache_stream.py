"""Lets the producer warps bring old keys and values through the ring, as they do the weights."""

from __future__ import annotations

from dataclasses import replace

from kogen.ir.schedule import Routine, Schedule


def stream_caches(schedule: Schedule) -> Schedule:
    """A producer warp must know the step's positions ahead, and must not overtake the step before.

    It waits for the consumers to empty the stage a ring earlier. If a step has that many stages of weights, they have
    by then stored what the step before added to this layer's cache.
    """
    alone = schedule.grid.rows == 1 and schedule.batch is None
    if not (alone and schedule.stream.strategy == "bulk" and fewest_stages(schedule) >= schedule.stream.ring_stages):
        return schedule
    if schedule.routes and not schedule.stream.in_turns:  # A lone producer warp has no registers for both.
        return schedule

    def streaming(routine: Routine) -> Routine:
        return replace(routine, tasks=tuple(task.with_cache_stream(schedule) for task in routine.tasks))

    return replace(schedule, routines=tuple(map(streaming, schedule.routines)))


def fewest_stages(schedule: Schedule) -> int:
    """That every block is sure to stream in the layers of a step."""
    grid, total = schedule.grid, 0
    for routine in schedule.routines[1:-1]:
        for stream in (task.stream for task in routine.tasks if task.stream and not task.own_blocks):
            tile = stream.tile_bytes(grid.lanes)
            size = len(routine.regions) * (stream.shared_tiles() // grid.blocks) * stream.matrices * tile
            total += size // min(grid.stage_bytes, stream.place_tiles * tile)
    return total
