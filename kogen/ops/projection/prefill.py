"""Plans a projection's prefill phases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from kogen.ir.formula import Formula, Site, find_terms, terms_of
from kogen.ir.geometry import ceil_div, round_up
from kogen.ir.prefill import LANE_COLUMNS, STEP_COLUMNS, Buffer, Buffers, PrefillPhase, Routing, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.task import Output, unfit_terms
from kogen.ir.terms import AllReduced, Received
from kogen.ops.projection.phases import Combine, Product, Sweeps
from kogen.ops.projection.terms import Reduction, Trailing
from kogen.ops.projection.tiling import ExpertSplit, choose_tiling
from kogen.target.isa import MMA_COLUMNS, MMA_ROWS

if TYPE_CHECKING:
    from kogen.ops.projection.task import Projection

_MAX_BATCH = 4


def obstacles(task: Projection) -> Iterator[str]:
    if task.input_groups > 1:
        yield "a grouped projection"
    yield from unfit_terms(task.formulas, Site.PREFILL_ROW)
    matrices = (matrix for part in task.weights.copies[0] for matrix in part) if task.weights else ()
    if any(matrix.columns != task.operand.width for matrix in matrices):
        yield "a matrix for a part of its input"
    if task.mixes and [type(step.term) for sweep in task.sweeps for step in sweep.formula.steps] != [Received]:
        yield "work on whole rows between an expert's two products"


def phases(task: Projection, name: str, scope: PrefillScope) -> Iterator[PrefillPhase]:
    trailing: dict[type[Trailing], list[tuple[Output, Buffer]]] = {}
    for output in task.outputs:
        for term in (term for term in output.formula.terms if isinstance(term, Trailing)):
            wish, pitch = f"{name}_{output.value.name}_input", round_up(output.value.width, LANE_COLUMNS)
            trailing.setdefault(type(term), []).append((output, scope.buffer(wish, pitch, "f32")))
    early: Buffers = {output.value: buffer for inputs in trailing.values() for output, buffer in inputs}
    yield from (_mixture if task.mixes else _plain)(task, name, early, scope)
    yield from (kind.phase(task, name, inputs, scope) for kind, inputs in trailing.items())


def _writes(task: Projection, early: Buffers, scope: PrefillScope) -> Buffers:
    """`early` has the buffers of the outputs that a later phase finishes."""
    return {**scope.buffers_of(task.values), **early}


def _plain(task: Projection, name: str, early: Buffers, scope: PrefillScope) -> Iterator[PrefillPhase]:
    swept = [(sweep.formula, sweep.width) for sweep in task.sweeps]
    swept += [(output.formula, output.value.width) for output in task.outputs if not task.matrices]
    formulas, batches = [formula for formula, _ in swept], tuple(_batch(*pair, scope) for pair in swept)
    reads, split, routing = scope.reads(formulas), _sweep_split(scope), _routing_of(formulas, scope)
    if not task.matrices:
        name, writes = scope.names.new(name), _writes(task, early, scope)
        yield Sweeps(name, split, reads, writes, task, None, batches, routing=routing)
        return
    tiling = choose_tiling(task.name, task.matrices, task.encoding, scope, routed=bool(task.route))
    formulas = [output.formula for output in task.outputs]
    pitch, rows = round_up(task.operand.width, STEP_COLUMNS), round_up(scope.chunk, tiling.tokens)
    operand = scope.buffer(f"{name}_operand", pitch, scope.schedule.weight_type, rows)
    totals: Buffers = {term: scope.buffer(f"{name}_{term.name}", 1, "f32") for term in find_terms(formulas, Reduction)}
    yield Sweeps(scope.names.new(f"{name}_sweeps"), split, reads, totals, task, operand, batches, routing=routing)
    yield _product(task, name, {**scope.reads(formulas), **totals}, _writes(task, early, scope), operand, scope)


def _mixture(task: Projection, name: str, early: Buffers, scope: PrefillScope) -> Iterator[PrefillPhase]:
    """Its operand needs no sweep: the experts' first product has left it in 16 bits."""
    (hidden,), (output,) = task.operand.formula.find(Received), task.outputs
    value, chosen = output.value, hidden.value.choices
    parts = scope.buffer(f"{name}_parts", round_up(value.width, LANE_COLUMNS), "f32", scope.chunk * chosen)
    yield _product(task, name, {}, {value: parts}, scope.buffer_of(hidden.value), scope)
    name, batch = scope.names.new(f"{name}_combine"), _batch(output.formula, value.width, scope, chosen)
    reads, writes = scope.reads([output.formula]), _writes(task, early, scope)
    yield Combine(name, _sweep_split(scope), reads, writes, task, parts, batch, routing=scope.routing)


def _product(
    task: Projection, name: str, reads: Buffers, writes: Buffers, operand: Buffer, scope: PrefillScope
) -> Product:
    tiling = choose_tiling(task.name, task.matrices, task.encoding, scope, routed=bool(task.route))
    split = Split(tiling.tokens, groups=sum(map(tiling.strips, task.outputs)))
    routing = _routing_of([output.formula for output in task.outputs], scope)
    if task.route:
        split = ExpertSplit(split.tokens, split.groups, experts=task.route.experts, chosen=task.route.chosen)
        routing = scope.routing
    return Product(scope.names.new(f"{name}_product"), split, reads, writes, task, operand, tiling, routing=routing)


def _sweep_split(scope: PrefillScope) -> Split:
    return Split(scope.warps * MMA_ROWS * MMA_COLUMNS // (LANE_COLUMNS * scope.lanes))


def _routing_of(formulas: Sequence[Formula], scope: PrefillScope) -> Routing | None:
    return scope.routing if any(term.reads_route for term in terms_of(formulas)) else None


def _batch(formula: Formula, width: int, scope: PrefillScope, parts: int = 0) -> int:
    """The pieces of a row whose loads fit in a thread's registers together."""
    from_ranks = scope.schedule.ranks.count * len(formula.find(AllReduced))
    loads = parts + sum(term.loads for term in formula.terms) + from_ranks
    room = scope.held_registers // (2 * scope.mma_registers * max(1, loads))
    return max(1, min(room, _MAX_BATCH, ceil_div(width, LANE_COLUMNS * scope.lanes)))
