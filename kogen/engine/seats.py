"""Which request has which KV cache, and what each cache holds."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from kogen.engine.jobs import Job
from kogen.engine.reuse import Turn, common_prefix, continues, reusable

_IDLE_S = 0.5  # A stream that has not been read for this long gives way to another thread's request.


@dataclass(eq=False)
class Seat:
    """`tokens` are in the cache, the first `prefilled` of them by prefill. `draft_tokens` are in the draft model's."""

    number: int
    job: Job | None = None
    tokens: list[int] = field(default_factory=list)
    prefilled: int = 0
    draft_tokens: list[int] = field(default_factory=list)
    used_at: float = 0.0
    turn: Turn | None = None  # Whose the tokens are.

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
        self.prefilled = min(self.prefilled, kept)

    def forget(self) -> None:
        self.tokens, self.prefilled, self.draft_tokens = [], 0, []


def find_seat(seats: Sequence[Seat], tokens: Sequence[int], reader: int, turn: Turn | None = None) -> Seat | None:
    """A free one, else that of a stream which nobody waits for; else the request must wait for its turn."""

    def worth(seat: Seat) -> tuple[int, float]:
        # What a seat shares is saved now. The rest is lost, but may never be wanted again. If nothing is gained, the
        # seat that has been unused the longest goes.
        shared = common_prefix(seat.tokens[: reusable(turn, seat.turn)], tokens)
        lost = 0 if shared == len(tokens) or continues(turn, seat.turn) else len(seat.tokens) - shared
        return max(0, 2 * shared - lost), -seat.used_at

    if free := [seat for seat in seats if not seat.taken]:
        return max(free, key=worth)
    now = time.monotonic()
    idle = {
        seat: job.read_at
        for seat in seats
        if (job := seat.job) and job.read_at < math.inf and (job.reader == reader or now - job.read_at > _IDLE_S)
    }
    return min(idle, key=idle.__getitem__, default=None)
