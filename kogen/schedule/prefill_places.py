"""Places prefill's buffers in the scratch memory. Those that are never needed together take the same room."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kogen.ir.geometry import ALIGNMENT, round_up
from kogen.ir.prefill import Buffer, Loop


def place(start: int, lasting: Iterable[Buffer], loops: Sequence[Loop]) -> dict[str, int]:
    """The offset of each buffer, by its name. The `lasting` ones come first, from `start` on."""
    offsets: dict[str, int] = {}
    for buffer in lasting:
        offsets[buffer.name] = round_up(start, ALIGNMENT)
        start = offsets[buffer.name] + buffer.size
    for loop in loops:
        offsets |= _place_locals(round_up(start, ALIGNMENT), loop)
    return offsets


def _place_locals(start: int, loop: Loop) -> dict[str, int]:
    """The largest first, each in the lowest gap among those whose lives meet its own."""
    lives, offsets = _lives(loop), dict[Buffer, int]()
    for buffer in sorted(loop.buffers, key=lambda buffer: -buffer.size):
        offset = start
        for other in sorted(offsets, key=offsets.__getitem__):
            if lives[buffer] & lives[other] and offsets[other] < offset + buffer.size:
                offset = max(offset, round_up(offsets[other] + other.size, ALIGNMENT))
        offsets[buffer] = offset
    return {buffer.name: offset for buffer, offset in offsets.items()}


def _lives(loop: Loop) -> dict[Buffer, set[int]]:
    """The phases from each buffer's first use to its last. What the last phase writes may be for the next layer."""
    uses: dict[Buffer, list[int]] = {buffer: [] for buffer in loop.buffers}
    for number, phase in enumerate(loop.phases):
        reads, writes = phase.accesses()
        for buffer in uses.keys() & {*reads, *writes, *phase.traced.values()}:
            uses[buffer] += (0, number) if phase is loop.phases[-1] and buffer in writes else (number,)
    return {buffer: set(range(min(own), max(own) + 1)) if own else set() for buffer, own in uses.items()}
