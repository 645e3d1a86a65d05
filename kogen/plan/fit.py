"""Whether a model and its KV cache fit a card's memory."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

from kogen.ir.schedule import Schedule
from kogen.runtime.footprint import Footprint, footprint


@dataclass(frozen=True)
class Fit(Footprint):
    """The driver's own memory is not counted."""

    memory_bytes: int
    longest_context: int

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.memory_bytes

    @property
    def filter_fits(self) -> bool:
        return self.needed_bytes + self.filter_bytes <= self.memory_bytes


def find_fit(schedule: Schedule, context: int, memory_bytes: int, most_context: int) -> Fit:
    """`most_context` is the limit that holds whatever the memory."""
    contexts = range(1, most_context + 1)
    longest = bisect_right(contexts, memory_bytes, key=lambda length: footprint([schedule], length).needed_bytes)
    return Fit(**vars(footprint([schedule], context)), memory_bytes=memory_bytes, longest_context=longest)
