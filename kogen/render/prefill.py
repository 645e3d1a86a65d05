"""Renders the prefill kernels."""

from __future__ import annotations

from functools import cache
from itertools import accumulate

from kogen.render.abi import Field, Struct
from kogen.render.sources import Prelude, fill, in_comment, prelude_view
from kogen.render.spelling import FUNCTIONS, address, camel, choice, expert_pitch, literal, statements
from kogen.render.tasks import View, window_view
from kogen.schedule.formula import Formula, Term
from kogen.schedule.memory import expert_bytes
from kogen.schedule.phases import (
    Attend,
    Buffer,
    Choose,
    Combine,
    Heads,
    Loop,
    Phase,
    Prefill,
    Product,
    Routing,
    Sort,
    Sweeps,
    made_columns,
)
from kogen.schedule.prefill_listing import layers, work

PASS = Struct(
    "Pass",
    "The argument of every phase.",
    Field("const char* weights"),
    Field("const float* rope", "Each table as [context][pair][cos, sin]."),
    Field("char* cache"),
    Field("char* scratch"),
    Field("const int* tokens", "Those of this pass."),
    Field("int context"),
    Field("int start", "The position of the first token."),
    Field("int count"),
    Field("int member", "The layer's number within its class."),
)


@cache
def pass_struct(ranks: int) -> Struct:
    linked = (Field(f"const char* scratches[{ranks}]", "Every rank's."), Field("int rank"), Field("int region"))
    return PASS.extended(*linked) if ranks > 1 else PASS


def render_prefill(prefill: Prefill, prelude: Prelude, command: str) -> str:
    """`command` goes in the banner."""
    schedule = prefill.schedule
    tasks = (task for loop in prefill.loops for task in loop.routine.tasks)
    used = {term.op for task in tasks for formula in task.formulas for term in formula.terms}
    buffers = (prefill.carry, *prefill.sent, *(buffer for loop in prefill.loops for buffer in loop.buffers))
    sinks = any(isinstance(phase, Attend) and phase.task.sinks for phase in prefill.phases)
    return fill(
        "prefill/kernels.j2",
        command=in_comment(command),
        **prelude_view(prelude, schedule.target, "direct", schedule.ranks.count > 1),
        chunk=prefill.chunk,
        threads=prefill.threads,
        sinks=sinks,
        routed=any(phase.routing for phase in prefill.phases),
        narrow=any(isinstance(phase, Product) and phase.task.encoding for phase in prefill.phases),
        weight_type=schedule.weight_type,
        structs=(pass_struct(schedule.ranks.count),),
        ranks=schedule.ranks.count,
        functions=[function for name, function in FUNCTIONS.items() if name in used],
        buffers=[(buffer.name.upper(), buffer) for buffer in buffers],
        routines=[
            {
                "title": "prologue" if loop is prefill.loops[0] else f"layers {layers(loop)}",
                "phases": [_phase_view(phase, loop, schedule.grid.lanes, sinks) for phase in loop.phases],
            }
            for loop in prefill.loops
        ],
    )


def _constant(buffer: Buffer, delay: int = 0) -> str:
    if buffer.slots == 1:
        return buffer.name.upper()
    return f"b.slot({buffer.name.upper()}, {buffer.slots}, {buffer.slot_bytes}{f', {delay}' * bool(delay)})"


def _routing(phase: Phase) -> Routing:
    assert phase.routing is not None
    return phase.routing


def _phase_view(phase: Phase, loop: Loop, lanes: int, sinks: bool) -> View:
    """`sinks` says whether any phase has them."""
    common = {"name": phase.name, "type": camel(phase.name), "comment": work(phase)}
    match phase:
        case Sweeps():
            return {**common, **_sweeps_view(phase)}
        case Product():
            return {**common, **_product_view(phase, lanes)}
        case Choose():
            return {**common, **_routing_view(phase), **_choose_view(phase)}
        case Sort():
            return {**common, **_routing_view(phase), "kind": "sort"}
        case Heads():
            return {**common, **_heads_view(phase)}
    assert isinstance(phase, Attend)
    heads = next(other for other in loop.phases if isinstance(other, Heads) and other.task is phase.task)
    return {
        **common,
        "kind": "attention",
        "heads_type": camel(heads.name),
        **window_view(phase.task),
        "token_patches": phase.token_patches,
        "slices": phase.slices,
        "scale": literal(phase.task.scale),
        "sink": f"{address(phase.task.sinks, 'float')}[head]" if phase.task.sinks else "-INFINITE" * sinks,
        "queries": _constant(phase.queries),
        "result": _constant(phase.writes[phase.task.value]),
    }


def _at_place(formula: Formula, phase: Phase) -> tuple[list[str], list[str]]:
    """A formula on the elements of a Place named `at`."""

    def leaf(term: Term, arguments: list[str]) -> str:
        item = term.attribute
        match term.op:
            case "dot" if isinstance(phase, Combine):
                return f"sum_parts<{_routing(phase).task.chosen}>(at, {_constant(phase.parts)})"
            case "dot":
                return f"dots[{item}]"
            case "received" | "kept":
                return f"at.value({_constant(phase.reads[item])})"
            case "ranks":
                return f"at.sum_ranks<{str(item.own).lower()}>({_constant(phase.reads[item], item.delay)})"
            case "vector":
                return f"at.vector({address(item, 'float')})"
            case "expert_vector":
                return f"at.vector({address(item, 'float')} + product.expert * {expert_pitch(item)})"
            case "expert_weight":
                return f"at.weight({_constant(_routing(phase).weights)})"
            case "mixed_vector":
                vectors, routing = f"{address(item.vectors, 'float')}, {expert_pitch(item.vectors)}", _routing(phase)
                return f"mixed<{item.chosen}>(at, {vectors}, {_constant(routing.picks)}, {_constant(routing.weights)})"
            case "lookup":
                return f"at.look_up({address(item.table, 'Words')}, b.{item.ids}(at.read_row()))"
        return f"at.total({_constant(phase.reads[item])})" if item in phase.reads else f"{item.name}.at[at.token]"

    return statements(formula, leaf)


def _sweeps_view(phase: Sweeps) -> View:
    views: list[View] = []
    for sweep in () if isinstance(phase, Combine) else phase.task.sweeps:
        body, results = _at_place(sweep.formula, phase)
        body += (f"{r.name}.add(at, {result});" for r, result in zip(sweep.reductions, results, strict=False))
        call = "reduce("
        if sweep.operand and phase.operand:
            call = f"{'make_rows' if phase.task.route else 'make_operand'}({_constant(phase.operand)}, "
            body.append(f"return {results[-1]};")
        reductions = [{"name": reduction.name, "rule": camel(reduction.op)} for reduction in sweep.reductions]
        views.append({"width": sweep.width, "call": call, "reductions": reductions, "body": body})
    for output in () if phase.operand else phase.task.outputs:
        body, (result,) = _at_place(output.formula, phase)
        call = f"map({_constant(phase.writes[output.value])}, "
        views.append(
            {"width": output.value.width, "call": call, "reductions": [], "body": [*body, f"return {result};"]}
        )
    return {
        "kind": "sweeps",
        "sweeps": [{**view, "batch": batch} for view, batch in zip(views, phase.batches, strict=True)],
        "totals": [(total.name, _constant(buffer)) for total, buffer in phase.writes.items() if phase.operand],
    }


def _product_view(phase: Product, lanes: int) -> View:
    task, tiling = phase.task, phase.tiling
    assert task.weights is not None
    strips = [0, *accumulate(map(tiling.strips, task.outputs))]
    outputs, choices = [], []
    for output, first, end in zip(task.outputs, strips, strips[1:], strict=False):
        body, (result,) = ([], ["dots[0]"]) if task.mixes else _at_place(output.formula, phase)
        width, buffer = output.value.width, _constant(phase.writes[output.value])
        place = f"Place<{width}, 4>"
        if task.route:
            place = f"PickPlace<{width}, {task.route.chosen}, {str(task.mixes).lower()}>"
        body.append(f"return {result};")
        outputs.append({"first_strip": first, "width": width, "place": place, "buffer": buffer, "body": body})
        condition = f"product.strip < {end} ? " if end < strips[-1] else ""
        choices.append(f"{condition}Output{{{first}, {output.first_tile}, {made_columns(output.value)}}}")
    weights, parameters = address(task.weights, "Words"), [camel(phase.name)]
    if task.route:
        weights += f" + product.expert * ({expert_bytes(task.weights.copies[0][0], lanes)} / sizeof(Words))"
    if task.route or task.encoding:
        parameters += ["PickRows" if task.route else "TokenRows", *["CodedWeights"] * bool(task.encoding)]
    whole = all(output.value.width == tiling.strips(output) * tiling.strip_rows for output in task.outputs)
    return {
        "kind": "product",
        "columns": task.sweeps[-1].width,
        "tiles": task.tiles,
        "matrices": task.matrices,
        "tiling": tiling,
        "strips": strips[-1],
        "whole_strips": str(whole).lower(),
        "parameters": ", ".join(parameters),
        "code": camel(task.encoding or ""),
        "routing": task.route and {**_routing_view(phase), "mixes": str(task.mixes).lower()},
        "operand": _constant(phase.operand),
        "weights": weights,
        "choice": " : ".join(choices),
        "outputs": outputs,
    }


def _routing_view(phase: Phase) -> View:
    routing = _routing(phase)
    buffers = {name: _constant(getattr(routing, name)) for name in ("picks", "weights", "lists", "counts")}
    return {"experts": routing.task.experts, "chosen": routing.task.chosen, **buffers}


def _choose_view(phase: Choose) -> View:
    def leaf(term: Term, arguments: list[str]) -> str:
        match term.op:
            case "received":
                return f"router.load(b.scratch<float>({_constant(phase.reads[term.attribute])}, row))"
            case "vector":
                return f"router.load({address(term.attribute, 'float')})"
        return choice(term, arguments) or f"router.reduce<{camel(term.op)}>({arguments[0]})"

    body, (mask, shares) = statements(phase.task.formula, leaf)
    return {"kind": "choose", "body": body, "mask": mask, "shares": shares}


def _heads_view(phase: Heads) -> View:
    task = phase.task
    firsts = [0, *accumulate((task.heads, task.kv_heads, task.kv_heads))]
    return {
        "kind": "heads",
        **{size: getattr(task, size) for size in ("heads", "kv_heads", "units", "head_dim", "cache_offset")},
        "sources": [
            {"first": firsts[n], "end": firsts[n + 1], **_head_view(name, task.formulas[n], phase)}
            for n, name in enumerate(("query", "key", "value"))
        ],
    }


def _head_view(name: str, formula: Formula, phase: Heads) -> View:
    def leaf(term: Term, arguments: list[str]) -> str:
        match term.op:
            case "received":
                row = f"b.scratch<float>({_constant(phase.reads[term.attribute])}, job.row)"
                return f"head.load({row} + index * {phase.task.head_dim})"
            case "vector":
                return f"head.load({address(term.attribute, 'float')})"
            case "rope":
                return f"head.rope({arguments[0]}, head.angles({term.attribute.offset}, job.row))"
        return f"head.reduce<{camel(term.op)}>({arguments[0]})"

    body, (result,) = statements(formula, leaf)
    queries = f", {_constant(phase.queries)}" if name == "query" else ""
    halves = any(table.rope.pairs == "halves" for table in formula.attributes("rope"))
    return {
        "halves": str(halves).lower(),
        "body": [*body, f"const auto result = {result};", f"job.store_{name}(head, index, result{queries});"],
    }
