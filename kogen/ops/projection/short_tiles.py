"""A projection of few columns, whose warps take different tiles instead of only different columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kogen.ir.clock import Clock
from kogen.ir.geometry import QUAD, ceil_div, tile_bytes
from kogen.ir.library import Library
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.task import Description, Task, TaskCode, field_values
from kogen.ir.weight_stream import WeightStream
from kogen.ops.projection import cost
from kogen.ops.projection.pieces import PIECES, in_teams, piece_form
from kogen.ops.projection.task import Projection
from kogen.target.schema import Costs

_LIBRARY = Library(86, "ops/projection/short_tiles.j2")


@dataclass(frozen=True, kw_only=True)
class ShortTiles(Projection):
    """A place in the ring has up to `place_tiles`, of which teams of `team_warps` take one each at a time."""

    team_warps: int
    place_tiles: int

    @property
    def stream(self) -> WeightStream | None:
        whole = super().stream
        return whole and replace(whole, place_tiles=self.place_tiles)

    def places(self, grid: Grid) -> int:
        """That the busiest block takes."""
        tiles = ceil_div(self.tiles, grid.blocks)
        groups = (min(self.group_tiles, tiles - first) for first in range(0, tiles, self.group_tiles))
        return sum(ceil_div(own * self.matrices, self.place_tiles) for own in groups)

    def place_cycles(self, grid: Grid, costs: Costs) -> float:
        together = ceil_div(self.place_tiles * self.team_warps, grid.warps)
        decoding = self.encoding.decode_cycles(costs) if self.encoding else 0.0
        return costs.stage_cycles + together * decoding

    def cost(self, clock: Clock, position: int, member: int) -> None:
        assert self.stream is not None
        places = self.places(clock.grid)
        interval = cost.interval_of(self.stream, places, clock)
        cost.advance(self, clock, cost.Pace(places, interval, self.place_cycles(clock.grid, clock.costs)))

    def on_blocks(self, blocks: range, schedule: Schedule) -> Task | None:
        return self.moved(blocks, schedule)

    def faults(self, routine: Routine, schedule: Schedule) -> Iterator[str]:
        grid = schedule.grid
        yield from super().faults(routine, schedule)
        if grid.rows > 1 or grid.warps % self.team_warps or self.operand.width > 4 * grid.lanes * self.team_warps:
            yield "its teams of warps leave some rows or columns out"
        if len(self.sweeps) > 1:
            yield "its teams would take other columns than its earlier sweeps kept"
        if self.place_tiles * tile_bytes(self.operand.width, grid.lanes, self.encoding) > grid.stage_bytes:
            yield "the tiles of a place overlap the next place of the ring"
        if self.held_stages or self.route or not schedule.routes:
            yield "it takes other places from the ring than the producer warps fill"
        if len(self.blocks(schedule)) % self.input_groups:
            yield "a place would hold tiles of two groups"

    def describe(self, schedule: Schedule) -> Description:
        return in_teams(super().describe(schedule), schedule.grid.warps, self.team_warps, self.place_tiles)

    def code(self, name: str, grid: Grid) -> TaskCode:
        whole = super().code(name, grid)
        sizes = {
            "kWidth": self.operand.width,
            "kTeamWarps": self.team_warps,
            "kTileBytes": tile_bytes(self.operand.width, grid.lanes, self.encoding),
            "kPlaceTiles": self.place_tiles,
        }
        operand = whole.view["operand"] | {"form": piece_form(self.encoding), "sizes": sizes}
        view = whole.view | {"operand": operand, "sweeps": [*whole.view["sweeps"][:-1], operand]}
        return whole._replace(view=view, libraries=[*whole.libraries, PIECES, _LIBRARY])


def with_short_tiles(task: Projection, scope: Scope) -> Projection:
    """If that gains. Only the cursor of a kernel with experts can put several tiles in a place."""
    grid, costs = task.own_grid(scope.grid), scope.context.costs
    if not (grid.routed and grid.rows == 1 and task.matrices) or task.route or task.operand.stages > 1:
        return task
    if len(task.sweeps) > 1:  # An earlier sweep keeps the input in registers, with other columns for each thread.
        return task
    if scope.knobs_of(task.name).held_stages or grid.blocks % task.input_groups:
        return task
    fitting = grid.stage_bytes // tile_bytes(task.operand.width, grid.lanes, task.encoding)
    team_warps = 1 << (ceil_div(task.operand.width, QUAD * grid.lanes) - 1).bit_length()
    stages = ceil_div(task.tiles, grid.blocks) * task.matrices
    same = field_values(task)
    same["held_stages"] = 0
    short = ShortTiles(**same, team_warps=team_warps, place_tiles=min(fitting, stages))
    each = costs.stage_cycles + (task.encoding.decode_cycles(costs) if task.encoding else 0.0)
    plain = task.held_stages * costs.product_cycles + (stages - task.held_stages) * each
    return short if short.places(grid) * short.place_cycles(grid, costs) < plain else task
