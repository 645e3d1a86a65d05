"""The checker's rules for exchanges between ranks. All ranks run one program, so a peer's is the schedule's own."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from kogen.ir.formula import find_terms
from kogen.ir.geometry import QUAD
from kogen.ir.schedule import Schedule
from kogen.ir.terms import AllReduced
from kogen.ir.values import Link

_TAGS = 256


class _Access(NamedTuple):
    """`at` is a region and a task in it. `message` is the region that sends what it writes or reads."""

    at: tuple[int, int]
    message: int
    link: Link
    width: int
    by_any_block: bool = False

    @property
    def over(self) -> tuple[int, int]:
        """A block that is past this knows that the access is. Of other blocks it knows that only two regions on."""
        return (self.at[0] + 2, -1) if self.by_any_block else self.at


def link_faults(schedule: Schedule) -> Iterator[str]:
    ranks, links, grid = schedule.ranks, schedule.links, schedule.grid
    if ranks.count % ranks.hosted:
        yield f"{ranks.count} ranks do not fill launches of {ranks.hosted}, so some are waited for but never run"
    if ranks.count == 1:
        return
    extents = sorted((link.offset, link.buffers * link.words, link.name) for link in links)
    for (start, size, name), (after, _, other) in pairwise([*extents, (schedule.inbox_bytes // 4, 0, "the end")]):
        if start + size > after:
            yield f"inbox: {name} overlaps {other}"
    for link, words in zip(links[-2:], (grid.consumers * QUAD, ranks.count * grid.warps * 2 * QUAD), strict=True):
        if link.buffers < 2 or link.words < words:
            yield f"link {link.name} has too little room for two rounds of sampling"
    if any(model.own_logits * ranks.count < model.vocabulary for model in schedule.models):
        yield "some logits have no rank, so they are never written"
    taken = set(links[-2:])
    for model, first_region in zip(schedule.models, (0, schedule.layers + 2), strict=False):
        sends, reads = list[_Access](), list[_Access]()
        yield from _find_accesses(model, sends, reads)
        for link in dict.fromkeys(access.link for access in (*sends, *reads)):
            own = [[access for access in accesses if access.link == link] for accesses in (sends, reads)]
            faults = [*_order_faults(link, *own), *_layout_faults(link, own[0], model, first_region)]
            if link in taken or link not in links:
                faults.append("it has no memory of its own")
            yield from (f"link {link.name}: {fault}" for fault in dict.fromkeys(faults))
            taken.add(link)


def _find_accesses(model: Schedule, sends: list[_Access], reads: list[_Access]) -> Iterator[str]:
    for routine in model.routines:
        for number, task in enumerate(routine.tasks):
            sums = find_terms(task.formulas, AllReduced)
            sent = [(value.link, value.width) for value in task.values if value.link]
            # Only then is an element in the same block on both sides.
            owned = [one for one in sums if one.readers == "owner"]
            by_owner = len(task.writes.outputs) == 1 and not set(owned) & set(
                find_terms(task.formulas[:-1], AllReduced)
            )
            if (owned or sent) and not (by_owner and all(one.width == task.values[0].width for one in owned)):
                yield f"{routine.name}: {task.name}: it uses a link for elements that its blocks do not own"
            for region in routine.regions:
                sends += (_Access((region, number), region, *message) for message in sent)
                reads += (
                    _Access((region, number), region - one.delay, one.link, one.width, one.readers == "any")
                    for one in sums
                    if not one.is_absent_in(region)
                )


def _order_faults(link: Link, sends: list[_Access], reads: list[_Access]) -> Iterator[str]:
    senders = {send.message: send for send in sends}
    if len(senders) < len(sends):
        yield "a region writes it twice"
    for read in reads:
        if (send := senders.get(read.message)) is None or send.width != read.width:
            yield f"region {read.at[0]} waits for what region {read.message} never sends"
        elif send.at >= read.at:
            yield "every rank waits for it before it sends it: a cycle of waits"
    # A peer may be as far behind as the last message from it allows. A step ends with a vote of all.
    for send in sends:
        heard = (senders[read.message].at for read in reads if read.at < send.at and read.message in senders)
        peer_at = max(heard, default=(-1, 0))
        for read in reads:
            reused = read.message < send.message and (send.message - read.message) % link.buffers == 0
            if reused and read.over >= peer_at:
                yield f"with {link.buffers} buffers, one is reused while a peer may still read it"


def _layout_faults(link: Link, sends: list[_Access], model: Schedule, first_region: int) -> Iterator[str]:
    for send in sends:
        if link.words < model.ranks.count * model.grid.rows * send.width:
            yield "one rank's words overlap the next one's"
        counted = (0, 0) if send.message > model.layers else (model.layers + 1, first_region)
        if (link.period, link.first_region) != counted or link.period >= _TAGS:
            yield "its tags may repeat, so an old word could pass for a new one"
