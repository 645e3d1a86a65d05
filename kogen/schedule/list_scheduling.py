"""Finds an order and blocks for a layer's tasks. It knows only their times, so that a trial takes microseconds.

The grid is cut into a few equal *parts*, and a task runs on a range of them. Each part takes its tasks in one common
order, as soon as it is free and their inputs have come.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import cycle
from math import inf
from typing import NamedTuple

from kogen.schedule.dependencies import Inputs

_CHANGE_NS = 100.0  # What a change must gain. Less is within the cost model's error.


class Times(NamedTuple):
    """The nanoseconds until a task ends if the ring is full, counted from whichever of three events binds it."""

    after_start: float
    after_input: float
    after_send: float
    stream: float  # That memory takes for a block's stages.


class Job(NamedTuple):
    """`choices` has each range of parts that it can take, the default first. It stays behind the tasks `after`."""

    inputs: Inputs
    after: frozenset[int]
    choices: tuple[tuple[range, Times], ...]
    routes: bool  # Whether the producer warps learn the route as it ends.
    routed: bool


class Problem(NamedTuple):
    """A part's producer warps can be `lookahead` nanoseconds of memory's time ahead, and a load takes `round_trip`.

    A task between a route and its experts takes `crowding` times as long as it would alone, and an exchange there
    takes `crowded_exchange` longer.
    """

    jobs: tuple[Job, ...]
    parts: int
    lookahead: float
    round_trip: float
    crowding: float
    crowded_exchange: float


class Plan(NamedTuple):
    """The jobs' numbers in their order, and the choice that each job takes."""

    order: tuple[int, ...]
    chosen: tuple[int, ...]


class Outcome(NamedTuple):
    """`slack` has, for each job, how long its inputs have lain ready when its first block comes to it."""

    total: float
    slack: list[float]


def play(problem: Problem, plan: Plan) -> Outcome:
    """One layer, from a full ring. The next will start later by as much as the ring is empty at the end."""
    jobs, lookahead = problem.jobs, problem.lookahead
    free, served, routed_at = [0.0] * problem.parts, [-lookahead] * problem.parts, -inf
    ends, slack = [0.0] * (len(jobs) + 1), [0.0] * len(jobs)  # The spare end is that of the layer before.
    filling = False
    for number in plan.order:
        (exchanged, linked, _), _, choices, routes, routed = jobs[number]
        parts, (after_start, after_input, after_send, stream) = choices[plan.chosen[number]]
        bound, written = 0.0, 0.0
        for sender in linked:
            bound = max(bound, ends[sender] + after_send)
        for writer, share in exchanged:
            if share == 1:
                written = max(written, ends[writer])
                bound = max(bound, written + after_input)
        filling = filling and not routed
        bound += problem.crowded_exchange if filling and written > routed_at else 0.0
        after_start *= problem.crowding if filling else 1.0
        last, slack[number] = 0.0, inf
        for part in parts:
            slack[number] = min(slack[number], free[part] - written)
            end = max(bound, free[part] + after_start)
            for writer, share in exchanged:
                if share < 1:
                    end += share * max(0.0, ends[writer] + after_input - end)
            if stream:
                first = max(served[part], routed_at + problem.round_trip) if routed else served[part]
                end = max(end, first + stream)
                served[part] = max(first + stream, end - lookahead)
            free[part], last = end, max(last, end)
        ends[number] = last
        if routes:
            routed_at, filling = last, True
    return Outcome(max(*free, max(served) + lookahead), slack)


@lru_cache(maxsize=256)
def search(problem: Problem, reorders: bool) -> Plan:
    """The best that single moves reach from the written order, and from those with the most urgent jobs first."""
    count = len(problem.jobs)
    written = Plan(tuple(range(count)), (0,) * count)
    starts = [written]
    if reorders:
        urgent = _by_urgency(problem.jobs)
        starts += [written._replace(order=urgent), Plan(urgent, _aside(problem, urgent))]
    found = [_descend(problem, start, reorders) for start in dict.fromkeys(starts)]
    return min([written, *found], key=lambda plan: _rating(problem, plan) + _CHANGE_NS * (plan != written))


def _rating(problem: Problem, plan: Plan) -> float:
    return play(problem, plan).total + _CHANGE_NS * (len(plan.chosen) - plan.chosen.count(0))


def _descend(problem: Problem, best: Plan, reorders: bool) -> Plan:
    """Each job in turn makes its best move, until none has one that gains."""
    rating, resting, movers = _rating(problem, best), 0, len(problem.jobs) - 1
    for number in cycle(range(movers)):
        plan = min(_moves(problem, best, number, reorders), key=lambda plan: _rating(problem, plan))
        if (found := _rating(problem, plan)) < rating - _CHANGE_NS / 2:
            best, rating, resting = plan, found, 0
        if (resting := resting + 1) == movers:
            break
    return best


def _by_urgency(jobs: tuple[Job, ...]) -> tuple[int, ...]:
    """Of the jobs that may come next, always the one with the longest chain of waits from its start to the end."""
    chains = [float(job.choices[0][1].after_input) for job in jobs]
    for number in reversed(range(len(jobs))):
        waits = [0.0]
        for reader, (exchanged, linked, local) in enumerate(job.inputs for job in jobs):
            waits += (share * chains[reader] for writer, share in exchanged if writer == number)
            if number in linked:
                waits.append(chains[reader] + jobs[reader].choices[0][1].after_send)
            if number in local:
                waits.append(chains[reader])
        chains[number] += max(waits)
    order: list[int] = []
    while ready := [n for n, job in enumerate(jobs) if n not in order and job.after.issubset(order)]:
        order.append(max(ready, key=chains.__getitem__))
    return tuple(order)


def _aside(problem: Problem, order: tuple[int, ...]) -> tuple[int, ...]:
    """Each job that need not end before the next job that leaves parts idle takes those parts."""
    jobs, chosen = problem.jobs, [0] * len(order)
    idle, needed = range(0), set[int]()
    for number in reversed(order):
        job = jobs[number]
        if (stop := job.choices[0][0].stop) < problem.parts:
            idle = range(stop, problem.parts)
        elif number not in needed:
            chosen[number] = next((n for n, (parts, _) in enumerate(job.choices) if parts == idle), 0)
        if idle and not chosen[number]:
            needed.update(writer for writer, share in job.inputs.exchanged if share == 1)
    return tuple(chosen)


def _moves(problem: Problem, plan: Plan, number: int, reorders: bool) -> Iterator[Plan]:
    """The job takes another place or other parts, and its neighbour may give way to it."""
    jobs = problem.jobs
    for order in _orders(jobs, plan.order, number) if reorders else [plan.order]:
        place = order.index(number)
        neighbours = [n for n in order[max(0, place - 1) : place + 2] if _independent(jobs, n, number)]
        for choice, (parts, _) in enumerate(jobs[number].choices):
            chosen = _with(plan.chosen, number, choice)
            yield Plan(order, chosen)
            rest = range(parts.stop, problem.parts) if parts.start == 0 else range(parts.start)
            for other in neighbours:
                left = [part for part in jobs[other].choices[chosen[other]][0] if part not in parts]
                for yielded, (theirs, _) in enumerate(jobs[other].choices):
                    if (theirs == rest or list(theirs) == left) and yielded != chosen[other]:
                        yield Plan(order, _with(chosen, other, yielded))


def _orders(jobs: tuple[Job, ...], order: tuple[int, ...], number: int) -> Iterator[tuple[int, ...]]:
    """The present one first. Where the job passes others that it must follow or precede, those move with it."""
    yield order
    place = order.index(number)
    for stop in range(place + 1, len(order) - 1):
        if number not in jobs[order[stop]].after:
            passed = order[place : stop + 1]
            moved = [n for n in passed if n == number or number in jobs[n].after]
            yield (*order[:place], *(n for n in passed if n not in moved), *moved, *order[stop + 1 :])
    for start in reversed(range(place)):
        if order[start] not in jobs[number].after:
            passed = order[start : place + 1]
            moved = [n for n in passed if n == number or n in jobs[number].after]
            yield (*order[:start], *moved, *(n for n in passed if n not in moved), *order[place + 1 :])


def _independent(jobs: tuple[Job, ...], one: int, other: int) -> bool:
    return one != other and one not in jobs[other].after and other not in jobs[one].after


def _with(chosen: tuple[int, ...], number: int, choice: int) -> tuple[int, ...]:
    return (*chosen[:number], choice, *chosen[number + 1 :])
