"""Has prefill read the admitted requests' prompts, a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from kogen.engine.batch_slots import BatchSlot
from kogen.engine.grants import Grants
from kogen.engine.jobs import Job
from kogen.runtime.pages import STEP_TOKENS
from kogen.runtime.prefill import Prefiller

SHORTEST_PREFILL = 16  # Fewer tokens are read sooner by the decode kernel.


class PromptReading:
    """`prefills` has none, or one for each model. With `always`, they read even short prompts."""

    def __init__(
        self, prefills: Sequence[Prefiller], always: bool, grants: Grants, check_open: Callable[[], None]
    ) -> None:
        self._prefills, self._always, self._grants, self._check_open = prefills, always, grants, check_open
        self.chunks = 0  # Those that it has read for the model.

    def prefilled(self, job: Job) -> int:
        """How much of it prefill reads. That has no head, so it cannot read a prompt that is to be scored."""
        pays = job.prompt_length > SHORTEST_PREFILL or self._always
        return job.prompt_length - 1 if self._prefills and pays and not job.scoring else 0

    def unread(self, slot: BatchSlot, job: Job) -> int:
        return max(0, self.prefilled(job) - len(slot.tokens))

    def read_next(self, jobs: Mapping[BatchSlot, Job], drafts: bool) -> None:
        """A chunk of the oldest prompt or, every other time, of that which is nearest its end."""
        if self.chunks % 2:
            slot = min(jobs, key=lambda slot: self.unread(slot, jobs[slot]))
        else:
            slot = min(jobs, key=lambda slot: jobs[slot].admitted_at or 0.0)
        job, prefix, start = jobs[slot], slot.prefix, len(slot.tokens)
        end = start + min(self.unread(slot, job), self._prefills[0].prefill.chunk)
        least = min(end, start + STEP_TOKENS)
        if not self._grants.require(slot, least):
            return
        end = self._grants.offer(slot, least, end)
        passage = slot.begin()
        self.read_chunk(self._prefills[0], slot, job.tokens[start:end], start, passage.orders)
        prefix.prefilled, prefix.tokens = end, job.tokens[:end]
        passage.end(end)
        prefix.release_behind()
        self.chunks += 1
        if drafts:
            self.read_for_draft(slot, job, end)

    def read_for_draft(self, slot: BatchSlot, job: Job, end: int) -> None:
        """Brings the draft model near to `end`, which the model must have reached: an MTP layer recalls its results."""
        prefix = slot.prefix
        while len(self._prefills) > 1 and len(prefix.draft_tokens) + SHORTEST_PREFILL <= end and not job.cancelled:
            start, slot.draft_stands_at = len(prefix.draft_tokens), None
            stop = min(end, start + self._prefills[1].prefill.chunk)
            self.read_chunk(self._prefills[1], slot, job.tokens[start:stop], start)
            prefix.draft_tokens, slot.draft_stands_at = job.tokens[:stop], stop

    def read_chunk(
        self, prefiller: Prefiller, slot: BatchSlot, chunk: list[int], start: int, snapshots: Sequence[int] = ()
    ) -> None:
        """A draft model reads a token that it lacks as its last."""
        self._check_open()
        last, draft = prefiller.prefill.schedule.embedded - 1, prefiller is not self._prefills[0]
        prefiller.read([min(token, last) for token in chunk] if draft else chunk, start, slot.number, snapshots, draft)
