"""Which waiting request gets a batch slot next, and with which prefix."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import Literal

import numpy as np

from kogen.engine.batch_slots import BatchSlot, idle_slot
from kogen.engine.jobs import Job
from kogen.engine.launches import Launches
from kogen.engine.prefix_cache import Match
from kogen.engine.reuse import reusable
from kogen.ir.geometry import PAGE_TOKENS

# With `sharing`, another request is about to read much of its prompt.
Obstacle = Literal["room", "sharing"]


class Admission:
    """Requests are admitted in order of arrival. One that waits for room holds up the later ones, so none starves."""

    def __init__(self, launches: Launches) -> None:
        self._launches = launches
        self._obstacles: dict[Job, Obstacle] = {}
        self._found_at: object = None

    def admit(self, waiting: Iterable[Job]) -> bool:
        """It says whether it has ended a launch."""
        launches, ended = self._launches, False
        slots, admitted = launches.slots, [slot.job for slot in launches.slots]
        jobs = [job for job in waiting if job not in admitted]
        for job in sorted(jobs, key=lambda job: job.admitted_at or math.inf):
            full = all(slot.taken for slot in slots)
            obstacle = None if full else self._known_obstacle(job)
            if (full or obstacle == "room") and (idle := idle_slot(slots, job.reader)):
                launches.end()
                idle.job, ended, obstacle = None, True, None
            elif full:
                continue
            if not obstacle and launches.running and not (obstacle := self._judge(job)[1]):
                launches.end()  # Only then is it known what each prefix holds.
                ended = True
            if not obstacle:
                match, obstacle = self._judge(job)
                if not obstacle:
                    self._place(job, match)
            if obstacle == "room":
                break
        return ended

    def _known_obstacle(self, job: Job) -> Obstacle | None:
        """One stands until a request comes or goes, or a chunk is read."""
        launches = self._launches
        now = [slot.job for slot in launches.slots if slot.taken], launches.prompts.chunks
        if now != self._found_at:
            self._obstacles, self._found_at = {}, now
        if launches.gave_way.get(job) == now[0]:
            return "room"
        return self._obstacles.get(job)

    def _judge(self, job: Job) -> tuple[Match, Obstacle | None]:
        launches = self._launches
        standing = {slot.prefix: slot.stands_at for slot in launches.slots if not slot.taken}
        match = Match() if job.rerun else launches.cache.match(job, launches.prompts.prefilled(job), standing)
        self._known_obstacle(job)
        if self._follows_another(job, match):
            self._obstacles[job] = "sharing"
        elif not launches.grants.has_room(job, match):
            self._obstacles[job] = "room"
        else:
            self._obstacles.pop(job, None)
        return match, self._obstacles.get(job)

    def _place(self, job: Job, match: Match) -> None:
        free = [slot for slot in self._launches.slots if not slot.taken]
        slot = next((slot for slot in free if slot.prefix is match.source), None) or min(free, key=self._last_use)
        if job.admitted_at is None:
            job.admitted_at, job.reused = time.monotonic(), match.start
        self._launches.admit(job, slot, match)

    def _last_use(self, slot: BatchSlot) -> int:
        """A recurrent state that stands in a slot is lost with it."""
        prefixes = self._launches.cache.prefixes
        return prefixes.index(slot.prefix) if slot.prefix in prefixes else -1

    def _follows_another(self, job: Job, match: Match) -> bool:
        """Whether prefill has yet to read, for another request, a page or more that this one could then reuse."""
        prompts = self._launches.prompts
        for slot in self._launches.slots:
            if (other := slot.job) and other.live and prompts.unread(slot, other) and not job.rerun:
                most = min(reusable(job.turn, other.turn), prompts.prefilled(job), prompts.prefilled(other))
                differing = np.flatnonzero(np.not_equal(job.tokens[:most], other.tokens[:most]))
                shared = int(differing[0]) if len(differing) else most
                if shared > len(slot.tokens) and shared >= match.start + PAGE_TOKENS:
                    slot.prefix.checkpoints = list(dict.fromkeys([*slot.prefix.checkpoints, shared]))
                    return True
        return False
