"""Which tasks of a routine wait for which."""

from __future__ import annotations

from typing import NamedTuple

from kogen.ir.formula import find_terms, terms_of
from kogen.ir.schedule import Routine
from kogen.ir.task import Task, awaited
from kogen.ir.terms import AllReduced, Kept

RESIDUAL = -1  # In place of a task's number: the last task of the region before.


class Inputs(NamedTuple):
    """The numbers of the tasks that one follows.

    It polls what the `exchanged` write, each in a share of the steps, and sums what the `linked` send. The `local`
    leave their results in its own block.
    """

    exchanged: tuple[tuple[int, float], ...]
    linked: tuple[int, ...]
    local: tuple[int, ...]

    @property
    def tasks(self) -> set[int]:
        return {*(number for number, _ in self.exchanged), *self.linked, *self.local} - {RESIDUAL}


def inputs_of(routine: Routine, position: int, rows: int) -> list[Inputs]:
    """For each task, in a step of `rows` tokens up to `position`."""
    writers = {value: number for number, task in enumerate(routine.tasks) for value in task.values}
    senders = {value.link: number for value, number in writers.items() if value.link}
    routers = [number for number, task in enumerate(routine.tasks) if task.router]

    def inputs(task: Task) -> Inputs:
        shares, formulas = task.wait_shares(position, rows), task.formulas
        exchanged: dict[int, float] = {}
        for value in (value for value in awaited(task) if value.exchange):
            writer = writers.get(value, RESIDUAL)
            exchanged[writer] = max(exchanged.get(writer, 0.0), shares.get(value, 1.0))
        linked = (senders[term.link] for term in find_terms(formulas, AllReduced) if not term.delay)
        local = [writers[term.value] for term in find_terms(formulas, Kept) if term.value in writers]
        local += (writers[value] for value in awaited(task) if not value.exchange)
        sums = {(term.link, term.delay) for term in find_terms(formulas, AllReduced)}
        for number, other in enumerate(routine.tasks[: routine.tasks.index(task)] if sums else ()):
            # A message's owners come first: the barrier with which they begin shows a block that it has sent its part.
            local += (number for term in find_terms(other.formulas, AllReduced) if (term.link, term.delay) in sums)
        if (task.stream and task.stream.route) or any(term.reads_route for term in terms_of(formulas)):
            local += routers
        return Inputs(tuple(exchanged.items()), tuple(linked), tuple(local))

    return [inputs(task) for task in routine.tasks]
