"""Runs a sweep within its budget: propose, prune, compile ahead, check and time, then time the finalists again."""

from __future__ import annotations

import hashlib
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kogen.errors import DeviceError, KogenError, ScheduleError
from kogen.ir.geometry import ceil_div
from kogen.ir.graph import Graph
from kogen.ir.knobs import KnobSettings, read_knobs
from kogen.ir.schedule import Schedule
from kogen.schedule.cost import predict
from kogen.schedule.planner import plan
from kogen.tune.finals import Standing, choose, standing
from kogen.tune.harness import Harness
from kogen.tune.outcomes import FAULTS, Failure, Outcome, Trial
from kogen.tune.processes import Processes
from kogen.tune.proposals import Proposals
from kogen.tune.space import Space
from kogen.tune.study import Study
from kogen.tune.worker import Timing, TrialKernel, Worker
from kogen.tune.workload import Workload

PREDICTED_LIMIT = 1.25  # The cost model is good to about 10%, for the candidate and for the default.
FINALISTS = 3
ROUNDS, _FEWEST_ROUNDS = 9, 5
_JUDGING_TURNS = 4
_READY_AHEAD = 4
_ENDING_S = 1.5  # For ending the processes and writing the winner, and for the start of Python before the clock.
_POLL_S = 0.1


@dataclass(frozen=True)
class Result:
    """`winner` is `default` unless a finalist beat it beyond noise. `trials` has those of earlier runs too."""

    winner: Standing
    default: Standing
    finalists: list[Standing]
    trials: list[Trial]


@dataclass
class TuningSweep:
    """`deadline` is on the monotonic clock. `incumbent`, the knobs in use so far, always reaches the finals."""

    graph: Graph
    workload: Workload
    space: Space
    harness: Harness
    study: Study
    deadline: float
    jobs: int
    incumbent: KnobSettings
    report: Callable[[Trial], None]

    def run(self) -> Result:
        self._kernels: dict[str, TrialKernel] = {}  # Of the trials that may reach the finals, by schedule.
        self._default = _digest(self.workload.default)
        self._began, self._start_s = time.monotonic(), 0.0
        self._processes = Processes(self.harness, self.workload, self.jobs)
        try:
            self._search()
            self.study.release()
            return self._finals()
        finally:
            self._processes.close()
            with suppress(KogenError):  # Claims lapse by themselves too.
                self.study.release()

    def _search(self) -> None:
        trials, default = self.study.trials(), self._default
        # Each run and each machine draws its own candidates.
        proposals = Proposals(self.space, [{}, self.incumbent], seed=len(trials))
        known = any(trial.schedule == default and trial.outcome != "unfinished" for trial in trials)
        first = None if known else self.study.claim({}, default)
        compiling: dict[Future[TrialKernel], Trial] = {}
        ready: deque[tuple[Trial, TrialKernel]] = deque()
        running: Future[Any] | None = self._processes.baseline
        judged: tuple[Trial, TrialKernel] | None = None
        exhausted = False
        while True:
            trials = self.study.trials()
            early = time.monotonic() + self._finals_s(trials) < self.deadline
            if early and ready and not running:
                judged = ready.popleft()
                running = self._processes.run(Worker.judge, judged[1])
            room = len(compiling) < self.jobs and len(compiling) + len(ready) < self.jobs + _READY_AHEAD
            if proposing := early and room and not exhausted:
                if (knobs := proposals.next(trials)) is None:
                    exhausted = True
                elif admitted := self._admit(knobs):
                    compiling[self._processes.compile(admitted[1])] = admitted[0]
            elif not running and not (early and compiling):
                return
            waited = [*compiling, *([running] if running else [])]
            done, _ = wait(waited, 0 if proposing else _POLL_S, FIRST_COMPLETED)
            for future in [future for future in compiling if future in done]:
                trial = compiling.pop(future)
                try:
                    ready.append((trial, future.result()))
                except Failure as failure:
                    self._finish(trial, failure.outcome, failure.detail)
            if running in done:
                if judged:
                    self._record(*judged, running)
                else:
                    baseline, self._start_s = running.result(), time.monotonic() - self._began
                    if first:
                        self._finish(first, "timed", f"{baseline.us_per_token:,.1f} us a token", 1.0)
                running, exhausted = None, False

    def _plan(self, knobs: KnobSettings) -> Schedule:
        default = self.workload.default
        settings = read_knobs({**knobs, **self.workload.fixed})
        schedule = plan(self.graph, default.target, default.weight_type, settings, default.batch, None, default.ranks)
        if (schedule.packed, schedule.cache) != (default.packed, default.cache):
            raise ScheduleError(
                "these knobs lay out the weights or the KV cache anew, so they cannot share the default's"
            )
        return schedule

    def _admit(self, knobs: KnobSettings) -> tuple[Trial, Schedule] | None:
        """Claims the candidate, and prunes it unless it is worth compiling."""
        try:
            schedule = self._plan(knobs)
        except ScheduleError as error:
            self._finish(self.study.claim(knobs, ""), "refused", str(error))
            return None
        trial = self.study.claim(knobs, _digest(schedule))
        # After the claim, so that of two machines with one idea, the later always sees the earlier.
        alike = (other for other in self.study.trials() if other.schedule == trial.schedule)
        original = next((other for other in alike if other.outcome not in ("unfinished", "duplicate")), trial)
        position = self.workload.position + self.workload.tokens // 2
        own, default = (predict(one, position, one.grid.rows) for one in (schedule, self.workload.default))
        ratio = own.us_per_token / default.us_per_token
        if original.number < trial.number:
            self._finish(trial, "duplicate", f"the schedule of trial {original.number}")
        elif ratio > PREDICTED_LIMIT:
            self._finish(trial, "predicted_slow", f"predicted to take {ratio:.2f} times the default's time")
        else:
            return trial, schedule
        return None

    def _record(self, trial: Trial, kernel: TrialKernel, judging: Future[Timing]) -> None:
        try:
            timing = judging.result()
        except Failure as failure:
            self._finish(trial, failure.outcome, failure.detail)
            return
        check = f"logits within {timing.error:.1e}" if timing.error else "the same bits"
        self._finish(trial, "timed", f"{timing.us_per_token:,.1f} us a token, {check}", timing.ratio)
        kept = {**self._kernels, trial.schedule: kernel}
        self._kernels = {
            one.schedule: kept[one.schedule] for one in self._entrants(self.study.trials()) if one.schedule in kept
        }

    def _finish(self, trial: Trial, outcome: Outcome, detail: str, ratio: float | None = None) -> None:
        self.report(self.study.finish(trial, outcome, detail, ratio))

    def _entrants(self, trials: list[Trial]) -> list[Trial]:
        """The fastest trials that beat the default, and the incumbent. A schedule that ever failed is out."""
        out = {self._default, "", *(trial.schedule for trial in trials if trial.outcome in FAULTS)}
        sound = [trial for trial in trials if trial.schedule not in out]
        fastest = sorted((trial for trial in sound if (trial.ratio or 1) < 1), key=lambda trial: trial.ratio or 1)
        chosen = [*fastest[:FINALISTS], *(trial for trial in sound if trial.knobs == self.incumbent)]
        return list({trial.schedule: trial for trial in chosen}.values())

    def _finals_s(self, trials: list[Trial]) -> float:
        """The time to keep in hand: for the candidate about to start, and for finals that it may reach."""
        if not self._start_s:
            return 0.0
        entrants = self._entrants(trials)
        turns = _JUDGING_TURNS + ROUNDS + (ROUNDS + _JUDGING_TURNS) * min(len(entrants) + 1, FINALISTS + 1)
        absent = sum(trial.schedule not in self._kernels for trial in entrants)  # Those of another run or machine.
        return (
            turns * self._processes.baseline.result().turn_s + self._start_s * ceil_div(absent, self.jobs) + _ENDING_S
        )

    def _finals(self) -> Result:
        field = self._check_again(self._entrants(self.study.trials()))
        times: dict[int, list[float]] = {number: [] for number in field}
        default_times: list[float] = []
        while len(default_times) < (ROUNDS if time.monotonic() + _ENDING_S < self.deadline else _FEWEST_ROUNDS):
            order: deque[int | None] = deque([None, *field])
            order.rotate(len(default_times))
            for number in order:
                if number is None:
                    default_times.append(self._time_default())
                    continue
                trial, kernel, reply = field[number]
                try:
                    times[number].append(self._processes.run(Worker.time_kernel, kernel, reply).result())
                except Failure as failure:
                    self._disqualify(trial, failure)
                    del field[number]
        default = standing({}, default_times, default_times)
        finalists = [standing(trial.knobs, times[number], default_times) for number, (trial, *_) in field.items()]
        return Result(choose(finalists, default), default, finalists, self.study.trials())

    def _check_again(self, entrants: list[Trial]) -> dict[int, tuple[Trial, TrialKernel, list[int]]]:
        """On this card and from today's templates, wherever and whenever each was first timed."""
        absent = [trial for trial in entrants if trial.schedule not in self._kernels]
        compiling = {}
        for trial in absent:
            with suppress(ScheduleError):  # The scheduler may have changed since.
                compiling[trial.number] = self._processes.compile(self._plan(trial.knobs))
        field = {}
        for trial in entrants:
            if trial in absent and trial.number not in compiling:
                continue
            try:
                kernel = self._kernels.get(trial.schedule) or compiling[trial.number].result()
                field[trial.number] = trial, kernel, self._processes.run(Worker.judge, kernel).result().reply
            except Failure as failure:
                self._disqualify(trial, failure)
        return field

    def _time_default(self) -> float:
        try:
            return self._processes.run(Worker.time_default).result()
        except Failure as failure:
            raise DeviceError(
                f"the default kernel failed in the finals: {failure.detail}; run again to go on"
            ) from None

    def _disqualify(self, trial: Trial, failure: Failure) -> None:
        self._finish(self.study.claim(trial.knobs, trial.schedule), failure.outcome, f"in the finals: {failure.detail}")


def _digest(schedule: Schedule) -> str:
    """Of every field, since the listing leaves some out, except the memory's size, which differs between drivers."""
    schedule = replace(schedule, target=schedule.target.with_memory(0))
    return hashlib.sha256(repr(schedule).encode()).hexdigest()[:16]
