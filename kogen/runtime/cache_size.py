"""Fits the context and the pool of pages to a GPU's memory."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence

from kogen.ir.geometry import PAGE_TOKENS, round_up
from kogen.ir.schedule import Schedule
from kogen.runtime.footprint import Footprint, footprint

_CONVERSATIONS, _FEWEST_TOKENS = 4, 16_384  # What a pool holds by default, if memory allows.
_DEFAULT_SHARE, _MOST_SHARE = 0.5, 0.9  # Of the memory that the model leaves.
_CONTEXT_UNIT = 1024
_USEFUL_CONTEXT = 8192  # Below this, the context takes the last of the memory.


def usual_tokens(slots: int, context: int) -> int:
    """Of a pool, if memory is no limit."""
    return max(_FEWEST_TOKENS, max(_CONVERSATIONS, slots) * round_up(context, PAGE_TOKENS))


def fit_cache(
    kernels: Sequence[Schedule],
    context: int,
    chosen: bool,
    tokens: int | None,
    free_bytes: int,
    scratch_bytes: int = 0,
) -> Footprint:
    """A context that the user has not `chosen` is cut to what fits. `tokens` is the pool's size, if that was chosen.

    The result may need more than `free_bytes`.
    """

    def need(context: int, tokens: int | None) -> Footprint:
        return footprint(kernels, context, scratch_bytes, tokens)

    if tokens:
        return need(min(context, tokens), tokens).in_full()
    least = need(1, None)
    room = free_bytes - least.needed_bytes - least.filter_bytes

    def within(share: float, found: Footprint) -> bool:
        return found.in_full().needed_bytes - least.needed_bytes <= share * room

    if not chosen:
        roomy = _longest(context, lambda length: within(_MOST_SHARE, need(length, length)))
        tight = _longest(min(context, _USEFUL_CONTEXT), lambda length: need(length, None).needed_bytes <= free_bytes)
        context = max(roomy, tight, min(context, _CONTEXT_UNIT))
    slots, each = kernels[-1].slots, round_up(context, PAGE_TOKENS)
    usual = _longest(usual_tokens(slots, context), lambda size: within(_DEFAULT_SHARE, need(context, size)))
    # Whoever chooses a context and a batch counts on room for all of its requests.
    needed = _longest(slots * each if chosen else each, lambda size: within(_MOST_SHARE, need(context, size)))
    return need(context, size if (size := max(usual, needed)) >= context else None)


def _longest(most: int, fits: Callable[[int], bool]) -> int:
    """`most`, or else the greatest multiple of the unit that fits, which may be 0."""
    if fits(most):
        return most
    return _CONTEXT_UNIT * bisect_right(range(_CONTEXT_UNIT, most, _CONTEXT_UNIT), False, key=lambda n: not fits(n))
