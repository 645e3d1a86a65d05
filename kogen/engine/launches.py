"""Starts and ends the launches that serve the admitted requests."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kogen.engine.batch_slots import BatchSlot, Passage
from kogen.engine.drafting import Drafting
from kogen.engine.grants import Grants, step_end
from kogen.engine.jobs import Job, not_finite
from kogen.engine.masks import Masks
from kogen.engine.prefix_cache import Match, PrefixCache
from kogen.engine.prompt_reading import PromptReading
from kogen.errors import DeviceError
from kogen.render.abi import Finish
from kogen.runtime.batch import Drafts, Made, ResidentBatch, read_word
from kogen.runtime.launcher import Order, Outcome, Sampling
from kogen.runtime.mask_boards import MaskBoards
from kogen.runtime.prefill import Prefiller
from kogen.runtime.resident import Resident

_REPLY_SHARE = 0.25  # Of the time that a chunk of a prompt took. Running replies then go on for this long.
_STALL_S = 60.0


@dataclass(frozen=True)
class Kernels:
    """`prefills` has none, or one for each model of the largest kernel.

    The last two are for edited kernels, which must run even where another would be faster.
    """

    single: Resident
    batch: ResidentBatch | None = None
    prefills: Sequence[Prefiller] = ()
    always_batch: bool = False
    always_prefill: bool = False


class Launches:
    """A request joins, or is cancelled, by the kernel's leaving at a token boundary and starting again.

    A request alone, with no drafts to check, gets the kernel that was made for one. Prompts and running replies
    take turns, a chunk of one prompt at a time.
    """

    def __init__(self, kernels: Kernels, drafting: Drafting | None, check_open: Callable[[], None]) -> None:
        self.kernels, self.drafting, self.memory = kernels, drafting, kernels.single.memory
        self.slots: list[BatchSlot] = []
        self.cache = PrefixCache(self.memory, lambda: [slot.prefix for slot in self.slots if slot.taken])
        self.slots += (BatchSlot(n, self.memory, self.cache.empty_prefix()) for n in range(self.memory.slots))
        self.grants = Grants(self.memory.pool, self.slots, self._give_way)
        self.prompts = PromptReading(kernels.prefills, kernels.always_prefill, self.grants, check_open)
        # The jobs that lost their batch slot for lack of pages, each with the jobs that stayed.
        self.gave_way = weakref.WeakKeyDictionary[Job, list[Job]]()
        self.reused = 0  # The positions that the request which was admitted last did not have to read.
        self._masks = Masks(self.memory.devices, self.memory.slots)
        self._running: dict[BatchSlot, Job] = {}
        self._passages: dict[BatchSlot, Passage] = {}
        self._scoring: set[Job] = set()  # Those of them that were scoring when the launch began.
        self._batched, self._drafts = False, 0
        self._deadline = 0.0
        self._chunk_s = self._started_at = 0.0  # How long the last chunk took, if no launch has ended since.
        self._has_made = False

    @property
    def running(self) -> bool:
        return bool(self._running)

    def serves(self, job: Job) -> bool:
        return job in self._running.values()

    def admit(self, job: Job, slot: BatchSlot, match: Match) -> None:
        """The launch must have ended."""
        for other in self.slots:
            if not other.taken:
                other.prefix.release_beyond(len(other.tokens))
        slot.take(self.cache.open(job, match), match.source)
        slot.job, self.reused = job, len(slot.tokens)
        if self.drafting:
            self.drafting.admit(job)
        self.grants.require(slot, len(slot.tokens))

    def _give_way(self, job: Job) -> None:
        self.gave_way[job] = list(self._live().values())

    def collect(self) -> bool:
        """Give the jobs what the launch has made since the last call, and say if there was any."""
        if not self._running:
            return False
        device = self.memory.device
        if self._masks.watch() | self._collect():
            self._renew_deadline()
            return True
        if (busy := self.memory.busy()) and (time.monotonic() < self._deadline or device.prelude == "sim"):
            return False
        stalled = [job for job in self._running.values() if job.live] if busy else []
        self.end()
        for job in stalled:
            job.fail(DeviceError(f"{device.name} made no token for over {_STALL_S:.0f} s"))
        return True

    def keep_going(self) -> None:
        """See to it that the right kernel runs for the admitted jobs, and for no others."""
        self._keep_going()
        if not self._running:
            self._masks.keep(self._live())

    def _keep_going(self) -> None:
        if self._running and self._goes_on():
            return
        self.end()
        for slot, job in self._live().items():
            slot.rewind()
            if job.cancelled:
                job.finish = Finish.LEFT
        ready, reading = self._sorted()
        try:
            if reading and not (ready and self._chunk_s):
                start = time.monotonic()
                self.memory.stop()  # An interrupt may have left a launch running.
                self.prompts.read_next(reading, self._choice(self._live())[1] > 0)
                self._chunk_s, (ready, reading) = time.monotonic() - start, self._sorted()
            if ready:
                self._start(ready)
        except DeviceError as error:
            self._fail(self._live(), error)

    def _sorted(self) -> tuple[dict[BatchSlot, Job], dict[BatchSlot, Job]]:
        """The live jobs that are ready for a launch, and those that wait for prefill."""
        live = self._live()
        reading = {slot: job for slot, job in live.items() if self.prompts.unread(slot, job)}
        return {slot: job for slot, job in live.items() if slot not in reading}, reading

    def _goes_on(self) -> bool:
        """Whether the launch is the right one still."""
        ready, reading = self._sorted()
        served = {slot: job for slot, job in self._running.items() if job.finish in (Finish.NONE, Finish.LEFT)}
        scored = any(job.live and not job.scoring for job in self._scoring)
        if not ready or served != ready or scored or self._choice(ready) != (self._batched, self._drafts):
            return False
        # Replies get a token at least, unless that takes as long as the chunk did.
        share = _REPLY_SHARE if self._has_made else 1
        return not reading or time.monotonic() - self._started_at < share * self._chunk_s

    def end(self) -> None:
        """Have the launch leave, if it has not, and note where each job stands."""
        running, kernels = self._running, self.kernels
        if not running:
            return
        try:
            self.memory.stop()
            outcomes = kernels.batch.outcomes() if kernels.batch and self._batched else [kernels.single.outcome()]
        except DeviceError as error:
            self._fail(running, error)
            return
        self._collect()
        for slot, job in running.items():
            outcome = outcomes[slot.number if self._batched else 0]
            self._note(slot, job, outcome)
            if self.drafting and self._drafts:
                self.drafting.note(job, outcome.draft_record)
            if outcome.finish == Finish.BACKED_OFF and self.drafting:
                self.drafting.give_up(job)
            elif outcome.finish == Finish.NOT_FINITE:
                self._doubt(slot, job)
        self._running, self._chunk_s = {}, 0.0

    def _note(self, slot: BatchSlot, job: Job, outcome: Outcome) -> None:
        prefix = slot.prefix
        prefix.tokens = job.tokens[: outcome.position]
        if self._batched:
            prefix.draft_tokens = job.tokens[: outcome.draft_position]
        slot.draft_stands_at = len(prefix.draft_tokens)
        self._passages[slot].end(outcome.position)
        if job in self._scoring and not job.scoring:
            slot.rewind(min(len(job.tokens) - 1, prefix.made_alike(self.prompts.prefilled(job))))
        prefix.release_behind()
        if not job.live:
            prefix.release_beyond(len(prefix.tokens))
        self.cache.touch(prefix)

    def _fail(self, jobs: dict[BatchSlot, Job], error: DeviceError) -> None:
        """A reply that is whole stands, unless there is no other to report the fault."""
        for slot in jobs:
            slot.forget()
        for job in [job for job in jobs.values() if job.live] or jobs.values():
            job.fail(error)
        self._running = {}

    def _doubt(self, slot: BatchSlot, job: Job) -> None:
        """A NaN spreads to the earlier tokens of its pass, so it may come from a draft or an earlier request."""
        kernels = self.kernels
        slot.forget()
        if job.rerun or not (kernels.batch or kernels.prefills or kernels.single.schedule.grid.rows > 1):
            job.fail(not_finite(job.needed_position), Finish.NOT_FINITE)
        job.rerun = True

    def _live(self) -> dict[BatchSlot, Job]:
        return {slot: slot.job for slot in self.slots if slot.job and slot.job.live}

    def drafts_for(self, requests: int) -> int:
        """The most that each of them has rows for."""
        batch = self.kernels.batch
        return min(self.drafting.drafts, batch.schedule.grid.rows // requests - 1) if self.drafting and batch else 0

    def _choice(self, jobs: dict[BatchSlot, Job]) -> tuple[bool, int]:
        """Whether they need the batch kernel, and the drafts that it should make."""
        rerun = any(job.rerun for job in jobs.values())
        hopeful = not rerun and any(job.paused_at is None and not job.scoring for job in jobs.values())
        # A prompt is scored sooner with more rows.
        scores = not rerun and bool(self.kernels.batch) and any(job.scoring for job in jobs.values())
        drafts = self.drafts_for(len(jobs)) if hopeful else 0
        return len(jobs) > 1 or drafts > 0 or scores or self.kernels.always_batch, drafts

    def _collect(self) -> bool:
        found = False
        for slot, job in self._running.items():
            if job in self._scoring:
                found |= self._collect_prompt_scores(slot, job)
                continue
            known = job.prompt_length + len(job.made)
            words = self.memory.new_tokens(slot.number, known, job.limit)
            if words and job.sampling.logprobs is not None:  # A token waits for its record.
                scores = self.memory.logprobs.read(slot.number, known, known + len(words))
                job.scores[len(job.made) :], words = scores, words[: len(scores)]
            job.extend([read_word(word) if self._batched else Made(word) for word in words])
            found |= bool(words)
            self._has_made |= bool(words)
            if words and self.drafting:
                self.drafting.reconsider(job, _behind(slot, job), len(self.kernels.prefills) > 1)
        return found

    def _collect_prompt_scores(self, slot: BatchSlot, job: Job) -> bool:
        scores = self.memory.logprobs.read(slot.number, len(job.prompt_scores) + 1, job.prompt_length + 1)
        job.extend_scores(scores)
        return bool(scores)

    def _renew_deadline(self) -> None:
        self._deadline = time.monotonic() + _STALL_S + max(len(job.tokens) for job in self._running.values())

    def _start(self, jobs: dict[BatchSlot, Job]) -> None:
        """If a job drops out meanwhile, the next look starts the others."""
        batched, drafts = self._choice(jobs)
        self.memory.stop()  # An interrupt may have left a launch running.
        for slot, job in jobs.items():
            if slot.job is not job or not self.grants.require(slot, step_end(slot, job)):
                return
        self._masks.keep(jobs)
        boards = {}
        for slot, job in jobs.items():
            boards[slot] = self._masks.follow(slot, job)
            if drafts and self.drafting:
                if job.tries_drafter or len(jobs) > 1 or not self.drafting.mode.adapts:
                    self.prompts.read_for_draft(slot, job, len(slot.tokens))
                self.drafting.begin(job, _behind(slot, job))
            if slot.job is not job or not job.live or job.cancelled:
                return
        granted = {slot: self.grants.grant(slot, job) for slot, job in jobs.items()}
        self._passages = {slot: slot.begin() for slot in jobs}
        orders = [_order(slot, job, boards[slot], self._passages[slot], granted[slot]) for slot, job in jobs.items()]
        for slot in jobs:
            slot.draft_stands_at = None
        try:
            self._launch(jobs, orders, batched, drafts)
        except KeyboardInterrupt:  # The kernel may have started, and no page may move while one runs.
            self.memory.stop()
            raise

    def _launch(self, jobs: dict[BatchSlot, Job], orders: Sequence[Order], batched: bool, drafts: int) -> None:
        kernels = self.kernels
        if kernels.batch and batched:
            kernels.batch.start(orders, self.drafting.for_launch(drafts) if self.drafting else Drafts())
        else:
            kernels.single.start(orders[0])
        self._scoring = {job for job in jobs.values() if job.scoring}
        self._batched, self._drafts, self._running = batched, drafts, jobs
        self._renew_deadline()
        self._started_at, self._has_made = time.monotonic(), False


def _behind(slot: BatchSlot, job: Job) -> int:
    """The tokens that the drafter has not read."""
    return len(job.tokens) - len(slot.prefix.draft_tokens)


def _order(slot: BatchSlot, job: Job, boards: MaskBoards | None, passage: Passage, granted: int) -> Order:
    return Order(
        job.tokens,
        position=len(slot.tokens),
        limit=job.prompt_length + 1 if job.scoring else job.limit,
        sampling=Sampling(logprobs=job.sampling.prompt_logprobs) if job.scoring else job.sampling,
        end_tokens=job.stop_tokens,
        slot=slot.number,
        draft_position=len(slot.prefix.draft_tokens),
        prompt_length=job.prompt_length,
        unscored=len(job.tokens) - 1 - job.needed_position,
        boards=boards,
        snapshots=passage.orders,
        granted=granted,
        draft_record=job.draft_record,
    )
