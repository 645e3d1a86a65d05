"""Holds a candidate's logits against the default kernel's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kogen.bench.accuracy import Array, relative_error
from kogen.ir.formula import find_terms
from kogen.ir.schedule import Schedule
from kogen.ir.terms import AllReduced
from kogen.tune.outcomes import Failure

# Another order of sums makes activations round the other way, so two right kernels differ by about their own error.
BOUND = 0.02


def same_sums(candidate: Schedule, default: Schedule, position: int) -> bool:
    """Whether the two add in one order up to `position`, and so must give the same bits.

    Kernels with several rows always must, since each gives the bits of the kernel for one request.
    """

    def sums(schedule: Schedule) -> Counter[tuple[type, int, int]]:
        """A task that takes an all-reduce from the link skips the rounding of an exchange."""
        return Counter(
            (type(task), task.partial_sums(position, schedule.grid), len(find_terms(task.formulas, AllReduced)))
            for _, task in schedule.tasks()
        )

    return bool(default.batch) or (candidate.grid.warps == default.grid.warps and sums(candidate) == sums(default))


def compare_logits(
    found: Array, expected: Array, positions: Sequence[int], candidate: Schedule, default: Schedule
) -> float:
    """The largest relative error of a position. Raises Failure if one is not allowed."""
    worst = 0.0
    for position, row, reference in zip(positions, found, expected, strict=True):
        if not np.isfinite(row).all():
            raise Failure("wrong", f"the logits at position {position} are not finite")
        if np.array_equal(row.view(np.uint32), reference.view(np.uint32)):
            continue
        error, exact = relative_error(row, reference), same_sums(candidate, default, position)
        if exact or not error <= BOUND:
            allowed = "these knobs must give the same bits" if exact else f"the limit is {BOUND}"
            raise Failure("wrong", f"the logits at position {position} differ by {error:.2g}; {allowed}")
        worst = max(worst, error)
    return worst
