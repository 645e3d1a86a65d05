"""The LM head behind its exact filter. templates/ops/projection/filter/library.j2 has the method."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil

from kogen.errors import ScheduleError
from kogen.ir.clock import Clock
from kogen.ir.formula import Formula, Infix, Site, Step, Term
from kogen.ir.geometry import QUAD, TILE_ROWS, ceil_div
from kogen.ir.head_filter import HeadFilter
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.task import Description, SharedNeeds, TaskCode, Writes, field_values
from kogen.ir.terms import AllReduced, GatherTerm, Kept, Received
from kogen.ir.values import Exchange
from kogen.ir.weight_stream import WeightStream
from kogen.ops.projection import cost
from kogen.ops.projection.task import Projection
from kogen.ops.projection.terms import Dot
from kogen.render.formulas import print_formula

_BOUND_BYTES, _SURVIVOR_BYTES, _BYTES_A_WARP, _COUNT_BYTES = 4, 2, 16, 16  # In the workspace.
_FEWEST_GROUPS = 4  # A block publishes its cut after one group, and a whole group passes before others look for it.
_GROUP_MARKS = 4


@dataclass(frozen=True)
class GivenDot(Term):
    """In place of the product: one of its bounds, or a survivor's own."""

    kind, template, sites = "given_dot", "ops/projection/terms.j2", (Site.OUTPUT,)

    def text(self, arguments: Sequence[str]) -> str:
        return "dot"


def with_given_dot(formula: Formula) -> Formula:
    steps = (Step(GivenDot()) if isinstance(step.term, Dot) else step for step in formula.steps)
    return Formula(tuple(steps), formula.results)


@dataclass(frozen=True, kw_only=True)
class FilteredHead(Projection):
    """As a projection, it is the full head, which runs where the filter cannot serve.

    The filter takes `group_pairs` tiles of the copy at a time, and holds the first `held_pairs` while it waits for its
    input. Blocks tell each other their bounds through `cuts`.
    """

    filter: HeadFilter
    group_pairs: int
    held_pairs: int
    cuts: Exchange

    @property
    def held_copy_stages(self) -> int:
        return self.held_pairs * self.operand.stages

    @property
    def writes(self) -> Writes:
        return super().writes._replace(exchanges=(self.cuts,))

    @property
    def stream(self) -> WeightStream | None:
        full = super().stream
        return full and replace(full, filter=self.filter)

    def shared_memory(self, grid: Grid) -> SharedNeeds:
        full, rows = super().shared_memory(grid), ceil_div(self.tiles, grid.blocks) * TILE_ROWS
        # The list of survivors takes the place of the operand's integers and of a bound for each thread.
        own = max(full.workspace_bytes + grid.consumers * _BOUND_BYTES, rows * _SURVIVOR_BYTES)
        own += rows * _BOUND_BYTES + grid.warps * _BYTES_A_WARP + _COUNT_BYTES
        return SharedNeeds(full.workspace_bytes + own, max(full.dot_tiles, 2 * self.group_pairs), full.reductions)

    def cost(self, clock: Clock, position: int, member: int) -> None:
        """The copy streams as half as many tiles do. Then a few survivors come from memory."""
        copy = replace(self, tiles=self.filter.pairs, group_tiles=self.group_pairs, held_stages=self.held_copy_stages)
        cost.advance(copy, clock)
        clock.work("arithmetic", 3 * clock.costs.task_cycles)
        clock.until("streaming", clock.now + clock.costs.loaded_read_ns)

    def most_marks(self, grid: Grid) -> int:
        groups = ceil_div(ceil_div(self.filter.pairs, grid.blocks) + 1, self.group_pairs)
        return super().most_marks(grid) + _GROUP_MARKS * groups

    def faults(self, routine: Routine, schedule: Schedule) -> Iterator[str]:
        yield from super().faults(routine, schedule)
        grid, shared, copy = schedule.grid, schedule.shared, self.filter
        yield from (f"its filter cannot bound the logits: {why}" for why in _obstacles(self, grid))
        if schedule.batch or self is not schedule.routines[-1].tasks[-1]:
            yield "it has a filter, but the producer warps stream one only for the head of a single request"
        if not self.weights or (copy.base, copy.tiles, copy.columns) != (
            self.weights.base,
            self.tiles,
            self.operand.width,
        ):
            yield "its filter's copy is made from other weights than the head's"
        if not 0 < 2 * self.group_pairs <= min(shared.dot_tiles, grid.consumers // TILE_ROWS):
            yield "its filter's sums overlap the next buffer, or some rows have no thread"
        if self.held_pairs > min(self.group_pairs, ceil(max(1, self.tiles // grid.blocks) / 2)):
            yield "its filter would hold stages that are not its first group's, or wait for ones that never come"
        operand = 2 * ceil(self.operand.width / grid.stage_columns) * grid.stage_columns
        rows = TILE_ROWS * ceil(self.tiles / grid.blocks)
        by_turns = max(operand + 4 * grid.consumers, 2 * rows)
        if operand + by_turns + 4 * (rows + 4 * grid.warps + 1) > shared.workspace_bytes:
            yield "its filter's bounds overlap the next buffer"
        if self.cuts.words < 4 * grid.blocks or self.cuts.payload != "b32+tag32":
            yield "a block could take another step's cut, or another exchange's words, for this step's"

    def describe(self, schedule: Schedule) -> Description:
        full = super().describe(schedule)
        line = (
            f"filter int8 copy_bytes={self.filter.copy_bytes(schedule.grid.lanes)} group={2 * self.group_pairs} "
            f"held={self.held_copy_stages} cuts={self.cuts.name} top_k<={self.filter.most_top_k}"
        )
        return full._replace(details=[*full.details, line])

    def code(self, name: str, grid: Grid) -> TaskCode:
        full, (output,) = super().code(name, grid), self.outputs
        formula = with_given_dot(output.formula)
        own = {
            "group_pairs": self.group_pairs,
            "held_copy_stages": self.held_copy_stages,
            "cuts": self.cuts,
            "weights": self.weights,
            "of_dot": print_formula(formula, Site.OUTPUT, width=output.value.width, deferred={}),
        }
        return full._replace(template="ops/projection/filter/task.j2", view=full.view | own)


def with_filter(head: Projection, scope: Scope) -> FilteredHead:
    grid = scope.grid
    if why := next(_obstacles(head, grid), None):
        raise ScheduleError(f"head_filter is int8, but {why}; leave out head_filter")
    assert head.weights is not None
    same = field_values(head)
    # The kth best bound is sought among one for each thread, and about half of the threads have one.
    copy = HeadFilter(head.weights.base, head.tiles, head.operand.width, most_top_k=grid.consumers // 2)
    cuts = scope.context.memory.exchange("cuts", grid.blocks * QUAD, "b32+tag32", False)
    group = min(ceil_div(head.group_tiles, 2), ceil_div(copy.pairs, _FEWEST_GROUPS * grid.blocks))
    fewest = ceil_div(max(1, head.tiles // grid.blocks), 2)  # No block that has any pairs has fewer.
    held = min(head.held_stages // head.operand.stages, group, fewest)
    return FilteredHead(**same, filter=copy, group_pairs=group, held_pairs=held, cuts=cuts)


def _obstacles(head: Projection, grid: Grid) -> Iterator[str]:
    if grid.rows > 1:
        yield f"the filter serves one token a step, and rows is {grid.rows}"
    if head.matrices != 1 or head.route or head.input_groups > 1 or not _is_monotonic(head.outputs[0].formula):
        yield "the logits are not one matrix's products with only scales and biases applied to them"
    elif head.encoding:
        yield f"the head's weights are {head.encoding}, not 16-bit"
    elif head.operand.chunks > 1:
        yield f"a block cannot hold all {head.operand.width:,} columns of the head's input at once"


def _is_monotonic(formula: Formula) -> bool:
    """Whether the result, as the card rounds it, only rises or only falls with the product, and waits for nothing.

    Division is not correctly rounded. The bounds' margin covers that, but a sum may have absorbed the margin.
    """
    follows: set[int] = set()  # The steps that depend on the product.
    summed = False
    for place, (term, arguments) in enumerate(formula.steps):
        if isinstance(term, Received | Kept | AllReduced | GatherTerm) or term.awaited or term.states:
            return False
        moving = [argument in follows for argument in arguments]
        if any(moving):
            if not isinstance(term, Infix) or all(moving) or (term.sign == "/" and (moving[1] or summed)):
                return False
            summed |= term.sign in "+-"
        if any(moving) or isinstance(term, Dot):
            follows.add(place)
    return True
