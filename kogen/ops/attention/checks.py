"""What the checker proves of attention's task, with its own arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil
from typing import TYPE_CHECKING

from kogen.ir.geometry import ELEMENT_BYTES, PAGE_TOKENS, TILE_ROWS
from kogen.ir.schedule import Routine, Schedule
from kogen.ops.heads.attending import part_faults

if TYPE_CHECKING:
    from kogen.ops.attention.task import AttentionTask


def attention_faults(task: AttentionTask, routine: Routine, schedule: Schedule) -> Iterator[str]:
    grid, l2s, tiles = schedule.grid, schedule.placement.l2s, ceil(task.head_dim / TILE_ROWS)
    turn = min(grid.consumers, PAGE_TOKENS)
    if task.splits > 1:
        pairs = task.unit_heads * tiles * grid.lanes // TILE_ROWS
        yield from part_faults(task.partials, task.units, task.splits, pairs, grid)
    if task.splits > 1 and task.units_per_l2 * task.splits > grid.blocks // l2s:
        yield "a block would merge a part that it has yet to make: a cycle of waits"
    if task.units_per_l2 * l2s < task.units or l2s > grid.blocks:
        yield "some heads have no block, so they are never written"
    if task.slices > min(task.splits, tiles):
        yield "its slices outnumber its blocks or tiles, and leave dimensions unwritten"
    if task.short_window and any(not one or one > turn - grid.lanes + 1 for one in task.windows or [task.window]):
        yield "its slices would read keys that they never wrote"
    if task.slices > 1 and grid.rows > 1:
        yield "its slices would each write a key that may be rolled back, and an old one could land last"
    if not 1 <= task.run_tokens <= TILE_ROWS // task.unit_heads:
        yield "a run has more query heads than a matrix instruction has rows, so some are never written"
    span_bytes = 2 * grid.lanes * ceil(task.head_dim / grid.lanes) * grid.lanes * ELEMENT_BYTES
    short = task.paging.layer_bytes * grid.lanes < task.units * PAGE_TOKENS * span_bytes
    if task.span_bytes < span_bytes or short or task.layers < len(routine.regions):
        yield "a page of its cache overlaps the next"
    if task.stage_spans:
        yield from _stream_faults(task, turn // grid.lanes, schedule)


def _stream_faults(task: AttentionTask, turn_spans: int, schedule: Schedule) -> Iterator[str]:
    grid, ring = schedule.grid, schedule.stream.ring_stages
    jobs = task.units_per_l2 * task.splits * schedule.placement.l2s
    if schedule.stream.strategy != "bulk" or grid.rows > 1 or schedule.batch or jobs > grid.blocks:
        yield "it waits for stages of its cache that no producer warp brings"
    if task.stage_spans * task.span_bytes > grid.stage_bytes or turn_spans % task.stage_spans:
        yield "a stage of its cache overlaps the next, or crosses the end of a page"
    if ceil((turn_spans - 1) / task.stage_spans) + 1 > ring:
        yield "a turn needs more stages than the ring has: a cycle of waits"
    # A stage has at most `stage_bytes`, so this many lie between two of a block's visits to one layer.
    least = sum(
        len(routine.regions) * (one.shared_tiles() // grid.blocks) * one.matrices * one.tile_bytes(grid.lanes) / size
        for routine in schedule.routines[1:-1]
        for one in (own.stream for own in routine.tasks if own.stream and not own.own_blocks)
        for size in [min(grid.stage_bytes, one.place_tiles * one.tile_bytes(grid.lanes))]
    )
    if task.shares_kv or least < ring:
        yield "a copy could read its cache before the newest keys are stored"
