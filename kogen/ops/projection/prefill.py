"""Plans a projection's prefill phases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from kogen.ir.formula import Formula, Site, find_terms, terms_of
from kogen.ir.geometry import QUAD, ceil_div, round_up
from kogen.ir.prefill import LANE_COLUMNS, STEP_COLUMNS, Buffer, Buffers, PrefillPhase, Routing, SortedPicks, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.task import Output, unfit_terms
from kogen.ir.terms import AllReduced, Received
from kogen.ir.values import Value
from kogen.ops.projection.fused_sweeps import fuse_sweep, fused_reader, share_operand, work_of
from kogen.ops.projection.grouped import GroupedProduct, GroupOperands
from kogen.ops.projection.operands import bare_operand, result_of, rounded_rows, warpgroup_tiling
from kogen.ops.projection.phases import Combine, Product, Sweeps
from kogen.ops.projection.terms import Reduction, Trailing
from kogen.ops.projection.tiling import ExpertSplit, choose_tiling
from kogen.ops.projection.warpgroup_phases import Gather, WarpgroupProduct
from kogen.ops.projection.warpgroup_tiling import UNIT_ROWS, Persistent, WarpgroupTiling
from kogen.target.isa import MMA_COLUMNS, MMA_ROWS

if TYPE_CHECKING:
    from kogen.ops.projection.task import Projection

_MAX_BATCH = 4
_EPILOGUE_BATCHES = (8, 4, 2, 1)
_EPILOGUE_SPARE_REGISTERS = 32


def obstacles(task: Projection) -> Iterator[str]:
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
    grouped = task.input_groups > 1 and not warpgroup_tiling(task, scope)
    yield from (_mixture if task.mixes else _grouped if grouped else _plain)(task, name, early, scope)
    yield from (kind.phase(task, name, inputs, scope) for kind, inputs in trailing.items())


def _writes(task: Projection, early: Buffers, scope: PrefillScope, panels: bool = True) -> Buffers:
    """`early` has the buffers of outputs that a later phase finishes. With `panels`, this one can store those."""

    def buffer(value: Value) -> Buffer:
        if not panels or value in early:
            return scope.buffer_of(value)
        return rounded_rows(value, scope) or result_of(value, scope)

    return {**{value: buffer(value) for value in task.values}, **early}


def _plain(task: Projection, name: str, early: Buffers, scope: PrefillScope) -> Iterator[PrefillPhase]:
    swept = [(sweep.formula, sweep.columns) for sweep in task.sweeps]
    swept += [(output.formula, output.value.width) for output in task.outputs if not task.matrices]
    formulas, batches = [formula for formula, _ in swept], tuple(_batch(*pair, scope) for pair in swept)
    reads, split, routing = scope.reads(formulas), _sweep_split(scope), _routing_of(formulas, scope)
    if not task.matrices:
        name, writes = scope.names.new(name), _writes(task, early, scope)
        if len(swept) == 1:
            turns = ceil_div(task.values[0].width, batches[0] * LANE_COLUMNS * scope.lanes)
            split = Split(split.tokens, min(turns, scope.warps))
        yield Sweeps(name, split, reads, writes, task, None, batches, routing=routing)
        return
    formulas, tiling = [output.formula for output in task.outputs], warpgroup_tiling(task, scope)
    totals: Buffers = {}
    if (value := bare_operand(task)) and scope.buffer_of(value).panels:
        operand = scope.buffer_of(value)
    elif tiling and work_of(task) in scope.operands:
        operand, totals = scope.operands[work_of(task)]
    else:
        reader = fused_reader(scope.routine.tasks[-1], scope) if tiling else None
        fused = reader is not None and work_of(reader) == work_of(task)
        operand, totals = share_operand(task, name, scope, fused) if tiling else _operand(task, name, scope)
        own = scope.names.new(f"{name}_sweeps")
        yield Sweeps(own, split, reads, totals, task, operand, batches, routing=routing, first_layer_only=fused)
    reads = {**scope.reads(formulas), **totals}
    if tiling and task.route:
        gather, (hidden,) = _gather(task, name, operand, tiling, scope), task.values
        scope.give(hidden, scope.panels(scope.name_of(hidden), hidden.width, gather.to.rows))
        operand = gather.to
        yield gather
    yield _product(task, name, reads, _writes(task, early, scope, bool(tiling) and not task.route), operand, scope)


def _operand(task: Projection, name: str, scope: PrefillScope) -> tuple[Buffer, Buffers]:
    """Of a portable product, with the totals that its outputs need."""
    tiling = choose_tiling(task.name, task.matrices, task.encoding, scope, routed=bool(task.route))
    pitch, rows = round_up(task.operand.width, STEP_COLUMNS), round_up(scope.chunk, tiling.tokens)
    operand = scope.buffer(f"{name}_operand", pitch, scope.schedule.weight_type, rows)
    needed = find_terms([output.formula for output in task.outputs], Reduction)
    return operand, {term: scope.buffer(f"{name}_{term.name}", 1, "f32") for term in needed}


def _gather(task: Projection, name: str, operand: Buffer, tiling: WarpgroupTiling, scope: PrefillScope) -> Gather:
    """Its buffers do for the worst routing, which pads every expert's last unit of rows and its last tile."""
    assert task.route is not None
    split = ExpertSplit(UNIT_ROWS, experts=task.route.experts, chosen=task.route.chosen)
    picks = scope.chunk * split.chosen
    used = min(split.experts, picks)
    rows, tiles = round_up(picks + used * (UNIT_ROWS - 1), UNIT_ROWS), used + picks // tiling.tokens
    order = scope.buffer(f"{name}_order", 1, "i32", rows)
    table = scope.buffer(f"{name}_tiles", QUAD, "i32", max(1 + tiles, scope.chunk))
    scope.sorted_picks = by_expert = SortedPicks(order, table, tiling.tokens)
    to = scope.panels(f"{name}_sorted", task.operand.width, rows)
    return Gather(scope.names.new(f"{name}_gather"), split, {}, {}, task, operand, to, by_expert, routing=scope.routing)


def _grouped(task: Projection, name: str, early: Buffers, scope: PrefillScope) -> Iterator[PrefillPhase]:
    """Its input is always stored. Any other sweeps are for its output's formula."""
    (*others, sweep), (output,), groups = task.sweeps, task.outputs, task.input_groups
    totals: Buffers = {term: scope.buffer(f"{name}_{term.name}", 1, "f32") for term in output.formula.find(Reduction)}
    if others:
        reads = scope.reads([one.formula for one in others])
        batches = tuple(_batch(one.formula, one.width, scope) for one in others)
        yield Sweeps(scope.names.new(f"{name}_sweeps"), _sweep_split(scope), reads, totals, task, None, batches)
    width, (source,) = output.value.width // groups, sweep.formula.find(Received)
    tiling = choose_tiling(task.name, task.matrices, task.encoding, scope, routed=False, width=width)
    pitch, rows = round_up(sweep.width, STEP_COLUMNS), groups * round_up(scope.chunk, tiling.tokens)
    operands = scope.buffer(f"{name}_operands", pitch, scope.schedule.weight_type, rows)
    split, batch = Split(_sweep_split(scope).tokens, groups), _batch(sweep.formula, sweep.width, scope)
    reads, own = scope.reads([sweep.formula]), scope.names.new(f"{name}_groups")
    yield GroupOperands(own, split, reads, {}, task, source.value, sweep.width, operands, batch)
    split, own = Split(tiling.tokens, groups * ceil_div(width, tiling.strip_rows)), scope.names.new(f"{name}_product")
    reads, writes = {**scope.reads([output.formula]), **totals}, {**scope.buffers_of(task.values), **early}
    yield GroupedProduct(own, split, reads, writes, task, operands, tiling)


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
) -> PrefillPhase:
    name, route = scope.names.new(f"{name}_product"), task.route
    routing = scope.routing if route else _routing_of([output.formula for output in task.outputs], scope)
    if operand.panels and (own := warpgroup_tiling(task, scope)):
        sms, by_expert = scope.target.compute.sms, scope.sorted_picks if route else None
        tokens, rows = (1, route.chosen) if route else (own.token_step, 1)
        blocks = Persistent(tokens, sum(map(own.strips, task.outputs)), rows=rows, most=sms)
        batches = tuple(_epilogue_batch(task, output.formula, own, scope) for output in task.outputs)
        fused = fuse_sweep(task, scope)
        return WarpgroupProduct(
            name, blocks, reads, writes, task, operand, own, by_expert, sms, batches, fused, routing=routing
        )
    tiling = choose_tiling(task.name, task.matrices, task.encoding, scope, routed=bool(route))
    split = Split(tiling.tokens, groups=sum(map(tiling.strips, task.outputs)))
    if route:
        split = ExpertSplit(split.tokens, split.groups, experts=route.experts, chosen=route.chosen)
    return Product(name, split, reads, writes, task, operand, tiling, routing=routing)


def _epilogue_batch(task: Projection, formula: Formula, tiling: WarpgroupTiling, scope: PrefillScope) -> int:
    """The tokens whose sums and loads fit in the registers of an epilogue warp together."""
    quads = task.matrices + (0 if task.mixes else _loads(formula, scope))
    room = (tiling.epilogue_registers - _EPILOGUE_SPARE_REGISTERS) // (QUAD * quads)
    return next(batch for batch in _EPILOGUE_BATCHES if batch <= max(room, 1))


def _loads(formula: Formula, scope: PrefillScope) -> int:
    return sum(term.loads for term in formula.terms) + scope.schedule.ranks.count * len(formula.find(AllReduced))


def _sweep_split(scope: PrefillScope) -> Split:
    return Split(scope.warps * MMA_ROWS * MMA_COLUMNS // (LANE_COLUMNS * scope.lanes))


def _routing_of(formulas: Sequence[Formula], scope: PrefillScope) -> Routing | None:
    return scope.routing if any(term.reads_route for term in terms_of(formulas)) else None


def _batch(formula: Formula, width: int, scope: PrefillScope, parts: int = 0) -> int:
    """The pieces of a row whose loads fit in a thread's registers together."""
    loads = parts + _loads(formula, scope)
    room = scope.held_registers // (2 * scope.mma_registers * max(1, loads))
    return max(1, min(room, _MAX_BATCH, ceil_div(width, LANE_COLUMNS * scope.lanes)))
