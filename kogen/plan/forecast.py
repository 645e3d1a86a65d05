"""Schedules a model as a build would, and predicts what `kogen bench` would measure."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from statistics import fmean

from kogen.compiler.batching import Batching
from kogen.compiler.parallelism import GPU_COUNTS, Parallelism
from kogen.compiler.pipeline import describe_models
from kogen.compiler.scheduling import Planned, plan_batch, plan_single
from kogen.compiler.spec import BuildSpec
from kogen.compiler.tuned_lookup import Tuning
from kogen.engine.context import MAX_CONTEXT, check_cache_tokens, choose_context
from kogen.errors import RequestError, ScheduleError
from kogen.ir.clock import Sums
from kogen.ir.schedule import Schedule
from kogen.plan.fit import Fit, find_fit
from kogen.plan.link import LinkCost, link_cost, with_instant_link
from kogen.plan.several import Several, predict_several
from kogen.schedule.cost import ACTIVITIES, Prediction, predict
from kogen.target.loading import DEFAULT_TARGET

CALIBRATED_ON = DEFAULT_TARGET
_SAMPLES = 8  # Of a reply's positions. Time grows slowly with them, in small steps.


@dataclass(frozen=True)
class Forecast:
    """Figures are means over `positions`, and sizes are for one GPU.

    There is no `prediction` for a model that fits at no context, and no `link` without one or with a single rank.
    For a model that does not fit, `fewest_gpus` is the count that it would fit, if there is one.
    """

    model: str
    weights: str | None
    parallel: Parallelism
    schedule: Schedule
    tuning: Tuning | None
    positions: range
    trained_context: int | None
    fit: Fit
    bytes_per_token: int
    prediction: Prediction | None
    link: LinkCost | None
    fewest_gpus: int | None
    several: Several | None = None

    @property
    def calibrated(self) -> bool:
        """Whether the descriptor has costs of its own."""
        return self.schedule.target.costs is not None

    @property
    def has_real_link(self) -> bool:
        return self.schedule.ranks.gpus > 1 and not self.schedule.ranks.emulated

    @property
    def bottleneck(self) -> str | None:
        if self.link and self.link.dominates and self.schedule.ranks.gpus > 1:
            return "link"
        return self.prediction.bottleneck if self.prediction else None


def forecast(
    spec: BuildSpec,
    position: int,
    tokens: int,
    context: int | None = None,
    cache_tokens: int | None = None,
    acceptance_length: float | None = None,
) -> Forecast:
    """A reply ends with the context. The default context is that of `kogen.load`, or as long as the reply needs."""
    (model, draft), target, parallel = describe_models(spec), spec.chosen_target, spec.parallel
    most = min(MAX_CONTEXT, model.graph.table_rows("positions") or MAX_CONTEXT)
    length = least = choose_context(model, context, draft)
    if context is None:
        least = min(most, position + tokens + 1)
        length = max(length, least)
    cache_tokens = check_cache_tokens(cache_tokens, least)
    if position >= length:
        raise RequestError(f"position {position:,} is beyond a context of {length:,} tokens; lower --position")
    positions = range(position, min(length, position + tokens))

    # The scheduler refuses weights that do not fit, and here they are to be counted.
    spec = replace(spec, target=target.with_memory(sys.maxsize))
    unfiltered = replace(spec, knobs={**spec.knobs, "head_filter": "none"})

    def spread(spec: BuildSpec) -> tuple[Planned, Fit, Schedule | None]:
        planned = plan_single(spec, model)
        batched = plan_batch(spec, model, draft, planned).schedule if spec.batching.plan else None
        fit = find_fit(planned.schedule, length, least, cache_tokens, target.memory.bytes, most, batched)
        return planned, fit, batched

    def fits(gpus: int) -> bool:
        try:
            return spread(replace(unfiltered, parallel=Parallelism(gpus)))[1].fits
        except ScheduleError:
            return False

    planned, fit, batched = spread(spec)
    if fit.fits and fit.filter_bytes and not fit.filter_fits:
        spec = unfiltered
        planned = plan_single(spec, model)
    schedule = replace(planned.schedule, target=target)
    size = round(fmean(map(schedule.bytes_per_token, positions)))
    prediction = mean_prediction(schedule, positions, size) if fit.longest_context else None
    link = None
    if prediction and schedule.ranks.count > 1:
        link = link_cost(prediction, mean_prediction(with_instant_link(schedule), positions, size))
    several = None
    if prediction and batched:
        plain_us = prediction.us_per_token
        if model.graph.recalled:  # Then the kernel for one request keeps results for the drafter.
            bare = replace(spec, batching=Batching())
            plain = plan_single(bare, describe_models(bare)[0]).schedule
            plain_us = mean_prediction(plain, positions, size).us_per_token
        several = predict_several(batched, positions[len(positions) // 2], plain_us, acceptance_length)
    # Ranks that share a GPU each keep what is not sharded, so a single rank may fit where they do not.
    untried = (gpus for gpus in GPU_COUNTS if gpus > parallel.tp or parallel.shared_gpu)
    trained = model.config.get("max_position_embeddings")
    return Forecast(
        model=model.name,
        weights=spec.weights,
        parallel=parallel,
        schedule=schedule,
        tuning=planned.tuning,
        positions=positions,
        trained_context=trained if type(trained) is int else None,
        fit=fit,
        bytes_per_token=size,
        prediction=prediction,
        link=link,
        fewest_gpus=None if fit.fits else next(filter(fits, untried), None),
        several=several,
    )


def mean_prediction(schedule: Schedule, positions: range, size: int, sums: Sums = "as written") -> Prediction:
    count = min(_SAMPLES, len(positions))
    chosen = (positions[(2 * n + 1) * len(positions) // (2 * count)] for n in range(count))
    samples = [predict(schedule, position, sums=sums) for position in chosen]
    tasks = tuple(
        replace(
            alike[0],
            us={kind: fmean(task.us.get(kind, 0.0) for task in alike) for kind in ACTIVITIES},
            beside_us=fmean(task.beside_us for task in alike),
        )
        for alike in zip(*(sample.tasks for sample in samples), strict=True)
    )
    memory_us = size / schedule.target.memory.read_bytes_per_s * 1e6
    return replace(samples[0], tasks=tasks, bytes_per_token=size, memory_us=memory_us)
