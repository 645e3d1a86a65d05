"""How many pages of each kind a KV cache has."""

from __future__ import annotations

from kogen.ir.geometry import PAGE_TOKENS, ceil_div
from kogen.ir.schedule import Schedule
from kogen.ir.state import Recurrent
from kogen.ir.task import all_states
from kogen.runtime.pages import STEP_TOKENS, Kind

_CHECKPOINTS = 16  # Those of four conversations. A pool has room for these at least, unless it is very small.
_CHECKPOINT_SHARE = 32  # A large pool has a window page and a snapshot for each so many full pages.


def snapshot_states(schedule: Schedule) -> list[Recurrent]:
    """In the order in which a snapshot page has them."""
    states = (state for _, task in schedule.tasks() for state in all_states(task))
    return [state for state in dict.fromkeys(states) if isinstance(state, Recurrent)]


def page_sizes(schedule: Schedule) -> dict[Kind, int]:
    snapshot = sum(state.pieces * state.snapshot_place.size for state in snapshot_states(schedule))
    return {"full": schedule.cache.page_bytes, "window": schedule.cache.window_page_bytes, "snapshot": snapshot}


def least_pages(window: int, context: int) -> dict[Kind, int]:
    """For one request of the whole context, and nothing to reuse."""
    full = ceil_div(context, PAGE_TOKENS)
    return {"full": full, "window": min(full, _window_pages(window + STEP_TOKENS) + 1), "snapshot": 0}


def pool_pages(window: int, slots: int, tokens: int) -> dict[Kind, int]:
    """For a pool that holds so many tokens."""
    least = least_pages(window, tokens)
    full, share = least["full"], least["full"] // _CHECKPOINT_SHARE
    kept = max(share, min(_CHECKPOINTS * _window_pages(window), full // 4))
    windowed = min(full, slots * least["window"] + kept)
    return {"full": full, "window": windowed, "snapshot": max(share, min(_CHECKPOINTS, full))}


def _window_pages(window: int) -> int:
    """The most that so many positions lie in."""
    return ceil_div(window, PAGE_TOKENS) + 1
