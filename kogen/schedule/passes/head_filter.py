"""Decides whether the LM head gets its filter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kogen.errors import ScheduleError
from kogen.ir.knobs import Knobs
from kogen.ir.schedule import Schedule
from kogen.schedule.cost import TYPICAL_POSITION, predict

_LEAST_GAIN = 0.01  # For less, the copy is not worth its memory.


def choose_filter(plan: Callable[[Knobs], Schedule], knobs: Knobs) -> Schedule:
    """`plan` gives the head a filter if the knob is `int8`. With `auto`, the cost model compares both schedules."""
    asked = plan(knobs)
    if knobs.head_filter == "int8" and not asked.head_filter:
        raise ScheduleError("head_filter is int8, but the logits are not a matrix's products; leave out head_filter")
    if knobs.head_filter != "auto" or not _could_gain(asked):
        return asked
    try:
        filtered = plan(replace(knobs, head_filter="int8"))
    except ScheduleError:  # The head is of a kind that has no filter, or the bounds do not fit in shared memory.
        return asked
    if filtered.stream.ring_stages == 1 < asked.stream.ring_stages:
        return asked  # Producers and consumers would take turns in every task, which the cost model does not see.
    full_us, filtered_us = (predict(schedule, TYPICAL_POSITION).us_per_token for schedule in (asked, filtered))
    return filtered if filtered_us < (1 - _LEAST_GAIN) * full_us else asked


def _could_gain(schedule: Schedule) -> bool:
    """Whether half of the head takes longer to read than an exchange does. If not, nothing need be planned twice."""
    stream, target = schedule.routines[-1].tasks[-1].stream, schedule.target
    saved = stream.step_bytes(schedule.grid.lanes) * schedule.ranks.hosted / 2 if stream else 0
    return saved / target.memory.read_bytes_per_s * 1e9 > target.latency.exchange_ns
