"""Predicts the time of a token from a schedule and its descriptor.

It follows the busiest block through two tokens. Memory serves its stages in order, as far ahead as the ring and the
prefetch allow, while each task waits for its input, takes its stages and finishes its outputs. Where tasks run side by
side, it follows one block of each range, and a token's time is that of the critical path. It leaves out the pace at
which prefetches are issued.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from kogen.ir.clock import Activity, Clock, Sums
from kogen.ir.formula import terms_of
from kogen.ir.geometry import ceil_div
from kogen.ir.schedule import Schedule
from kogen.ir.task import Task
from kogen.schedule.dependencies import RESIDUAL, Inputs, inputs_of
from kogen.target.loading import DEFAULT_TARGET, load_target
from kogen.target.schema import Costs, Target

ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
TYPICAL_POSITION = 192  # The middle of what `kogen bench` times.
Bottleneck = Literal["memory", "blocks", "dequantising", "exchanges", "attention"]


@dataclass(frozen=True)
class TaskTime:
    """The microseconds that a token spends in all `repeats` of a task, by kind.

    Those in which it runs beside other tasks, and so does not lengthen the token, are only in `beside_us`.
    """

    routine: str
    task: str
    repeats: int
    us: Mapping[Activity, float]
    beside_us: float = 0.0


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
    """`memory_us` is the time that reading `bytes_per_token` takes at the descriptor's read rate.

    `dequantising_us` is the part of streaming in which quantised weights are there, and are being multiplied.
    """

    bytes_per_token: int
    memory_us: float
    dequantising_us: float

    @property
    def share(self) -> float:
        return self.memory_us / self.us_per_token

    @property
    def bottleneck(self) -> Bottleneck:
        """Memory, unless it is idle for over a quarter of the time; then what the critical path has most of instead."""
        kinds = self.by_kind
        if self.share >= 0.75:
            return "memory"
        chain = kinds["waiting"] + kinds["arithmetic"]
        if self.dequantising_us > max(self.memory_us, chain, kinds["attention"], 0.75 * kinds["streaming"]):
            return "dequantising"
        if kinds["streaming"] > max(self.memory_us / 0.75, self.us_per_token / 2):
            return "blocks"
        return "attention" if kinds["attention"] > chain else "exchanges"


class _Run(NamedTuple):
    """One run of a task on one range of blocks. It could not have begun before the run `cause` ended."""

    task: tuple[int, str]
    end: float
    spent: Mapping[Activity, float]
    dequantising: float
    cause: _Run | None

    def path(self) -> Iterator[_Run]:
        run: _Run | None = self
        while run:
            yield run
            run = run.cause


def costs_of(schedule: Schedule) -> Costs:
    return costs_for(schedule.target)


def costs_for(target: Target) -> Costs:
    costs = target.costs or load_target(DEFAULT_TARGET).costs
    assert costs is not None
    derived = None if target.costs else target.derived_costs
    return costs.model_copy(update=dict(derived)) if derived else costs


class _Ranges:
    """A clock for each range of blocks that have the same tasks."""

    def __init__(self, schedule: Schedule, rows: int, sums: Sums) -> None:
        own = [task.own_blocks for _, task in schedule.tasks() if task.own_blocks]
        edges = sorted({0, schedule.grid.blocks}.union(*((blocks.start, blocks.stop) for blocks in own)))
        self.blocks = [range(*ends) for ends in pairwise(edges)]
        self.clocks = [Clock(schedule, costs_of(schedule), rows, sums) for _ in self.blocks]
        for clock in self.clocks:
            clock.sent = self.clocks[0].sent
        self.latest: list[_Run] = []

    def run(self, task: Task, key: tuple[int, str], read: list[tuple[_Run, float]], position: int, member: int) -> _Run:
        """On the blocks that end it last. It waits for each of `read` in a share of the steps."""
        blocks, runs = task.blocks(self.clocks[0].schedule), []
        writer = max((run for run, share in read if share == 1), key=lambda run: run.end, default=None)
        for number, (own, clock) in enumerate(zip(self.blocks, self.clocks, strict=True)):
            if own.start >= blocks.stop or blocks.start >= own.stop:
                continue
            cause = self.latest[number]
            if writer and writer.end > clock.now:
                clock.now, cause = writer.end, writer
            clock.run(task, writer.end if writer else 0.0, position, member)
            late = max((share * (run.end - cause.end) for run, share in read), default=0.0)
            clock.until("waiting", clock.now + late)
            runs.append(_Run(key, clock.now, clock.spent, clock.dequantising, cause))
            self.latest[number] = runs[-1]
        return max(runs, key=lambda run: run.end)

    def sample(self, key: tuple[int, str], head: _Run) -> _Run:
        clock = self.clocks[0]
        schedule = clock.schedule
        clock.now = head.end
        clock.begin(None, head.end)
        size = sum(term.bytes_a_draft for term in terms_of(schedule.routines[-1].tasks[-1].formulas))
        # A block has a vote after its context, and perhaps one for each draft.
        turns = min(clock.rows, schedule.batch.drafts) if size and schedule.batch else 1
        clock.until("streaming", clock.now + turns * clock.read(size))
        for _ in range(turns + bool(schedule.block)):
            clock.until("sampling", clock.arrival(2 * ceil_div(schedule.grid.blocks, schedule.grid.lanes)))
            clock.await_link("sampling", clock.now + schedule.ranks.link_ns)
            clock.work("sampling", clock.costs.sampling_cycles)
        return _Run(key, clock.now, clock.spent, 0.0, head)

    def start_token(self, memory_ns: float) -> None:
        """All blocks leave the vote together."""
        now = self.clocks[0].now
        busy_ns = now - self.clocks[0].on_link
        for clock in self.clocks if now else ():
            clock.now = now
            clock.set_load(min(1.0, memory_ns / busy_ns))
        self.latest = [_Run((0, ""), now, {}, 0.0, None)] * len(self.clocks)


def _token(schedule: Schedule, ranges: _Ranges, inputs: list[list[Inputs]], position: int) -> list[_Run]:
    """The last run of each task in each region, and then that of sampling."""
    order = sorted(
        (region, number, member)
        for number, routine in enumerate(schedule.routines)
        for member, region in enumerate(routine.regions)
    )
    runs: list[_Run] = []
    for region, number, member in order:
        for clock in ranges.clocks:
            clock.region = region
        first = len(runs)
        for task, own in zip(schedule.routines[number].tasks, inputs[number], strict=True):
            read = [(runs[first + writer], share) for writer, share in own.exchanged if first or writer != RESIDUAL]
            runs.append(ranges.run(task, (number, task.name), read, position, member))
    return [*runs, ranges.sample((len(schedule.routines) - 1, "sample"), runs[-1])]


def predict(schedule: Schedule, position: int, rows: int = 1, sums: Sums = "as written") -> Prediction:
    """A greedy step of one request, with `rows` tokens up to `position`."""
    ranges, size = _Ranges(schedule, rows, sums), schedule.bytes_per_token(position)
    inputs = [inputs_of(routine, position, rows) for routine in schedule.routines]
    memory_ns = size / schedule.target.memory.read_bytes_per_s * 1e9
    for _ in range(2):  # The first token fills the ring, and shows how busy memory is.
        ranges.start_token(memory_ns)
        runs = _token(schedule, ranges, inputs, position)
    path = list(runs[-1].path())
    spent: dict[tuple[int, str], dict[Activity, float]] = defaultdict(lambda: defaultdict(float))
    beside: dict[tuple[int, str], float] = defaultdict(float)
    for run in path:
        for kind, time in run.spent.items():
            spent[run.task][kind] += time
    for run in runs:
        beside[run.task] += sum(run.spent.values())
    tasks = tuple(
        TaskTime(
            routine.name,
            name,
            len(routine.regions),
            {kind: spent[number, name][kind] / 1e3 for kind in ACTIVITIES},
            0.0 if any(spent[number, name].values()) else beside[number, name] / 1e3,
        )
        for number, name in sorted(beside, key=lambda key: key[0])
        for routine in [schedule.routines[number]]
    )
    return Prediction(tasks, size, memory_ns / 1e3, sum(run.dequantising for run in path) / 1e3)
