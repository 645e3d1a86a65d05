"""A mixture of experts with few columns, whose warps take different experts instead of different columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import ceil

from kogen.errors import ScheduleError
from kogen.ir.clock import Clock
from kogen.ir.geometry import ELEMENT_BYTES, QUAD, TILE_ROWS, ceil_div, packing, tile_bytes
from kogen.ir.library import Library
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.task import Description, Router, SharedNeeds, TaskCode, field_values
from kogen.ir.terms import Received
from kogen.ir.weight_stream import WeightStream
from kogen.ops.projection import checks, cost
from kogen.ops.projection.pieces import PIECES, in_teams, piece_form
from kogen.ops.projection.task import Projection

_LIBRARY = Library(86, "ops/experts/small.j2", {"teams": True})
_PIECES_TOGETHER = 4  # Enough independent products to hide their latency. More only lengthen the code.
_RING_PARTS = 4  # An expert's places take up to one such part of shared memory, so that several teams have work.


@dataclass(frozen=True, kw_only=True)
class SmallMixture(Projection):
    """Teams of `team_warps` take the streamed experts in turn. A place in the ring has up to `place_tiles` of one."""

    team_warps: int
    place_tiles: int

    @property
    def _route(self) -> Router:
        assert self.route is not None
        return self.route

    @property
    def span_stages(self) -> int:
        return self.operand.stages

    @property
    def stream(self) -> WeightStream | None:
        whole = super().stream
        return whole and replace(whole, place_tiles=self.place_tiles)

    def _warp_pieces(self, grid: Grid) -> int:
        return _warp_pieces(self.operand.width, self.team_warps, grid)

    def shared_memory(self, grid: Grid) -> SharedNeeds:
        operands = self._warp_pieces(grid) * grid.stage_columns * ELEMENT_BYTES
        sums = ceil_div(self.group_tiles * self._route.chosen * self.team_warps, grid.warps)
        whole = super().shared_memory(grid)
        return whole._replace(workspace_bytes=operands, dot_tiles=sums)

    def cost(self, clock: Clock, position: int, member: int) -> None:
        costs, grid, stream = clock.costs, clock.grid, self.stream
        assert stream is not None
        tiles, experts = ceil_div(self.tiles, grid.blocks), round(self._route.distinct(clock.rows))
        groups, teams = ceil_div(tiles, self.group_tiles), grid.warps // self.team_warps
        places = experts * groups * ceil_div(ceil_div(tiles, groups), self.place_tiles)
        interval = cost.interval_of(stream, places, clock)
        clock.served = max(clock.served, clock.routed_at + clock.round_trip - interval)
        piece = costs.product_cycles + (self.encoding.decode_cycles(costs) / 2 if self.encoding else 0)
        pick = costs.stage_cycles + tiles * self._warp_pieces(grid) * piece
        clock.until("waiting", clock.arrival(ceil_div(self._warp_pieces(grid), 2)))
        clock.take_stages(places, interval, ceil_div(clock.rows * self._route.chosen, teams) * pick / places)
        cost.finish(self, clock, passes=groups + len(self.sweeps) - 1)

    @property
    def knobs(self) -> Mapping[str, int | str | None]:
        return {name: value for name, value in super().knobs.items() if name != "operand"}

    def faults(self, routine: Routine, schedule: Schedule) -> Iterator[str]:
        grid, shared = schedule.grid, schedule.shared
        yield from checks.faults(self, routine, schedule)
        if not self.mixes or grid.warps % self.team_warps:
            yield "its warps make no whole teams for experts, so a place of the ring is never freed"
        size = tile_bytes(self.operand.width, grid.lanes, self.encoding)
        if self.place_tiles * size > grid.stage_bytes or size > grid.encoded_stage_bytes(self.encoding):
            yield "the tiles of a place overlap the next place of the ring"
        if ceil(self.group_tiles / self.place_tiles) > schedule.stream.ring_stages:
            yield "it waits for more places at once than the ring has"
        if self.group_tiles * TILE_ROWS * grid.rows > grid.consumers:
            yield "a group has more elements than the block has threads, so some are never written"
        reductions = max(len(sweep.reductions) for sweep in self.sweeps)
        shares = self.group_tiles * self._route.chosen * self.team_warps
        if shares > shared.dot_tiles * grid.warps or reductions > shared.reductions:
            yield "its partial sums overlap the next buffer"
        columns = ceil(self.operand.width / (4 * grid.lanes * self.team_warps)) * 4 * grid.consumers
        if 2 * columns > shared.workspace_bytes:
            yield "its operand overlaps the next buffer"

    def describe(self, schedule: Schedule) -> Description:
        return in_teams(super().describe(schedule), schedule.grid.warps, self.team_warps, self.place_tiles)

    def code(self, name: str, grid: Grid) -> TaskCode:
        whole = super().code(name, grid)
        turns = ceil_div(self.place_tiles, max(1, _PIECES_TOGETHER // self._warp_pieces(grid)))
        sizes = {
            "kWidth": self.operand.width,
            "kChosen": self._route.chosen,
            "kTeamWarps": self.team_warps,
            "kTileBytes": tile_bytes(self.operand.width, grid.lanes, self.encoding),
            "kPlaceTiles": self.place_tiles,
            "kTogether": ceil_div(self.place_tiles, turns),
        }
        mixture = whole.view["mixture"] | {"form": piece_form(self.encoding), "sizes": sizes}
        libraries = [*whole.libraries, PIECES, _LIBRARY]
        return whole._replace(view=whole.view | {"mixture": mixture}, libraries=libraries)


def has_small_experts(task: Projection, scope: Scope) -> bool:
    """This decides the order of a sum, so it follows neither the rows nor whether 16-bit weights are compressed."""
    wanted = scope.context.knobs.mixture
    if not (task.route and task.mixes) or wanted == "columns":
        return False
    grid, sweep = scope.grid, task.operand
    most = min(packing(task.encoding) * grid.warps, _team_warps(task, grid) * grid.batch_loads) * QUAD * grid.lanes
    if wanted == "experts" and sweep.width > most:
        raise ScheduleError(
            f"mixture is experts, which serves up to {most:,} columns here, but {task.name} has {sweep.width:,}; "
            "leave out mixture"
        )
    bare = [type(step.term) for step in sweep.formula.steps] == [Received]
    return bare and sweep.width <= (most if wanted == "experts" else min(most, grid.stage_columns))


def with_teams(task: Projection, scope: Scope) -> SmallMixture:
    grid, context, sweep = scope.grid, scope.context, task.operand
    fitting = grid.stage_bytes // tile_bytes(sweep.width, grid.lanes, task.encoding)
    places = max(1, context.block_shared_bytes // _RING_PARTS // grid.stage_bytes)
    places = min(places, context.knobs.ring_stages or places)
    tiles = ceil_div(task.tiles, grid.blocks)
    group = _even(tiles, min(places * fitting, grid.consumers // (TILE_ROWS * grid.rows)))
    operand = replace(sweep, chunk_stages=sweep.stages, poll_rows=1, together=1)
    same = field_values(task)
    same |= {"sweeps": (*task.sweeps[:-1], operand), "group_tiles": group}
    return SmallMixture(**same, team_warps=_team_warps(task, grid), place_tiles=_even(group, fitting))


def _team_warps(task: Projection, grid: Grid) -> int:
    """The most with which each of a row's experts has a team, and each warp a piece."""
    assert task.route is not None
    most = min(grid.warps // task.route.chosen, _warp_pieces(task.operand.width, 1, grid))
    return 1 << (max(1, most).bit_length() - 1)


def _warp_pieces(columns: int, team_warps: int, grid: Grid) -> int:
    return ceil_div(columns, QUAD * grid.lanes * team_warps)


def _even(count: int, most: int) -> int:
    """The size of the fewest equal parts that have up to `most`."""
    return ceil_div(count, ceil_div(count, most))
