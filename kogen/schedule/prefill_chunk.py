"""How many tokens a pass of prefill reads."""

from __future__ import annotations

from kogen.ir.schedule import Schedule

_ROWS_AN_EXPERT = 512  # Two tiles of a product with warpgroups. With fewer, its weights' traffic sets the pace.
_FACTORS = (1, 2, 4)  # Longer passes take much scratch memory, and keep running replies waiting.


def chunk_for(schedule: Schedule, plain: int) -> int:
    """A multiple of the `plain` chunk. Each pass reads all experts from memory, but gives each only a few tokens."""
    target, lanes = schedule.target, schedule.grid.lanes
    wanted = 0
    for _, task in schedule.tasks() if target.isa.has_warpgroups else ():
        stream = task.stream
        if stream and (route := stream.route):
            beyond_l2 = route.experts * stream.step_bytes(lanes) > route.chosen * target.l2.bytes
            wanted = max(wanted, _ROWS_AN_EXPERT * route.experts // route.chosen if beyond_l2 else 0)
    return plain * next((factor for factor in _FACTORS if plain * factor >= wanted), _FACTORS[-1])
