"""Batch slots: which request has which, and where its recurrent state stands.

Unlike a KV cache, that state cannot forget its last tokens. A request goes on either exactly where the state stands, or
from a snapshot that a kernel took as it passed a position, or from the start.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kogen.engine.jobs import Job
from kogen.engine.prefixes import Prefix
from kogen.ir.state import SNAPSHOTS
from kogen.runtime.launcher import Order
from kogen.runtime.memory import ModelMemory

_IDLE_S = 0.5  # A stream that has not been read for this long gives way to another thread's request.


class Passage(NamedTuple):
    """One run of a kernel over a slot.

    `orders` are for the kernel, as templates/core/recurrent.j2 explains. `end` takes the position at which it left.
    """

    orders: Sequence[int]
    end: Callable[[int], None]


class BatchSlot:
    """`prefix` is that of its latest job. Where a state stands is unknown while a kernel runs or was interrupted."""

    def __init__(self, number: int, memory: ModelMemory, prefix: Prefix) -> None:
        self.number, self._memory = number, memory
        self.job: Job | None = None
        self.prefix = prefix
        self.stands_at: int | None = None
        self.draft_stands_at: int | None = None
        memory.tables[number] = prefix.table

    @property
    def taken(self) -> bool:
        return self.job is not None and self.job.live

    @property
    def tokens(self) -> list[int]:
        return self.prefix.tokens

    def take(self, prefix: Prefix, source: Prefix | None = None) -> None:
        """`prefix` began as a copy of `source`."""
        self.job = None
        if source is not self.prefix:
            self.stands_at = self.draft_stands_at = None
        self._memory.tables[self.number], self.prefix = prefix.table, prefix
        self.rewind()

    def rewind(self, length: int | None = None) -> None:
        """Forgets all beyond `length` tokens, and those that it cannot go on from."""
        prefix = self.prefix
        length = len(prefix.tokens) if length is None else min(length, len(prefix.tokens))
        if (start := prefix.last_start(length, self.stands_at)) < len(prefix.tokens):
            prefix.cut(start)
        if self.stands_at != start:
            self.stands_at = None
        if self._memory.draft_needs_snapshots and self.draft_stands_at != len(prefix.draft_tokens):
            prefix.draft_tokens, self.draft_stands_at = [], None

    def forget(self) -> None:
        self.prefix.cut(0)
        self.stands_at = self.draft_stands_at = None

    def begin(self) -> Passage:
        """For a kernel that reads on from the slot's tokens, which `rewind` has just allowed."""
        memory, prefix, start, stood_at = self._memory, self.prefix, len(self.tokens), self.stands_at
        if not prefix.recurrent:
            return Passage((), lambda position: None)
        orders, self.stands_at = list[int](), None
        if start and start != stood_at:
            memory.restore_snapshot(self.number, 0, prefix.table.pages["snapshot"][start])
            orders.append(-start)
        orders = [*orders, *(position for position in prefix.checkpoints if position > start)][:SNAPSHOTS]

        def end(position: int) -> None:
            for number, order in enumerate(orders):
                if 0 < order <= position and (page := memory.pool.take_snapshot(prefix.table)):
                    memory.save_snapshot(self.number, number, page)
                    prefix.table.pages["snapshot"][order] = page
            # A kernel that left where it began may not have restored its snapshot.
            self.stands_at = position if position != start else stood_at

        return Passage(orders, end)

    def order_to_reread(self, tokens: Sequence[int], position: int, limit: int) -> Order:
        """For a tool that runs the kernel itself, from the last token of the prompt that the slot has just answered."""
        self.prefix.draft_tokens = []
        self.rewind(position)
        assert len(self.tokens) == position, "the slot has no checkpoint there"
        return Order(tokens, position, limit, slot=self.number, snapshots=self.begin().orders)


def idle_slot(slots: Sequence[BatchSlot], reader: int) -> BatchSlot | None:
    """That of a stream which nobody is reading, and which may so give way to a request of the `reader` thread."""
    now = time.monotonic()
    idle = {
        slot: job.read_at
        for slot in slots
        if (job := slot.job) and job.live and job.read_at < math.inf
        if job.reader == reader or now - job.read_at > _IDLE_S
    }
    return min(idle, key=idle.__getitem__, default=None)
