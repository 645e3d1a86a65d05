"""Keeps a process making masks for each running job that has a grammar."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kogen.engine.batch_slots import BatchSlot
from kogen.engine.jobs import Job
from kogen.grammar.constraints import GrammarError
from kogen.grammar.followers import Follower
from kogen.runtime.device import Device
from kogen.runtime.mask_boards import MaskBoards


class Masks:
    """The boards are made for the first job that needs one. A grammar that fails takes only its own job with it."""

    def __init__(self, devices: Sequence[Device], slots: int) -> None:
        self._devices, self._slots = devices, slots
        self._boards: MaskBoards | None = None
        self._following: dict[BatchSlot, tuple[Job, Follower]] = {}

    def keep(self, jobs: Mapping[BatchSlot, Job]) -> None:
        """Stops following all but these, in these batch slots."""
        for slot, (job, follower) in list(self._following.items()):
            # After an interrupt, the kernel may have gone further than the job knows.
            if jobs.get(slot) is not job or follower.asked > len(job.tokens):
                follower.stop()
                del self._following[slot]

    def follow(self, slot: BatchSlot, job: Job) -> MaskBoards | None:
        """The boards for the job's order, if it needs masks. No launch may be running."""
        if not job.grammar or job.scoring:
            return None
        if self._boards is None:
            self._boards = MaskBoards(self._devices, self._slots, job.grammar.vocabulary)
        if slot not in self._following:
            try:
                reply = job.tokens[job.prompt_length :]
                self._following[slot] = job, Follower(job.grammar, self._boards, slot.number, job.prompt_length, reply)
            except GrammarError as error:
                job.fail(error)
                return None
        _, follower = self._following[slot]
        follower.ask(len(job.tokens))
        return self._boards

    def watch(self) -> bool:
        """Fails the jobs whose masks will not come, and says if there were any."""
        failed = False
        for job, follower in self._following.values():
            if job.live and (error := follower.failure()):
                job.fail(error)
                failed = True
        return failed
