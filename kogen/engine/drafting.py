"""When a request makes drafts.

The kernel gives them up by itself once they have cost more than they gained. The request then goes on in the plain
kernel, at its full speed, and this decides when to try again.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass

from kogen.engine.jobs import Job
from kogen.ir.schedule import Drafter, Schedule
from kogen.schedule.cost import TYPICAL_POSITION, predict

_LEAST_BREAK_EVEN = 0.1
_REPEAT_TOKENS = 6  # Lookup is tried again when this many tokens in a row have come before.
_PAUSE_TOKENS, _LONGEST_PAUSE = 32, 512
_PAYING_TOKENS = 16  # A try that accepted this many was no failure.


@dataclass(frozen=True)
class Drafting:
    """A step pays for its `drafts` if it accepts `break_even` of them. With 0, it always makes them."""

    drafter: Drafter
    drafts: int
    break_even: float

    def give_up(self, job: Job) -> None:
        paid = sum(one.accepted for one in job.made[job.tried_at :]) >= _PAYING_TOKENS
        job.failures = 0 if paid else min(job.failures + 1, _LONGEST_PAUSE.bit_length())
        # Lookup has a sign to wait for, so it can afford one failure.
        doublings = max(0, job.failures - (self.drafter == "lookup"))
        job.retry_at = len(job.tokens) + min(_PAUSE_TOKENS * (2**doublings - 1), _LONGEST_PAUSE)

    def reconsider(self, job: Job) -> None:
        """After new tokens."""
        if job.retry_at is None or len(job.tokens) < job.retry_at:
            return
        if self.drafter == "lookup":
            history = array("i", job.tokens).tobytes()
            if history.find(array("i", job.tokens[-_REPEAT_TOKENS:]).tobytes(), 0, len(history) - 1) < 0:
                return
        job.retry_at, job.tried_at = None, len(job.made)


def plan_drafting(plain: Schedule, batched: Schedule) -> Drafting | None:
    if not (batched.batch and batched.batch.drafter):
        return None
    drafts = batched.batch.drafts
    us = predict(batched, TYPICAL_POSITION, 1 + drafts).us_per_token
    us += drafts * predict(batched.draft, TYPICAL_POSITION, 1).us_per_token if batched.draft else 0.0
    # A draft model that cannot pay even if it is always right is still run while it nearly is: the user asked for it.
    extra = min(us / predict(plain, TYPICAL_POSITION).us_per_token - 1, 0.75 * drafts)
    return Drafting(batched.batch.drafter, drafts, max(extra, _LEAST_BREAK_EVEN))
