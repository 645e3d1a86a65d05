"""How far back a batch slot can go, and the snapshots of its recurrent state.

Unlike a KV cache, that state cannot forget its last tokens. A request goes on either exactly where the state stands, or
from a snapshot that a kernel took as it passed a position, or from the start.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

# A chat template often renders the last few tokens of a prompt otherwise once the reply has become history.
PROMPT_TAIL = 16


class Passage(NamedTuple):
    """One run of a kernel over a slot.

    `orders` are for the kernel, as templates/core/recurrent.j2 explains. `end` takes the position at which it left.
    """

    orders: Sequence[int]
    end: Callable[[int], None]


class Rewinding(Protocol):
    def rewind(self, length: int) -> int:
        """Forgets all beyond `length` tokens, and returns the most of those that the slot can go on from."""

    def branch_at(self, length: int) -> None:
        """A new request shares so many tokens with the slot."""

    def begin(self, start: int, prompt_length: int = 0) -> Passage:
        """For a kernel that reads from `start`, which `rewind` has just allowed."""


def rewinding(needs_snapshots: bool, snapshots: int) -> Rewinding:
    return Snapshots(snapshots) if needs_snapshots else Truncating()


class Truncating:
    """A KV cache alone can go on from any position."""

    def rewind(self, length: int) -> int:
        return length

    def branch_at(self, length: int) -> None:
        pass

    def begin(self, start: int, prompt_length: int = 0) -> Passage:
        return Passage((), lambda position: None)


class Snapshots:
    """`positions` has the position before which each snapshot holds the state, or 0 if it holds none."""

    def __init__(self, count: int) -> None:
        self.positions = [0] * count
        self._stands_at: int | None = None  # Unknown while a kernel runs, so also after one that was interrupted.
        self._branch = 0

    def rewind(self, length: int) -> int:
        self.positions = [position if position <= length else 0 for position in self.positions]
        if self._stands_at == length:
            return length
        self._stands_at = None
        return max(self.positions, default=0)

    def branch_at(self, length: int) -> None:
        """If it must read much of that again, such as a system prompt, the next request may part at the same place."""
        self._branch = length if length - self.rewind(length) > 2 * PROMPT_TAIL else 0

    def begin(self, start: int, prompt_length: int = 0) -> Passage:
        orders, stood_at = [0] * len(self.positions), self._stands_at
        self._stands_at = None
        if start and start != stood_at:
            orders[self.positions.index(start)] = -start
        for position in dict.fromkeys([prompt_length - 1, prompt_length - 1 - PROMPT_TAIL, self._branch]):
            spare = [number for number, order in enumerate(orders) if not order]
            if position > start and spare:
                number = min(spare, key=self._worth)
                self.positions[number], orders[number] = 0, position

        def end(position: int) -> None:
            pairs = zip(orders, self.positions, strict=True)
            self.positions = [order if 0 < order <= position else kept for order, kept in pairs]
            # A kernel that left where it began may not have restored its snapshot.
            self._stands_at = position if position != start else stood_at

        return Passage(orders, end)

    def _worth(self, number: int) -> int:
        """The tokens that a snapshot saves over the one before it."""
        position = self.positions[number]
        return position - max((other for other in self.positions if other < position), default=0)
