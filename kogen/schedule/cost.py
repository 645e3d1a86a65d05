"""Predicts the time of a token from a schedule and its descriptor.

It follows the busiest block through two tokens. Memory serves its stages in order, as far ahead as the ring and the
prefetch allow, while each task waits for its input, takes its stages and finishes its outputs. It leaves out the
pace at which prefetches are issued.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from kogen.ir.clock import Activity, Clock, Sums
from kogen.ir.geometry import ceil_div
from kogen.ir.schedule import Schedule
from kogen.target.loading import DEFAULT_TARGET, load_target

ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
TYPICAL_POSITION = 192  # The middle of what `kogen bench` times.


@dataclass(frozen=True)
class TaskTime:
    """The microseconds that a token spends in all `repeats` of a task, by kind."""

    routine: str
    task: str
    repeats: int
    us: Mapping[Activity, float]


@dataclass(frozen=True)
class Breakdown:
    tasks: tuple[TaskTime, ...]

    @property
    def by_kind(self) -> dict[Activity, float]:
        return {kind: sum(task.us.get(kind, 0.0) for task in self.tasks) for kind in ACTIVITIES}

    @property
    def us_per_token(self) -> float:
        return sum(self.by_kind.values())


@dataclass(frozen=True)
class Prediction(Breakdown):
    """`memory_us` is the time that reading `bytes_per_token` takes at the descriptor's read rate."""

    bytes_per_token: int
    memory_us: float

    @property
    def share(self) -> float:
        return self.memory_us / self.us_per_token

    @property
    def bottleneck(self) -> Literal["memory", "blocks", "exchanges", "attention"]:
        """Memory, unless it is idle for over a quarter of the time; then what the blocks do most of instead."""
        kinds = self.by_kind
        if self.share >= 0.75:
            return "memory"
        if kinds["streaming"] > max(self.memory_us / 0.75, self.us_per_token / 2):
            return "blocks"
        return "attention" if kinds["attention"] > kinds["waiting"] + kinds["arithmetic"] else "exchanges"


def predict(schedule: Schedule, position: int, rows: int = 1, sums: Sums = "as written") -> Prediction:
    """A greedy step of one request, with `rows` tokens up to `position`."""
    costs = schedule.target.costs or load_target(DEFAULT_TARGET).costs
    assert costs is not None
    clock = Clock(schedule, costs, rows, sums)
    order = sorted(
        (region, number, member)
        for number, routine in enumerate(schedule.routines)
        for member, region in enumerate(routine.regions)
    )
    size = schedule.bytes_per_token(position)
    memory_ns = size / schedule.target.memory.read_bytes_per_s * 1e9
    for _ in range(2):  # The first token fills the ring, and shows how busy memory is.
        spent: dict[tuple[int, str], dict[Activity, float]] = defaultdict(lambda: defaultdict(float))
        for region, number, member in order:
            clock.region = region
            for task in schedule.routines[number].tasks:
                clock.spent = spent[number, task.name]
                task.cost(clock, position, member)
        clock.spent = spent[len(schedule.routines) - 1, "sample"]
        clock.until("sampling", clock.arrival(2 * ceil_div(schedule.grid.blocks, schedule.grid.lanes)))
        clock.await_link("sampling", clock.now + schedule.ranks.link_ns)
        clock.work("sampling", costs.sampling_cycles)
        clock.load = min(1.0, memory_ns / (clock.now - clock.on_link))
    tasks = tuple(
        TaskTime(routine.name, name, len(routine.regions), {kind: times[kind] / 1e3 for kind in ACTIVITIES})
        for (number, name), times in sorted(spent.items(), key=lambda item: item[0][0])
        for routine in [schedule.routines[number]]
    )
    return Prediction(tasks, size, memory_ns / 1e3)
