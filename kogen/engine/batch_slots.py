"""Batch slots: which request has which KV cache, and what each cache holds."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from kogen.engine.jobs import Job
from kogen.engine.reuse import Turn, common_prefix, continues, reusable
from kogen.engine.snapshots import Rewinding, Truncating
from kogen.runtime.launcher import Order

_IDLE_S = 0.5  # A stream that has not been read for this long gives way to another thread's request.


@dataclass(eq=False)
class BatchSlot:
    """`tokens` are in the cache, the first `prefilled` of them by prefill. `draft_tokens` are in the draft model's."""

    number: int
    job: Job | None = None
    tokens: list[int] = field(default_factory=list)
    prefilled: int = 0
    draft_tokens: list[int] = field(default_factory=list)
    used_at: float = 0.0
    turn: Turn | None = None  # Whose the tokens are.
    state: Rewinding = field(default_factory=Truncating)
    draft_state: Rewinding = field(default_factory=Truncating)

    @property
    def taken(self) -> bool:
        return self.job is not None and self.job.live

    def hand_to(self, turn: Turn | None) -> None:
        """Forget what `turn` may not reuse, in the draft model's cache too."""
        allowed = reusable(turn, self.turn)
        del self.tokens[allowed:], self.draft_tokens[allowed:]
        self.prefilled = min(self.prefilled, allowed)
        if turn:
            turn.follow(self.turn)
        self.turn = turn

    def keep_for(self, tokens: Sequence[int], prefilled: int) -> None:
        """Forget what a request with `tokens` cannot use. Its last token is always read again, for its logits.

        Prefill and decode round differently. So a position is kept only if it was made as this request would make it,
        and no reply depends on earlier ones.
        """
        kept = common_prefix(self.tokens, tokens[:-1])
        if prefilled != self.prefilled:
            kept = min(kept, prefilled, self.prefilled)
        del self.tokens[kept:], self.draft_tokens[common_prefix(self.draft_tokens, tokens[:-1]) :]
        self.state.branch_at(kept)
        self.rewind()

    def rewind(self) -> None:
        """Forget the tokens that a recurrent state cannot go on from."""
        del self.tokens[self.state.rewind(len(self.tokens)) :]
        del self.draft_tokens[self.draft_state.rewind(len(self.draft_tokens)) :]
        self.prefilled = min(self.prefilled, len(self.tokens))

    def order_to_reread(self, tokens: Sequence[int], position: int, limit: int) -> Order:
        """For a tool that runs the kernel itself, from the last token of the prompt that the slot has just answered."""
        del self.tokens[position:], self.draft_tokens[:]
        self.rewind()
        assert len(self.tokens) == position, "the slot has no snapshot there"
        return Order(tokens, position, limit, slot=self.number, snapshots=self.state.begin(position).orders)

    def forget(self) -> None:
        self.tokens, self.draft_tokens = [], []
        self.rewind()


def find_slot(
    slots: Sequence[BatchSlot], tokens: Sequence[int], reader: int, turn: Turn | None = None
) -> BatchSlot | None:
    """A free slot, or else that of a stream which nobody is reading. With None, the request must wait."""

    def worth(slot: BatchSlot) -> tuple[int, float]:
        # The prefix that a slot shares with the request saves work now. Its other tokens are lost, but may never be
        # wanted again. If no slot saves any work, the one that has been unused the longest is taken.
        shared = common_prefix(slot.tokens[: reusable(turn, slot.turn)], tokens)
        lost = 0 if shared == len(tokens) or continues(turn, slot.turn) else len(slot.tokens) - shared
        return max(0, 2 * shared - lost), -slot.used_at

    if free := [slot for slot in slots if not slot.taken]:
        return max(free, key=worth)
    now = time.monotonic()
    idle = {
        slot: job.read_at
        for slot in slots
        if (job := slot.job) and job.read_at < math.inf and (job.reader == reader or now - job.read_at > _IDLE_S)
    }
    return min(idle, key=idle.__getitem__, default=None)
