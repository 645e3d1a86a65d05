"""Profiles a model: the timeline of a kernel with marks, and the speed of the kernel without."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kogen.bench.speed import further_step_us, time_replies
from kogen.compiler.parallelism import ONE_GPU, Parallelism
from kogen.compiler.spec import BuildSpec
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_runner
from kogen.engine.sampling import SamplingOptions
from kogen.io.notes import filtering_notes
from kogen.profile.recording import Timeline, record
from kogen.schedule.rounds import typical_accepted

PLAIN_TOKENS = 128  # As in `kogen bench`: a reply this long hides its launch.
_PLAIN_REPEATS = 5
_log = logging.getLogger("kogen")


@dataclass(frozen=True)
class Profile:
    """`plain_us` is the time of a token without marks, over `plain_positions`."""

    model: str
    random_weights: bool
    timeline: Timeline
    plain_us: float
    plain_positions: range
    parallel: Parallelism = ONE_GPU
    weights: str | None = None


def context_needed(position: int, tokens: int, drafts: int) -> int:
    return max(position + PLAIN_TOKENS + 1, max(position, 1) + (tokens + 1) * (1 + drafts))


def measure(spec: BuildSpec, load: LoadOptions, position: int, tokens: int, how: dict[str, Any]) -> Profile:
    """`how` has the sampling options. One kernel is on the device at a time."""
    with _each_note_once():
        opened, runner, _ = open_runner(replace(spec, profile=True), load)
        with closing(runner):
            sampling = SamplingOptions(**how).resolve(opened.graph.vocabulary)
            timeline = record(runner, position, tokens, sampling)
        _, runner, _ = open_runner(spec, load)
        with closing(runner):
            batch, drafts = spec.batching.batch, timeline.schedule.drafts_of_each
            timed = partial(time_replies, runner, position, repeats=_PLAIN_REPEATS, sampling=sampling, batch=batch)
            if drafts:
                us = further_step_us(timed, PLAIN_TOKENS, drafts, typical_accepted(drafts))
            else:
                us = timed(PLAIN_TOKENS).step_s * 1e6
    if str((runner.launches.kernels.batch or runner.resident).schedule) != str(timeline.schedule):
        _log.warning("the kernels with and without marks have different knobs; pass --no-tuned to compare like ones")
    positions = range(position, position + PLAIN_TOKENS)
    return Profile(opened.name, opened.files is None, timeline, us, positions, spec.parallel, opened.quantised)


def _each_note_once() -> AbstractContextManager[None]:
    seen: set[str] = set()

    def is_new(note: logging.LogRecord) -> bool:
        known = note.getMessage() in seen
        seen.add(note.getMessage())
        return not known

    return filtering_notes(is_new)
