"""Predicts the time of a token from a schedule and its descriptor.

It follows the busiest block through two tokens. Memory serves its stages in order, as far ahead as the ring and the
prefetch allow, while each task waits for its input, takes its stages and finishes its outputs.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from kogen.dsl.graph import Sinkhorn
from kogen.schedule.geometry import LANE_BYTES, LATENT_SPAN, TALLY_ROUNDS, TILE_ROWS, ceil_div
from kogen.schedule.program import Schedule
from kogen.schedule.tasks import Attention, LatentAttention, Projection, Route, Select, gathers
from kogen.schedule.values import Link
from kogen.target.loading import DEFAULT_TARGET, load_target

Kind = Literal["streaming", "waiting", "attention", "sampling", "arithmetic"]
KINDS: tuple[Kind, ...] = get_args(Kind)
TYPICAL_POSITION = 192  # The middle of what `kogen bench` times.
# A layer's sums over ranks: as the model has them, all awaited at once, or all delayed enough to cost no wait.
Sums = Literal["as written", "awaited", "delayed"]


@dataclass(frozen=True)
class TaskTime:
    """The microseconds that a token spends in all `repeats` of a task, by kind."""

    routine: str
    task: str
    repeats: int
    us: Mapping[Kind, float]


@dataclass(frozen=True)
class Breakdown:
    tasks: tuple[TaskTime, ...]

    @property
    def by_kind(self) -> dict[Kind, float]:
        return {kind: sum(task.us.get(kind, 0.0) for task in self.tasks) for kind in KINDS}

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


def message_ns(words: int, schedule: Schedule) -> float:
    """Until `words` from each rank have reached all others. A mesh has a link for each peer, a switch one for all."""
    ranks, link = schedule.ranks, schedule.target.link
    if ranks.emulated or ranks.gpus == 1:
        return ranks.link_ns
    peers = ranks.gpus - 1 if link.topology == "switch" else 1
    return ranks.link_ns + 4 * words * ranks.hosted**2 * peers / link.bytes_per_s * 1e9


class _Block:
    """Times are in nanoseconds."""

    def __init__(self, schedule: Schedule, rows: int, sums: Sums) -> None:
        self.rows, self._schedule, self._sums = rows, schedule, sums
        self._sent: dict[tuple[Link, int], float] = {}
        self.grid, self.target, stream = schedule.grid, schedule.target, schedule.stream
        costs = self.target.costs or load_target(DEFAULT_TARGET).costs
        assert costs is not None
        self.costs = costs
        self._delay_cycles = stream.poll_delay_cycles
        self.cycle = 1e3 / self.target.compute.clock_mhz
        self.now = self._served = self._routed_at = self.on_link = 0.0
        self.load = 1.0  # The part of the time in which memory is busy, and so delays polls.
        self.spent: dict[Kind, float] = defaultdict(float)
        ahead = stream.prefetch_stages if stream.strategy == "bulk" else stream.copies_in_flight
        self._freed = deque([0.0] * (stream.ring_stages + ahead))
        self._in_flight = stream.copies_in_flight
        self._round_trip = costs.loaded_read_ns
        if stream.strategy == "direct":
            self._round_trip += self.costs.feeder_cycles * self.cycle
        counted = any(exchange.arrivals for exchange in schedule.exchanges)
        self._exchange = self.target.latency.counter_barrier_ns if counted else self.target.latency.exchange_ns

    def work(self, kind: Kind, cycles: float) -> None:
        self.until(kind, self.now + cycles * self.cycle)

    def until(self, kind: Kind, time: float) -> None:
        self.spent[kind] += max(0.0, time - self.now)
        self.now = max(self.now, time)

    def await_link(self, kind: Kind, time: float) -> None:
        self.on_link += max(0.0, time - self.now)
        self.until(kind, time)

    def read(self, size: float) -> float:
        return self._schedule.ranks.hosted * size / self.target.memory.read_bytes_per_s * 1e9

    def arrival(self, polls: int) -> float:
        """When an exchange that is written now will have been read, with `polls` loads a thread."""
        cycles = self.load * self.costs.exchange_cycles + polls * self.costs.poll_cycles
        return self.now + self._exchange + cycles * self.cycle

    def take_stages(self, count: int, interval: float, cycles: float) -> None:
        for _ in range(count):
            self._served = max(self._served + interval, self._freed.popleft() + self._round_trip)
            self.until("streaming", self._served)
            self.work("streaming", cycles)
            self._freed.append(self.now)

    def projection(self, task: Projection, region: int) -> None:
        costs, (shared, matrices) = self.costs, task.streamed_tiles(self.rows)
        tiles, interval = ceil_div(shared, self.grid.blocks), 0.0
        if stages := matrices and tiles * matrices * task.tile_stages:
            everyones = task.streamed_bytes(self.grid.lanes, self.rows)
            interval = max(self.read(everyones / stages), self._round_trip / self._in_flight)
        stage_cycles = costs.stage_cycles
        if task.encoding:
            decoding = costs.mxfp4_cycles if task.encoding == "mxfp4" else costs.fp8_cycles
            stage_cycles += decoding * task.sweeps[-1].stages / task.tile_stages
        if task.route:
            self._served = max(self._served, self._routed_at + self._round_trip - interval)
        polls = sum(sweep.stages * len(sweep.formula.attributes("received")) for sweep in task.sweeps)
        polls *= task.route.chosen if task.route and task.mixes else 1
        arrival, first_poll = self.arrival(polls * self.rows), self.now + self._delay_cycles * self.cycle
        self.take_stages(task.held_stages, interval, costs.hold_cycles)
        if polls:
            self.until("waiting", max(arrival, max(self.now, first_poll) + self.target.latency.store_to_load_ns))
        self.work("streaming", task.held_stages * costs.product_cycles)
        self.take_stages(stages - task.held_stages, interval, stage_cycles)
        for gather in gathers(task)[:1]:
            self.until("waiting", self.arrival(1))
            if isinstance(gather.settings, Sinkhorn):  # Each pass waits for the one before, as each choice does.
                self.work("arithmetic", gather.settings.iterations * costs.choice_cycles)
        sums = task.formulas[-1].attributes("ranks")
        for one in sums:
            how = self._sums if region <= self._schedule.layers else "as written"
            sent = self.now if how == "awaited" else self._sent[one.link, region - one.delay]
            landed = 0.0 if how == "delayed" else sent + message_ns(self.rows * one.width, self._schedule)
            self.until("waiting", self.arrival(1))
            self.await_link("waiting", landed + self.target.latency.store_to_load_ns)
        passes = ceil_div(tiles, task.group_tiles) + max(0, len(task.sweeps) - 1)
        self.work("arithmetic", costs.task_cycles * passes)
        if any(formula.attributes(op) for formula in task.formulas for op in ("expert_vector", "mixed_vector")):
            self.until("waiting", self.now + passes * costs.loaded_read_ns)  # Nothing fetches experts' biases ahead.
        self._sent |= {(value.link, region): self.now for value in task.values if value.link}

    def route(self, task: Route) -> None:
        self.until("waiting", self.arrival(1))
        self.work("arithmetic", self.costs.task_cycles + task.chosen * self.costs.choice_cycles)
        self._routed_at = 0.0 if task.early else self.now

    def attention(self, task: Attention, seen: int, l2s: int) -> None:
        spans = ceil_div(seen, self.grid.consumers)
        jobs, pages = ceil_div(task.units_per_l2 * task.splits, self.grid.blocks // l2s), ceil_div(spans, task.splits)
        if spans * self.grid.rows > task.splits:  # Else each row has blocks to itself.
            jobs *= ceil_div(ceil_div(self.rows, task.run_tokens) * min(spans, task.splits), task.splits)
        slices = task.slices if spans <= task.splits // task.slices else 1
        fragments = task.page_bytes / (self.grid.lanes * LANE_BYTES) * (1 + 1 / slices) / 2
        page_ns = fragments * self.costs.fragment_cycles * self.cycle
        cache_ns = self.read(task.units * ceil_div(seen, self.grid.lanes) * task.page_bytes)
        self._served += cache_ns
        self.until("waiting", self.arrival(1))
        self.until("attention", self.now + cache_ns / pages)  # Polls queue behind the first pages.
        self.work("attention", jobs * self.costs.attention_cycles)
        self.until("attention", self.now + max(jobs * pages * page_ns, cache_ns * (pages - 1) / pages))
        if min(spans, task.splits) > 1:
            self.until("attention", self.arrival(min(spans, task.splits)))

    def _read_entries(self, rounds: int, fragments: float, size: int) -> None:
        """Each round waits for its loads, and then a warp multiplies its fragments."""
        self._served += self.read(size)
        each = self.target.latency.store_to_load_ns + fragments * self.costs.fragment_cycles * self.cycle
        self.until("attention", self.now + max(rounds * each, self.read(size)))

    def latent(self, task: LatentAttention, seen: int) -> None:
        spans = ceil_div(seen, LATENT_SPAN)
        sharers = min(spans, task.splits)
        jobs = ceil_div(self.rows * task.units * sharers, self.grid.blocks)
        fragments = task.entries.row_bytes * LATENT_SPAN / (self.grid.consumers * LANE_BYTES)
        self.until("waiting", self.arrival(1))
        self.work("attention", jobs * self.costs.attention_cycles)
        self._read_entries(2 * jobs * ceil_div(spans, sharers), fragments, seen * task.entries.row_bytes)
        if sharers > 1:
            self.until(
                "attention",
                self.arrival(sharers * ceil_div(task.unit_heads * task.widths[0], task.splits * self.grid.consumers)),
            )

    def select(self, task: Select, seen: int) -> None:
        self.work("attention", self.costs.task_cycles)
        if not seen:
            return
        scorers = min(task.scorers, ceil_div(seen, self.grid.consumers))
        fragments = task.keys.row_bytes * task.heads / (self.grid.lanes * LANE_BYTES)
        self.until("waiting", self.arrival(1))
        self._read_entries(ceil_div(task.heads, self.grid.warps), 0, 0)
        self._read_entries(ceil_div(seen, scorers * self.grid.warps * TILE_ROWS), fragments, seen * task.keys.row_bytes)
        for _ in range(TALLY_ROUNDS):
            self.until("attention", self.arrival(scorers) if scorers > 1 else self.now)
            self.work("attention", self.costs.task_cycles)


def predict(schedule: Schedule, position: int, rows: int = 1, sums: Sums = "as written") -> Prediction:
    """A greedy step of one request, with `rows` tokens up to `position`."""
    block = _Block(schedule, rows, sums)
    order = sorted((region, number) for number, routine in enumerate(schedule.routines) for region in routine.regions)
    size = schedule.bytes_per_token(position)
    memory_ns = size / schedule.target.memory.read_bytes_per_s * 1e9
    for _ in range(2):  # The first token fills the ring, and shows how busy memory is.
        spent: dict[tuple[int, str], dict[Kind, float]] = defaultdict(lambda: defaultdict(float))
        for region, number in order:
            for task in schedule.routines[number].tasks:
                block.spent = spent[number, task.name]
                if isinstance(task, Attention):
                    seen = task.seen(position, schedule.routines[number].regions.index(region))
                    block.attention(task, seen, schedule.placement.l2s)
                elif isinstance(task, LatentAttention):
                    block.latent(task, task.seen(position))
                elif isinstance(task, Select):
                    block.select(task, task.seen(position))
                elif isinstance(task, Route):
                    block.route(task)
                else:
                    block.projection(task, region)
        block.spent = spent[len(schedule.routines) - 1, "sample"]
        block.until("sampling", block.arrival(2 * ceil_div(schedule.grid.blocks, schedule.grid.lanes)))
        block.await_link("sampling", block.now + schedule.ranks.link_ns)
        block.work("sampling", block.costs.sampling_cycles)
        block.load = min(1.0, memory_ns / (block.now - block.on_link))
    tasks = tuple(
        TaskTime(routine.name, name, len(routine.regions), {kind: times[kind] / 1e3 for kind in KINDS})
        for (number, name), times in sorted(spent.items(), key=lambda item: item[0][0])
        for routine in [schedule.routines[number]]
    )
    return Prediction(tasks, size, memory_ns / 1e3)
