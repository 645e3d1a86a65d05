"""Says who waited for what, when a kernel has given up."""

from __future__ import annotations

from statistics import multimode

import numpy as np
from numpy.typing import NDArray

from kogen.ir.formula import find_terms
from kogen.ir.schedule import Schedule
from kogen.ir.terms import AllReduced
from kogen.render import abi
from kogen.schedule.settings import spans


def describe_faults(faults: NDArray[np.int32], schedule: Schedule, timeout_s: float) -> str:
    """`faults` is [rank, block, field]. The wait that comes first in the program is the cause of the others."""
    raised = {
        (int(rank), int(block)): abi.FAULT.native.from_buffer_copy(faults[rank, block])
        for rank, block in np.argwhere(faults[:, :, 0])
    }
    order = _program_order(schedule)
    places = {who: (fault.position, fault.region, order.index(fault.awaited)) for who, fault in raised.items()}
    position, region, awaited = first = min(places.values())
    (rank, block), *others = alike = [who for who, place in places.items() if place == first]
    names = [
        *(f"exchange {x.name}" for x in schedule.exchanges),
        "its weights",
        *(f"link {x.name}" for x in schedule.links),
    ]
    what = names[order[awaited]]
    regions = [
        name + owner
        for model, owner in zip(schedule.models, ("", " of the draft model"), strict=False)
        for name in ("the prologue", *(f"layer {layer}" for layer in range(model.layers)), "the epilogue")
    ]
    whose = f" of rank {rank}" if len(faults) > 1 else ""
    # A rank that comes late finds its buffers rewritten, and misses everyone. So the one that most have missed stalled.
    missed = {(who[0], n) for who in alike for n in range(len(faults)) if raised[who].missing >> n & 1}
    blamed = multimode(n for _, n in sorted(missed))
    stalled = f"; nothing came from rank {spans(sorted(blamed))}" if blamed else ""
    return (
        f"the kernel gave up after {timeout_s * (2 if what == 'its weights' else 1):g} s: block {block}{whose} and "
        f"{len(others)} more waited for {what} in {regions[region]} at {'pass' if schedule.batch else 'position'} "
        f"{position}{stalled}. The engine can be used again; if this repeats, report it with the output of "
        "`kogen build`"
    )


def _program_order(schedule: Schedule) -> list[int]:
    """The ids of all that can be awaited. A link comes after the exchanges that are written before its first sum."""
    exchanges = len(schedule.exchanges)
    places: dict[int, float] = {number: number for number in range(exchanges + 1)}
    for model in schedule.models:
        for routine in model.routines:
            written = 0
            for task in routine.tasks:
                for one in find_terms(task.formulas, AllReduced):
                    places.setdefault(exchanges + 1 + one.link.index, written + 0.5)
                written = max([written, *(value.exchange.index for value in task.values if value.exchange)])
    for link in schedule.links:
        places.setdefault(exchanges + 1 + link.index, exchanges - 0.5)
    return sorted(places, key=places.__getitem__)
