"""Which experts a timed reply took. The bytes that a step reads depend on it, and so does what its time is worth."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kogen.engine.reuse import common_prefix
from kogen.engine.runner import Runner
from kogen.ir.schedule import Schedule
from kogen.ir.task import Router
from kogen.runtime.launcher import Order

_TRACED_TOGETHER = 16  # Positions. A trace takes megabytes for each.
Choices = Mapping[str, NDArray[np.int64]]  # For each routine with a route: [requests, tokens, layers, chosen].


@dataclass(frozen=True)
class RoutingStatistics:
    """Means over the layers. `changed` is the part of a token's experts that the token before did not take."""

    changed: float | None
    changed_by_chance: float
    experts_a_step: float


def _routes(schedule: Schedule) -> dict[str, tuple[Router, int]]:
    """With the number of layers that have it."""
    return {routine.name: (routine.router, len(routine.regions)) for routine in schedule.routines if routine.router}


def replay(runner: Runner, replies: Sequence[Sequence[int]], position: int) -> Choices:
    """The experts of each token from `position` that the runner has just read. `replies` include their prompts."""
    schedule, memory = runner.resident.schedule, runner.memory
    routes, pitch, end = _routes(schedule), 4 * schedule.trace_floats, len(replies[0]) - 1
    floats = {
        name: np.empty((len(replies), end - position, layers, route.value.size), np.float32)
        for name, (route, layers) in routes.items()
    }
    with runner.alone(), memory.borrow(_TRACED_TOGETHER * pitch) as addresses:
        for request, tokens in enumerate(replies):
            slot = max(runner.launches.slots, key=lambda slot: common_prefix(slot.tokens, tokens))
            for start in range(position, end, _TRACED_TOGETHER):
                stop = min(end, start + _TRACED_TOGETHER)
                origins = [(address - start * pitch) % 2**64 for address in addresses]  # The kernel counts from 0.
                if start == position:
                    order = slot.order_to_reread(tokens[:stop], start, stop)
                else:
                    slot.prefix.release_behind(start)
                    order = Order(tokens[:stop], start, stop, slot=slot.number)
                runner.resident.start(order, trace=origins)
                runner.resident.outcome()
                for name, (route, _) in routes.items():
                    for n, row in enumerate(floats[name][request, start - position : stop - position]):
                        memory.device.download(addresses[0] + n * pitch + 4 * route.value.trace, row)
    return {name: floats[name][..., : route.chosen].astype(np.int64) for name, (route, _) in routes.items()}


def distinct(choices: Choices) -> dict[str, float]:
    """The experts that a step of all requests reads in one layer of each routine."""

    def count(taken: NDArray[np.int64]) -> float:
        steps = np.sort(np.concatenate(list(taken), axis=-1))
        return 1 + float(np.count_nonzero(np.diff(steps), axis=-1).mean())

    return {name: count(taken) for name, taken in choices.items()}


def summarise(schedule: Schedule, choices: Choices) -> RoutingStatistics:
    routes = _routes(schedule)

    def mean(figures: Mapping[str, float]) -> float:
        return float(np.average([figures[name] for name in routes], weights=[layers for _, layers in routes.values()]))

    def changed(taken: NDArray[np.int64]) -> float:
        return float((taken[:, 1:, :, :, None] != taken[:, :-1, :, None, :]).all(axis=-1).mean())

    several = all(taken.shape[1] > 1 for taken in choices.values())
    return RoutingStatistics(
        mean({name: changed(taken) for name, taken in choices.items()}) if several else None,
        mean({name: 1 - route.chosen / route.experts for name, (route, _) in routes.items()}),
        mean(distinct(choices)),
    )
