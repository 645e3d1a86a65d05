"""Starts and ends the launches that serve the admitted requests."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kogen.engine.batch_slots import BatchSlot
from kogen.engine.drafting import Drafting
from kogen.engine.jobs import Job, not_finite
from kogen.engine.masks import Masks
from kogen.engine.snapshots import Passage, rewinding
from kogen.errors import DeviceError
from kogen.ir.state import SNAPSHOTS
from kogen.render.abi import Finish
from kogen.runtime.batch import Made, ResidentBatch, read_word
from kogen.runtime.launcher import Order, Sampling
from kogen.runtime.mask_boards import MaskBoards
from kogen.runtime.prefill import Prefiller
from kogen.runtime.resident import Resident

SHORTEST_PREFILL = 16  # Fewer tokens are read sooner by the decode kernel.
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

    A request alone, with no drafts to check, gets the kernel that was made for one.
    """

    def __init__(self, kernels: Kernels, drafting: Drafting | None, check_open: Callable[[], None]) -> None:
        self.kernels, self.drafting, self.memory = kernels, drafting, kernels.single.memory
        model, draft = self.memory.needs_snapshots, self.memory.draft_needs_snapshots
        self.slots = [
            BatchSlot(number, state=rewinding(model, SNAPSHOTS), draft_state=rewinding(draft, 0))
            for number in range(self.memory.slots)
        ]
        self.reused = 0  # The positions that the request which was admitted last did not have to read.
        self._check_open = check_open
        self._masks = Masks(self.memory.devices, self.memory.slots)
        self._running: dict[BatchSlot, Job] = {}
        self._passages: dict[BatchSlot, tuple[Passage, Passage]] = {}  # The model's and the draft model's.
        self._scoring: set[Job] = set()  # Those of them that were scoring when the launch began.
        self._batched, self._drafts = False, 0
        self._deadline = 0.0

    def serves(self, job: Job) -> bool:
        return job in self._running.values()

    def admit(self, job: Job, slot: BatchSlot) -> None:
        """The launch must have ended."""
        slot.keep_for(job.tokens[: job.needed_position + 1], self._prefilled(job))
        slot.job, slot.used_at, self.reused = job, time.monotonic(), len(slot.tokens)
        job.reused = self.reused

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
        while (jobs := self._live()) or self._running:
            if not self._running:
                try:
                    return self._start(jobs)
                except DeviceError as error:
                    return self._fail(jobs, error)
            served = {slot: job for slot, job in self._running.items() if job.finish in (Finish.NONE, Finish.LEFT)}
            scored = any(job.live and not job.scoring for job in self._scoring)
            if jobs and served == jobs and not scored and self._choice(jobs) == (self._batched, self._drafts):
                return None
            self.end()
        return None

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
            slot.tokens = job.tokens[: outcome.position]
            if self._batched:
                slot.draft_tokens = job.tokens[: outcome.draft_position]
            passage, draft_passage = self._passages[slot]
            passage.end(outcome.position)
            draft_passage.end(outcome.draft_position if self._batched else len(slot.draft_tokens))
            if job in self._scoring and not job.scoring:
                slot.keep_for(job.tokens, self._prefilled(job))
            if outcome.finish == Finish.BACKED_OFF and self.drafting:
                self.drafting.give_up(job)
            elif outcome.finish == Finish.NOT_FINITE:
                self._doubt(slot, job)
        self._running = {}

    def _fail(self, jobs: dict[BatchSlot, Job], error: DeviceError) -> None:
        """A reply that is whole stands, unless there is no other to report the fault."""
        for slot in jobs:
            slot.forget()
        for job in [job for job in jobs.values() if job.live] or jobs.values():
            job.fail(error)
        self._running = {}

    def _doubt(self, slot: BatchSlot, job: Job) -> None:
        """A NaN spreads to the earlier tokens of its pass, so it may come from a draft or the slot's last request."""
        kernels = self.kernels
        slot.forget()
        if job.rerun or not (kernels.batch or kernels.prefills or kernels.single.schedule.grid.rows > 1):
            job.fail(not_finite(job.needed_position), Finish.NOT_FINITE)
        job.rerun = True

    def _live(self) -> dict[BatchSlot, Job]:
        return {slot: slot.job for slot in self.slots if slot.job and slot.job.live}

    def _choice(self, jobs: dict[BatchSlot, Job]) -> tuple[bool, int]:
        """Whether they need the batch kernel, and the drafts that it should make."""
        rerun = any(job.rerun for job in jobs.values())
        hopeful = not rerun and any(job.retry_at is None and not job.scoring for job in jobs.values())
        scores = (
            not rerun and bool(self.kernels.batch) and any(job.scoring for job in jobs.values())
        )  # It has more rows.
        drafts = 0
        if self.drafting and self.kernels.batch and hopeful:
            drafts = min(self.drafting.drafts, self.kernels.batch.schedule.grid.rows // len(jobs) - 1)
        return len(jobs) > 1 or drafts > 0 or scores or self.kernels.always_batch, drafts

    def _collect(self) -> bool:
        found = False
        for slot, job in self._running.items():
            if job in self._scoring:
                found |= self._collect_prompt_scores(slot, job)
                continue
            known = job.prompt_length + len(job.made)
            words = self.memory.new_tokens(slot.number, known, job.limit)
            if words and (count := job.sampling.logprobs) is not None:  # A token waits for its record.
                scores = self.memory.logprobs.read(slot.number, known, known + len(words), count)
                job.scores[len(job.made) :], words = scores, words[: len(scores)]
            job.extend([read_word(word) if self._batched else Made(word) for word in words])
            found |= bool(words)
            if words and self.drafting:
                self.drafting.reconsider(job)
        return found

    def _collect_prompt_scores(self, slot: BatchSlot, job: Job) -> bool:
        first, count = len(job.prompt_scores) + 1, job.sampling.prompt_logprobs or 0
        job.extend_scores(scores := self.memory.logprobs.read(slot.number, first, job.prompt_length + 1, count))
        return bool(scores)

    def _renew_deadline(self) -> None:
        self._deadline = time.monotonic() + _STALL_S + max(len(job.tokens) for job in self._running.values())

    def _prefilled(self, job: Job) -> int:
        """Prefill has no head, so it cannot read a prompt that is to be scored."""
        pays = job.prompt_length > SHORTEST_PREFILL or self.kernels.always_prefill
        return job.prompt_length - 1 if self.kernels.prefills and pays and not job.scoring else 0

    def _start(self, jobs: dict[BatchSlot, Job]) -> None:
        kernels, (batched, drafts) = self.kernels, self._choice(jobs)
        self.memory.stop()  # An interrupt may have left a launch running.
        self._masks.keep(jobs)
        boards = {}
        for slot, job in jobs.items():
            slot.rewind()
            boards[slot] = self._masks.follow(slot, job)
            if not job.live:  # Its grammar has failed. The next look starts the others.
                return
            self._prefill(slot, job, drafts > 0)
            if job.cancelled:  # The next look starts the others.
                job.finish = Finish.LEFT
                return
        self._passages = {
            slot: (
                slot.state.begin(len(slot.tokens), job.prompt_length),
                slot.draft_state.begin(len(slot.draft_tokens)),
            )
            for slot, job in jobs.items()
        }
        orders = [_order(slot, job, boards[slot], self._passages[slot][0].orders) for slot, job in jobs.items()]
        if kernels.batch and batched:
            kernels.batch.start(
                orders, drafts, self.drafting.break_even * drafts / self.drafting.drafts if self.drafting else 0.0
            )
        else:
            kernels.single.start(orders[0])
        self._scoring = {job for job in jobs.values() if job.scoring}
        self._batched, self._drafts, self._running = batched, drafts, jobs
        self._renew_deadline()

    def _prefill(self, slot: BatchSlot, job: Job, drafts: bool) -> None:
        prefills = self.kernels.prefills
        while len(slot.tokens) < (end := self._prefilled(job)) and not job.cancelled:
            passage = slot.state.begin(len(slot.tokens), job.prompt_length)
            chunk = self.read_chunk(prefills[0], slot, job.tokens[:end], len(slot.tokens), passage.orders)
            slot.prefilled = len(slot.tokens) + len(chunk)
            slot.tokens += chunk
            passage.end(len(slot.tokens))
        drafts = drafts and len(prefills) > 1
        # An MTP layer recalls what the model made of the token before.
        known = job.tokens[:-1][: len(slot.tokens) + 1 if drafts and prefills[1].prefill.lag else None]
        while drafts and len(slot.draft_tokens) + SHORTEST_PREFILL <= len(known) and not job.cancelled:
            passage = slot.draft_state.begin(len(slot.draft_tokens))
            slot.draft_tokens += self.read_chunk(prefills[1], slot, known, len(slot.draft_tokens))
            passage.end(len(slot.draft_tokens))

    def read_chunk(
        self, prefiller: Prefiller, slot: BatchSlot, tokens: list[int], start: int, snapshots: Sequence[int] = ()
    ) -> list[int]:
        """Returns the tokens that it read. A draft model reads a token that it lacks as its last."""
        self._check_open()
        plan = prefiller.prefill
        chunk, last = tokens[start : start + plan.chunk], plan.schedule.embedded - 1
        prefiller.read([min(token, last) for token in chunk], start, slot.number, snapshots)
        return chunk


def _order(slot: BatchSlot, job: Job, boards: MaskBoards | None, snapshots: Sequence[int]) -> Order:
    return Order(
        job.tokens,
        position=len(slot.tokens),
        limit=job.prompt_length + 1 if job.scoring else job.limit,
        sampling=Sampling(logprobs=job.sampling.prompt_logprobs) if job.scoring else job.sampling,
        end_tokens=job.stop_tokens,
        slot=slot.number,
        draft_position=len(slot.draft_tokens),
        prompt_length=job.prompt_length,
        unscored=len(job.tokens) - 1 - job.needed_position,
        boards=boards,
        snapshots=snapshots,
    )
