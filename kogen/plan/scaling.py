"""Predicts a model's speed on each number of GPUs, with its all-reduces awaited (TP) and delayed (DTP)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from kogen.compiler.parallelism import GPU_COUNTS, Parallelism
from kogen.errors import ScheduleError
from kogen.ir.clock import Sums
from kogen.ir.formula import find_terms
from kogen.ir.schedule import Schedule
from kogen.ir.terms import AllReduced
from kogen.plan.forecast import Forecast, mean_prediction
from kogen.schedule.cost import Prediction

Scheme = Literal["TP", "DTP"]
SCHEMES: tuple[Scheme, ...] = get_args(Scheme)
_SUMS: dict[Scheme, Sums] = {"TP": "awaited", "DTP": "delayed"}


@dataclass(frozen=True)
class Point:
    """It has a `plan` or the scheduler's `refusal`, and `predictions` only if it fits."""

    gpus: int
    plan: Forecast | None
    refusal: str | None
    predictions: Mapping[Scheme, Prediction]

    def tokens_per_s(self, scheme: Scheme) -> float:
        return 1e6 / self.predictions[scheme].us_per_token


@dataclass(frozen=True)
class Scaling:
    """`largest` is the plan for the most GPUs that have one."""

    points: tuple[Point, ...]
    largest: Forecast
    as_written: Scheme


def _delays(schedule: Schedule) -> bool:
    tasks = (task for routine in schedule.routines[1:-1] for task in routine.tasks)
    return any(term.delay for task in tasks for term in find_terms(task.formulas, AllReduced))


def _predictions(plan: Forecast | None, as_written: Scheme) -> dict[Scheme, Prediction]:
    if not plan or not plan.prediction or not plan.fit.fits:
        return {}
    return {
        scheme: plan.prediction
        if scheme == as_written
        else mean_prediction(plan.schedule, plan.positions, plan.bytes_per_token, sums)
        for scheme, sums in _SUMS.items()
    }


def scale(forecast: Callable[[Parallelism], Forecast]) -> Scaling:
    plans: dict[int, Forecast] = {}
    refusals: dict[int, str] = {}
    for gpus in GPU_COUNTS:
        try:
            plans[gpus] = forecast(Parallelism(gpus))
        except ScheduleError as error:
            refusals[gpus] = str(error)
    if not plans:  # Then the count is not at fault.
        raise ScheduleError(refusals[GPU_COUNTS[0]])
    largest = plans[max(plans)]
    as_written: Scheme = "DTP" if _delays(largest.schedule) else "TP"
    points = (Point(n, plans.get(n), refusals.get(n), _predictions(plans.get(n), as_written)) for n in GPU_COUNTS)
    return Scaling(tuple(points), largest, as_written)
