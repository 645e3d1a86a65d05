"""Runs many commands at once. They compile on all cores, and have the card one at a time."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks import turns
from benchmarks.figures.columns import Figures
from benchmarks.figures.tables import needs_card
from benchmarks.step import POLL_S, Step, StepFailed

ROW = (sys.executable, "-m", "benchmarks.figures.row")
# Each of these in a command makes it slower to prepare by a minute or so.
_SLOW = re.compile(r"--draft |--speculate|mtp|drafter|deepseek|shapes/|quantised|baseline|\.baseline")
_TUNES_ON_CARD = "benchmarks.baseline"  # It may hold the card for minutes, so its turn is the last.
_THREADS = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


@dataclass(frozen=True)
class Limits:
    """In seconds. The wait for a turn counts for neither."""

    compile_s: float
    turn_s: float


@dataclass(frozen=True)
class Outcome:
    command: str
    figures: Figures | None
    failure: str | None
    turn_s: float


@dataclass
class _Job:
    command: str
    step: Step
    ready: Path
    deadline: float
    state: Literal["preparing", "waiting", "timed", "ending"] = "preparing"
    turn_start: float = 0.0
    turn_s: float = 0.0

    def take_turn(self, limits: Limits) -> None:
        limit_s = limits.compile_s if _TUNES_ON_CARD in self.command else limits.turn_s
        self.state, self.turn_start = "timed", time.monotonic()
        self.deadline = self.turn_start + limit_s
        self.step.proceed()

    def advance(self, compile_only: bool) -> Outcome | None:
        """None while it runs."""
        now = time.monotonic()
        if self.state == "timed":
            self.turn_s = now - self.turn_start
            self.state = "timed" if self.ready.exists() else "ending"
        elif self.state == "preparing" and self.ready.exists():
            self.state = "waiting"
        if self.step.ended:
            try:
                return Outcome(self.command, self.step.figures(), None, self.turn_s)
            except StepFailed as failure:
                return Outcome(self.command, None, str(failure), self.turn_s)
        if self.state == "waiting":
            return Outcome(self.command, None, None, 0.0) if compile_only else None
        if now > self.deadline:
            option = "--compile-timeout" if self.state == "preparing" or _TUNES_ON_CARD in self.command else "--timeout"
            return Outcome(self.command, None, f"not done in time; raise {option}", self.turn_s)
        return None


def _slowness(command: str) -> int:
    return len(_SLOW.findall(command))


def _next_to_start(queue: Sequence[str], preparing: Sequence[_Job], cores: int) -> str:
    """Half of the cores take the slowest, and the rest the quickest, so that the card has work from the start."""
    rows = list(filter(needs_card, queue)) or queue
    choose = max if 2 * sum(_slowness(job.command) > 0 for job in preparing) < cores else min
    return choose(rows, key=_slowness)


def _next_on_card(live: Sequence[_Job], queue: Sequence[str]) -> _Job | None:
    """`kogen bench` needs least of the host, so it goes first, while the others compile."""
    if any(job.state == "timed" for job in live):
        return None
    left = filter(needs_card, [*queue, *(job.command for job in live)])
    last = all(_TUNES_ON_CARD in command for command in left)
    waiting = [job for job in live if job.state == "waiting" and (last or _TUNES_ON_CARD not in job.command)]
    return min(waiting, key=lambda job: not job.command.startswith("kogen"), default=None)


def run_all(
    commands: Mapping[str, Sequence[str]],
    limits: Limits,
    logs: Path,
    environment: Mapping[str, str],
    compile_only: bool,
) -> Generator[Outcome, None, None]:
    """Each command has its module and arguments. Closing the iterator ends those that still run."""
    cores, queue, live = max(2, len(os.sched_getaffinity(0)) - 1), list(commands), list[_Job]()

    def start(command: str) -> _Job:
        stem = logs / re.sub(r"\W+", "-", command)[:200]
        ready = stem.with_suffix(".ready")
        ready.unlink(missing_ok=True)
        step = Step([*ROW, *commands[command]], stem, {**_THREADS, **environment, turns.VARIABLE: str(ready)})
        return _Job(command, step, ready, time.monotonic() + limits.compile_s)

    try:
        while queue or live:
            preparing = [job for job in live if job.state == "preparing"]
            if queue and len(preparing) < cores and len(live) < 2 * cores:
                queue.remove(command := _next_to_start(queue, preparing, cores))
                live.append(start(command))
            for job in list(live):
                if outcome := job.advance(compile_only):
                    job.step.close()
                    live.remove(job)
                    yield outcome
            if chosen := _next_on_card(live, queue):
                chosen.take_turn(limits)
            time.sleep(POLL_S)
    finally:
        for job in live:
            job.step.close()
