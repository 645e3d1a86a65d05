"""Gives the admitted requests their pages, a step at a time.

A request holds full pages for all tokens that it knows, and is granted a few more before each launch. None reserves
pages for its `max_tokens`. If the pool runs out even so, the request that came last gives way, and resumes later.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from kogen.engine.batch_slots import BatchSlot
from kogen.engine.jobs import Job
from kogen.engine.prefix_cache import Match
from kogen.errors import DeviceError
from kogen.ir.geometry import MAX_ROWS, PAGE_TOKENS, round_up
from kogen.runtime.pages import STEP_TOKENS, PagePool, numbers_of

_AHEAD_SHARE = 32  # A grant takes at most this part of the pool.


def reserved(job: Job) -> int:
    """The positions for which it holds full pages: those that it knows, and a step's."""
    return min(job.extent, len(job.tokens) + MAX_ROWS)


class Grants:
    """No kernel may be running when it grants. It tells `gave_way` of each job that loses its batch slot."""

    def __init__(self, pool: PagePool, slots: Sequence[BatchSlot], gave_way: Callable[[Job], None]) -> None:
        self._pool, self._slots, self._gave_way = pool, slots, gave_way
        self._ahead = min(STEP_TOKENS, pool.limits["full"] // _AHEAD_SHARE * PAGE_TOKENS)

    def has_room(self, job: Job, match: Match) -> bool:
        """Whether the job fits beside the others, with a page to spare for each of those."""
        others = [(slot.prefix.table.pages["full"], slot.job) for slot in self._slots if slot.job and slot.taken]
        if not others or "full" not in self._pool.kinds:
            return True
        held = {pages.get(n) or (other, n) for pages, other in others for n in numbers_of(0, reserved(other))}
        theirs = match.source.table.pages["full"] if match.source else {}
        shared = sum(theirs[number] in held for number in range(match.start // PAGE_TOKENS))
        return len(held) + len(others) + len(numbers_of(0, reserved(job))) - shared <= self._pool.limits["full"]

    def require(self, slot: BatchSlot, end: int) -> bool:
        """Pages for writing up to `end`, at any cost to later requests. It says whether the job still has the slot."""
        job, prefix = slot.job, slot.prefix
        assert job
        while not self._cover(slot, end, reserved(job)):
            taken = {other: other.job for other in self._slots if other.job and other.taken}
            if self._release_spare(taken.items(), slot):
                continue
            last = max(taken, key=lambda other: taken[other].admitted_at or 0.0)
            if len(taken) == 1:
                job.fail(_no_memory(len(prefix.tokens)))
                return False
            last.job = None
            self._gave_way(taken[last])
            if last is slot:
                return False
        return True

    def offer(self, slot: BatchSlot, least: int, end: int) -> int:
        """Pages up to `end` if no other request needs them. It returns up to where the slot has them."""
        return end if end > least and self._has_window_room(slot, end) and self._cover(slot, end, end) else least

    def grant(self, slot: BatchSlot, job: Job) -> int:
        """The end of the positions that a launch may write, once `require` has held for one step."""
        least = round_up(step_end(slot, job), PAGE_TOKENS)
        return self.offer(slot, least, min(least + self._ahead, round_up(job.extent, PAGE_TOKENS)))

    def _has_window_room(self, slot: BatchSlot, end: int) -> bool:
        """Without it, the pool would evict every idle prefix in vain."""
        held = {page for other in self._slots if other.taken for page in other.prefix.table.pages["window"].values()}
        missing = set(numbers_of(len(slot.tokens), end)).difference(slot.prefix.table.pages["window"])
        return "window" not in self._pool.kinds or len(held) + len(missing) <= self._pool.limits["window"]

    def _cover(self, slot: BatchSlot, end: int, full_end: int) -> bool:
        table, start = slot.prefix.table, len(slot.tokens)
        return self._pool.cover(table, start, {"full": max(end, full_end), "window": end})

    def _release_spare(self, taken: Iterable[tuple[BatchSlot, Job]], wanting: BatchSlot) -> bool:
        """Takes back earlier grants, or else window pages of checkpoints. It says whether there were any."""
        pairs = list(taken)

        def count() -> int:
            return sum(len(slot.prefix.table.pages[kind]) for slot, _ in pairs for kind in self._pool.kinds)

        before = count()
        for slot, job in pairs:
            if slot is not wanting:
                slot.prefix.release_beyond(reserved(job), step_end(slot, job))
        if count() == before and self._pool.lacking == "window":
            for slot, _ in pairs:
                slot.prefix.checkpoints = []
                slot.prefix.release_behind()
        return count() < before


def step_end(slot: BatchSlot, job: Job) -> int:
    """Of the positions that its next step may write."""
    return min(job.extent, len(slot.tokens) + MAX_ROWS)


def _no_memory(position: int) -> DeviceError:
    return DeviceError(
        f"the GPU has no memory left for the KV cache beyond {position:,} tokens, since something else has taken it "
        "after the model was loaded; free memory, or shorten the request"
    )
