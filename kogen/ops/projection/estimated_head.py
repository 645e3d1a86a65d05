"""A drafter's head that a request alone reads in int8. templates/ops/projection/filter/estimate.j2 has the method."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from kogen.ir.clock import Clock
from kogen.ir.formula import Site, Term, terms_of
from kogen.ir.geometry import ELEMENT_BYTES, TILE_ROWS, ceil_div
from kogen.ir.head_filter import HeadFilter
from kogen.ir.library import Library
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.task import Description, SharedNeeds, TaskCode, field_values
from kogen.ir.terms import Received, VectorLoad
from kogen.ir.weight_stream import WeightStream
from kogen.ops.projection import code, cost
from kogen.ops.projection.filtered_head import with_given_dot
from kogen.ops.projection.relay import RelayedProjection
from kogen.ops.projection.relay_lowering import of_one_row
from kogen.ops.projection.sweep import Sweep
from kogen.ops.projection.task import Projection
from kogen.render.formulas import print_formula
from kogen.render.sources import macros_of

_GROUP_PAIRS, _SUM_BYTES, _GROUP_MARKS = 4, 4, 4
_LEAST_SAVED_EXCHANGES = 2  # A head that is read sooner is not worth the copy's memory and code.


@dataclass(frozen=True, kw_only=True)
class EstimatedHead(Projection):
    """As a projection, it is the full head, which serves a batch. `row_sweeps` make the operand of the `copy`."""

    copy: HeadFilter
    row_sweeps: tuple[Sweep, ...]

    @property
    def stream(self) -> WeightStream | None:
        full = super().stream
        return full and replace(full, filter=self.copy)

    def shared_memory(self, grid: Grid) -> SharedNeeds:
        full, operand = super().shared_memory(grid), self.row_sweeps[-1]
        own = operand.chunks * operand.chunk_stages * grid.stage_columns * ELEMENT_BYTES
        own += 2 * 2 * _GROUP_PAIRS * TILE_ROWS * grid.warps * _SUM_BYTES
        return full._replace(workspace_bytes=max(full.workspace_bytes, own))

    def cost(self, clock: Clock, position: int, member: int) -> None:
        if clock.rows > 1 and clock.schedule.slots > 1:
            return super().cost(clock, position, member)
        sweeps = (*self.row_sweeps[:-1], replace(self.operand, chunk_stages=self.operand.stages))
        halved = Projection(self.name, sweeps, self.weights, 1, self.outputs, self.copy.pairs, _GROUP_PAIRS, 0)
        return cost.advance(halved, clock)

    def most_marks(self, grid: Grid) -> int:
        groups = ceil_div(ceil_div(self.copy.pairs, grid.blocks) + 1, _GROUP_PAIRS)
        return super().most_marks(grid) + _GROUP_MARKS * groups + sum(sweep.chunks for sweep in self.row_sweeps)

    def faults(self, routine: Routine, schedule: Schedule) -> Iterator[str]:
        yield from super().faults(routine, schedule)
        grid, copy, operand = schedule.grid, self.copy, self.row_sweeps[-1]
        if not (schedule.draft and self is schedule.draft.routines[-1].tasks[-1]) or not _has_estimate(self):
            yield "it estimates logits, but is no drafter's head that one row's products give"
        if not self.weights or (copy.base, copy.tiles, copy.columns) != (self.weights.base, self.tiles, operand.width):
            yield "its copy is made from other weights than the head's"
        stages = ceil(operand.width / (operand.chunk_stages * grid.stage_columns)) * operand.chunk_stages
        if 2 * stages * grid.stage_columns + 128 * _GROUP_PAIRS * grid.warps > schedule.shared.workspace_bytes:
            yield "its estimates overlap the next buffer"

    def describe(self, schedule: Schedule) -> Description:
        full = super().describe(schedule)
        line = f"estimate int8 copy_bytes={self.copy.copy_bytes(schedule.grid.lanes)} when=one_request"
        return full._replace(details=[*full.details, line])

    def code(self, name: str, grid: Grid) -> TaskCode:
        full, (output,) = super().code(name, grid), self.outputs
        own = {
            "full": macros_of(full.template),
            "row_sweeps": [code.sweep_view(self, one, n, 1, set()) for n, one in enumerate(self.row_sweeps)],
            "group_pairs": _GROUP_PAIRS,
            "columns": self.operand.width,
            "of_dot": print_formula(with_given_dot(output.formula), Site.OUTPUT, width=output.value.width, deferred={}),
        }
        libraries = [*full.libraries, Library(14, "ops/projection/filter/estimate.j2")]
        return TaskCode("ops/projection/filter/estimate_task.j2", full.view | own, libraries, early=False)


@dataclass(frozen=True, kw_only=True)
class EstimatedRelayedHead(EstimatedHead, RelayedProjection):
    pass


def with_estimate(head: Projection, scope: Scope) -> Projection:
    """The head as it is, unless the copy can serve and pays."""
    context, stream = scope.context, head.stream
    if context.knobs.head_filter == "none" or not stream or not _has_estimate(head):
        return head
    saved = stream.step_bytes(scope.grid.lanes) * context.ranks.hosted / 2
    saved_ns = saved / context.target.memory.read_bytes_per_s * 1e9
    if context.knobs.head_filter == "auto" and saved_ns < _LEAST_SAVED_EXCHANGES * context.target.latency.exchange_ns:
        return head
    same = field_values(head)
    copy = HeadFilter(stream.weights.base, head.tiles, head.operand.width, most_top_k=0)
    sweeps = tuple(of_one_row(sweep, sweep.stages, scope.grid) for sweep in head.sweeps)
    kind = EstimatedRelayedHead if isinstance(head, RelayedProjection) else EstimatedHead
    return kind(**same, copy=copy, row_sweeps=sweeps)


def _has_estimate(head: Projection) -> bool:
    if head.matrices != 1 or head.route or head.input_groups > 1 or head.encoding:
        return False
    swept, finished = terms_of(sweep.formula for sweep in head.sweeps), head.outputs[0].formula.terms
    return all(isinstance(x, Received) or _suits_any_row(x) for x in swept) and all(map(_suits_any_row, finished))


def _suits_any_row(term: Term) -> bool:
    return isinstance(term, VectorLoad) or not (term.loads or term.awaited or term.kind in ("position", "ranks"))
