"""Chooses the next knobs to try, from the trials so far."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from kogen.ir.knobs import KnobSettings
from kogen.tune.outcomes import Trial
from kogen.tune.space import Space, neighbours

_WORST_RATIO = 2.0  # What TPE is told of a candidate that has no time.
_REAL_GAIN = 0.998
_TPE_DRAWS = 4
_RANDOM_DRAWS = 300


class Proposals:
    """In order: `first`, unfinished trials, the default's neighbours, their best values together, then TPE.

    TPE has a study of its own, in memory, over places on the axes. Its repeats so never reach the storage.
    """

    def __init__(self, space: Space, first: Sequence[KnobSettings], seed: int) -> None:
        self._space, self._first, self._random = space, first, random.Random(seed)
        self._ranges: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(axis.values) - 1)
            if axis.ordered
            else CategoricalDistribution(range(len(axis.values)))
            for name, axis in space.items()
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(n_startup_trials=1, multivariate=True, seed=seed)
        self._model = optuna.create_study(sampler=sampler, direction="minimize")
        self._told: set[int] = set()

    def next(self, trials: Sequence[Trial]) -> KnobSettings | None:
        """None if nothing new can be found."""
        taken = {frozenset(trial.knobs.items()) for trial in trials if trial.outcome != "unfinished"}
        return next((knobs for knobs in self._ideas(trials) if frozenset(knobs.items()) not in taken), None)

    def _ideas(self, trials: Sequence[Trial]) -> Iterator[KnobSettings]:
        yield from self._first
        yield from (trial.knobs for trial in trials if trial.outcome == "unfinished")
        yield from neighbours(self._space)
        timed = sorted((trial for trial in trials if trial.ratio), key=lambda trial: trial.ratio or 0)
        together: dict[str, int | str] = {}
        for trial in timed:
            if len(trial.knobs) == 1 and (trial.ratio or 1) < _REAL_GAIN:
                together = {**trial.knobs, **together}
                yield together
        if not self._space:
            return
        self._tell(trials)
        for _ in range(_TPE_DRAWS):
            asked = self._model.ask(self._ranges)
            self._model.tell(asked, state=TrialState.FAIL)
            yield self._knobs(asked.params)
        # TPE keeps returning to what it knows, so wander from the best, further with each draw.
        places = (self._places(timed[0].knobs) if timed else None) or self._places({}) or {}
        for _ in range(_RANDOM_DRAWS):
            name = self._random.choice(list(self._space))
            places[name] = self._random.randrange(len(self._space[name].values))
            yield self._knobs(places)

    def _tell(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if trial.number in self._told or trial.outcome in ("running", "unfinished", "duplicate"):
                continue
            self._told.add(trial.number)
            if places := self._places(trial.knobs):
                value = trial.ratio or _WORST_RATIO
                self._model.add_trial(create_trial(params=places, distributions=self._ranges, value=value))

    def _places(self, knobs: KnobSettings) -> dict[str, int] | None:
        """None for knobs that lie outside the space."""
        if any(name not in self._space or value not in self._space[name].values for name, value in knobs.items()):
            return None
        return {name: axis.values.index(knobs.get(name)) for name, axis in self._space.items()}

    def _knobs(self, places: dict[str, int]) -> KnobSettings:
        values = {name: self._space[name].values[place] for name, place in places.items()}
        return {name: value for name, value in values.items() if value is not None}
