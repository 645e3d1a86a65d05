"""Checks the tasks that gather, keep a history, or read entries."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil

from kogen.dsl.graph import Take
from kogen.schedule.geometry import ELEMENT_BYTES, LANE_BYTES, LATENT_SPAN, QUAD, TALLY_BINS, TALLY_ROUNDS
from kogen.schedule.program import Routine, Schedule
from kogen.schedule.tasks import LatentAttention, Select, Task, gathers
from kogen.schedule.values import History

_WORD_BYTES = 4


def entry_faults(task: Task, routine: Routine, schedule: Schedule) -> Iterator[str]:
    grid, layers = schedule.grid, len(routine.regions)

    def room(history: History, row_bytes: int, layers: int = layers) -> Iterator[str]:
        short = history.page_bytes * history.every < grid.lanes * history.row_bytes or history.layers < layers
        if history.row_bytes < row_bytes or short or (history.offset | history.page_bytes) % LANE_BYTES:
            yield "a row of its cache overlaps the next, or starts amid a load"

    def entry_bytes(width: int) -> int:
        return ceil(width / LATENT_SPAN) * LATENT_SPAN * ELEMENT_BYTES

    for gather in gathers(task):
        take = gather.settings
        if isinstance(take, Take) and take.first + take.span > gather.sources[0].width:
            yield f"it waits for elements past the end of {gather.sources[0].name}, which nothing writes"
        if gather.history and gather.sources:
            yield from room(gather.history, _WORD_BYTES * gather.sources[0].width)
    for value in task.values:
        yield from room(value.recall, ELEMENT_BYTES * value.width, layers=1) if value.recall else ()
    if isinstance(task, LatentAttention):
        for history in filter(None, (task.entries, task.summaries)):
            yield from room(history, entry_bytes(sum(task.widths)))
        words = grid.rows * task.units * task.splits * task.unit_heads * task.widths[0] * QUAD
        if task.splits > 1 and (task.partials is None or task.partials.words < words):
            yield "its partial results have too little room"
    if isinstance(task, Select):
        yield from room(task.keys, entry_bytes(task.head_dim))
        yield from room(task.scores, _WORD_BYTES * grid.rows, layers=1)
        if not 1 <= task.scorers <= grid.blocks:
            yield f"it waits for {task.scorers} scorers, but there are {grid.blocks} blocks"
        if task.tallies.words < 2 * grid.rows * TALLY_ROUNDS * task.scorers * TALLY_BINS:
            yield "its tallies have too little room"
