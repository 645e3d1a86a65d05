"""When a request has drafts at all. The kernel chooses their number in each round (templates/loop/batch/rounds.j2).

A request that is alone leaves that kernel once its drafts have lost all of its credit. It goes on in the plain kernel
at full speed, and this decides when to try again: so seldom that the tries together cost about EARNINGS of its time.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, replace

from kogen.engine.jobs import Job
from kogen.ir.schedule import Schedule
from kogen.runtime.batch import EARNINGS, MOST_CREDIT, DraftMode, Drafts
from kogen.runtime.launcher import DraftRecord
from kogen.schedule.rounds import RoundCosts, draft_passes, round_costs
from kogen.target.loading import optional_latency_ns

_TRY_STEPS, _LEAST_CREDIT = 3.0, 1.5  # A try that fails may lose the first, with its relaunch, in plain steps.
_PREFILL_TOKENS = 128  # Prefill reads so many in about the time of one pass.
_REPEAT_TOKENS = 6  # Lookup is tried again when this many tokens in a row have come before.
_PAYING_TOKENS = 16  # A try that accepted this many was no failure.
_EARNINGS_AFTER_GAINS = 5 * EARNINGS
_HOPELESS_TRIES = 2  # After so many failures in a row, new requests start without the drafter too.
_DEAREST_DRAFT = 0.9  # In plain steps.


@dataclass
class Drafting:
    """A round has up to `drafts` for each request. Costs and credit are in plain steps.

    The last three outlast a request. The credit that one `saved` with the drafter carries the next through a bad start.
    Once the drafter has `failed` in a few tries in a row, its pause goes on in the next request, after `waited` tokens.
    """

    drafts: int
    costs: RoundCosts
    relaunch_us: float
    mode: DraftMode = DraftMode.ADAPTIVE
    pretended: int = 0
    saved: float = 0.0
    failed: int = 0
    waited: int = 0

    @property
    def _relaunch(self) -> float:
        return self.relaunch_us / self.costs.plain_us

    @property
    def _credit(self) -> float:
        return max(_LEAST_CREDIT, _TRY_STEPS - self._relaunch)

    def for_launch(self, drafts: int) -> Drafts:
        return Drafts(drafts, self.mode, self.pretended, self.costs)

    def admit(self, job: Job) -> None:
        if self.failed >= _HOPELESS_TRIES and self.mode.adapts and job.tries_drafter and not job.made:
            job.paused_at, job.tries_drafter = len(job.tokens) - self.waited, False

    def begin(self, job: Job, behind: int) -> None:
        """Before a launch with drafts. A new try is lent the cost of reading the drafter's `behind` tokens."""
        if job.tries_drafter and job.paused_at is None:
            catch_up = behind // len(self.costs.steps) * self.costs.read
            job.draft_record, job.tries_drafter = DraftRecord(max(self._credit, self.saved) + catch_up), False

    def note(self, job: Job, record: DraftRecord) -> None:
        """After a launch with drafts. A reply that is too short to tell passes on what is left of the saved credit."""
        job.draft_record, self.saved = record, max(0.0, min(self.saved, record.credit))
        if (right := record.tries - record.misses) > _PAYING_TOKENS / 4:
            self.saved, self.failed = min(record.credit + right * right / record.tries, MOST_CREDIT), 0

    def give_up(self, job: Job) -> None:
        paid = sum(one.accepted for one in job.made[job.tried_at :]) >= _PAYING_TOKENS
        job.failures, job.paused_at = 0 if paid else job.failures + 1, len(job.tokens)
        if self.costs.draft and not paid:
            self.failed, self.waited = self.failed + 1, 0

    def reconsider(self, job: Job, behind: int, prefills: bool) -> None:
        """After new tokens. The drafter has `behind` of them to read, by prefill if it `prefills`."""
        if job.paused_at is None:
            return
        self.waited = len(job.tokens) - job.paused_at
        earnings = EARNINGS if job.failures or self.failed else _EARNINGS_AFTER_GAINS
        spare = earnings * self.waited - self._credit - 2 * self._relaunch
        passes = 1 + behind / _PREFILL_TOKENS if prefills else behind / len(self.costs.steps)
        if self.costs.draft and spare >= passes * self.costs.read + (self._relaunch if prefills else 0.0):
            job.tries_drafter, self.waited = True, 0
        # Lookup has a sign to wait for, so it can afford one failure.
        elif (spare >= 0 or job.failures < 2) and self.mode is DraftMode.ADAPTIVE and _repeats(job.tokens):
            job.draft_record = replace(job.draft_record, credit=self._credit)
        else:
            return
        job.paused_at, job.tried_at = None, len(job.made)


def _repeats(tokens: list[int]) -> bool:
    history = array("i", tokens).tobytes()
    return history.find(array("i", tokens[-_REPEAT_TOKENS:]).tobytes(), 0, len(history) - 1) >= 0


def plan_drafting(plain: Schedule, batched: Schedule, fixed: bool = False) -> Drafting | None:
    if not (batched.batch and batched.batch.drafter):
        return None
    drafts, costs = batched.batch.drafts, round_costs(plain, batched)
    extra = costs.steps[drafts] + draft_passes(batched, drafts) * costs.draft - 1
    # Drafts that cannot pay even if always right are still made while they nearly are: the user asked for them.
    if extra > _DEAREST_DRAFT * drafts:
        costs = costs.scaled(_DEAREST_DRAFT * drafts / extra)
    relaunch_us = optional_latency_ns(plain.target, "relaunch_ns") / 1e3
    return Drafting(drafts, costs, relaunch_us, DraftMode.FIXED if fixed else DraftMode.ADAPTIVE)
