"""The finished values that the task templates lay out."""

from __future__ import annotations

from functools import partial
from typing import Any

from kogen.render import gathers
from kogen.render.spelling import (
    address,
    camel,
    channel,
    choice,
    exchange_constant,
    expert_pitch,
    literal,
    rank_sum,
    row_start,
    statements,
    stores,
)
from kogen.schedule.formula import Formula, Term
from kogen.schedule.listing import equations
from kogen.schedule.tasks import Attention, Output, Projection, Route, Sweep
from kogen.schedule.values import Gather

View = dict[str, Any]
LONGEST_WINDOW = 1 << 30


def projection_view(task: Projection, name: str, rows: int) -> View:
    loaded: set[object] = set()
    return {
        "kind": "projection",
        "name": name,
        "comment": equations(task),
        "tiles": task.tiles,
        "group_tiles": task.group_tiles,
        "part_tiles": task.tiles // task.sweeps[-1].groups if task.sweeps and task.sweeps[-1].groups > 1 else 0,
        "matrices": task.matrices,
        "held_stages": task.held_stages,
        "counted": next((channel(value) for value in task.values if value.exchange and value.exchange.arrivals), ""),
        "code": camel(task.encoding or ""),
        "slots": task.route and not task.mixes,
        "mixture": _mixture(task) if task.mixes else "",
        "sweeps": [_sweep_view(task, n, rows, loaded) for n in range(len(task.sweeps) - task.mixes)],
        "outputs": [_output_view(task, output) for output in task.outputs],
    }


def _sweep_type(task: Projection, sweep: Sweep, *poll_rows: int) -> str:
    wide = f"Sweep<{', '.join(map(str, (sweep.width, sweep.chunk_stages, *poll_rows)))}>"
    return f"NarrowSweep<{camel(task.encoding)}, {wide}>" if task.encoding and sweep.operand else wide


def _mixture(task: Projection) -> str:
    sweep = task.sweeps[-1]
    (operand,) = sweep.formula.attributes("received")
    sizes = f"{_sweep_type(task, sweep)}, {sweep.together}, {operand.slots}"
    return f"Mixture<{sizes}> mixture{{b, {channel(operand)}, streamed_experts(b)}}"


def route_view(task: Route, name: str) -> View:
    def leaf(term: Term, arguments: list[str]) -> str:
        return choice(term, arguments) or head_leaf("router", term, arguments)

    loads, awaited = head_loads("router", task.formula, "0")
    shared, (mask, weights) = statements(task.formula, leaf)
    body = [*loads, f"await_heads(b, {', '.join(awaited)});", *shared, f"const auto mask = {mask};"]
    body += ["router.pick(picked, mask);"] * (not task.early)
    body += [f"router.weigh(b.shared.routing.weights + own * kMostChosen, picked, mask * ({weights}));"]
    body += [f"trace_route<{task.chosen}>(b, {task.value.trace}, own);"]
    early = [f"router.pick(picked, {choice(task.formula.terms[task.formula.results[0]], [])});"] if task.early else []
    sizes = {"experts": task.experts, "chosen": task.chosen}
    return {"kind": "route", "name": name, "comment": equations(task), **sizes, "early": early, "body": body}


def _sweep_view(task: Projection, number: int, rows: int, loaded: set[object]) -> View:
    """`loaded` has what earlier sweeps left in registers, where they could hold all of it."""
    sweep = task.sweeps[number]
    name, chunked, in_turns = f"sweep{number}", sweep.chunks > 1, sweep.poll_rows < rows

    def fresh(op: str, in_parts: bool) -> list[Any]:
        wanted = [item for item in sweep.formula.attributes(op) if in_parts or item not in loaded]
        loaded.update(() if in_parts else wanted)
        return wanted

    # Vectors are asked for first, so that they travel during the wait.
    loads = [f"const auto w_{v.name} = {name}.load({address(v, 'float')});" for v in fresh("vector", chunked)]
    received = fresh("received", chunked or in_turns or sweep.groups > 1)
    if received and number == 0:
        loads.append("pause_since(began);")
    polls = [f"const auto x_{v.name} = {name}.receive({channel(v)}{', top' * in_turns});" for v in received]
    if sweep.groups > 1:
        (whole,), top = received, "top" if in_turns else "0"
        part = f"{name}.receive<{whole.width}>({channel(whole)}, {top}, part * {sweep.width})"
        polls = [f"const auto x_{whole.name} = {part};"]

    def leaf(term: Term, arguments: list[str]) -> str:
        item = term.attribute
        if term.op == "lookup":
            return f"{name}.look_up({address(item.table, 'u16')}, b.{item.ids}(row), stage)"
        forms = {"received": "x_{}.at(row, stage)", "vector": "w_{}.at[stage]", "reduction": "{}.at[row]"}
        return forms[term.op].format(item.name)

    body, results = statements(sweep.formula, leaf)
    for reduction, result in zip(sweep.reductions, results, strict=False):
        body.append(f"{name}.accumulate<{camel(reduction.op)}>({reduction.name}.at[row], stage, {result});")
    if sweep.operand:
        body.append(f"{name}.store_operand(row, stage, {results[-1]});")
    return {
        "name": name,
        "type": camel(name),
        "spelling": _sweep_type(task, sweep, *[sweep.poll_rows] * in_turns),
        "in_turns": in_turns,
        "skips_rows": rows > 1,
        "chunked": chunked,
        "in_loop": sweep.operand and (chunked or sweep.groups > 1),
        "operand": sweep.operand,
        "reductions": [{"name": reduction.name, "rule": camel(reduction.op)} for reduction in sweep.reductions],
        "loads": loads,
        "polls": polls,
        "body": body,
    }


def _output_view(task: Projection, output: Output) -> View:
    deferred = task.sweeps[-1].reductions if task.matrices else ()

    def leaf(term: Term, arguments: list[str]) -> str:
        item = term.attribute
        if isinstance(item, Gather):
            return gathers.gathered(item, output.formula)
        match term.op:
            case "dot":
                return f"element.dot(scratch, kMatrices, {item})"
            case "kept":
                return f"element.kept(b, {item.kept}, mine, column)"
            case "received":
                return f"receive_one(b, {channel(item)}, {row_start(item)} + column)"
            case "ranks":
                return rank_sum(item)
            case "vector":
                return f"{address(item, 'float')}[column]"
            case "expert_vector":
                return f"{address(item, 'float')}[own.expert * {expert_pitch(item)} + column]"
            case "expert_weight":
                return "own.weight(b, row)"
            case "mixed_vector":
                first, pitch = address(item.vectors, "float"), expert_pitch(item.vectors)
                return f"mixed<{item.chosen}>(b, {first} + column, {pitch}, row)"
            case "lookup":
                return f"look_up<{output.value.width}>({address(item.table, 'u16')}, b.{item.ids}(row), column)"
        return (
            f"{item.name}.total(scratch, {deferred.index(item)}, row)" if item in deferred else f"{item.name}.pick(row)"
        )

    body, (result,) = statements(output.formula, leaf)
    body = [*gathers.polls(output.formula), *body, f"const float result = {result};", *stores(output.value)]
    return {"first_tile": output.first_tile, "width": output.value.width, "body": body}


def window_view(task: Attention) -> View:
    windows = [min(window or LONGEST_WINDOW, LONGEST_WINDOW) for window in task.windows]
    return {"window": min(task.window or 0, LONGEST_WINDOW), "windows": windows}


def attention_view(task: Attention, name: str, sinks: bool) -> View:
    """`sinks` says whether any task of the kernel has them."""
    sizes = ("heads", "kv_heads", "head_dim", "units", "units_per_l2", "unit_heads", "splits", "slices", "run_tokens")
    query, key, value = task.formulas
    return {
        "kind": "attention",
        "name": name,
        "comment": equations(task),
        **{size: getattr(task, size) for size in sizes},
        "cache_offset": task.cache_offset,
        **window_view(task),
        "scale": literal(task.scale),
        "sink": f"{address(task.sinks, 'float')}[head]" if task.sinks else "-INFINITE" * sinks,
        "makers": [_maker_view({"query": query}), _maker_view({"key": key, "value": value})],
        "store": stores(task.value),
        "partials": f"wide_channel(b, {exchange_constant(task.partials)}, b.uses)" if task.partials else "{}",
    }


def _maker_view(heads: dict[str, Formula]) -> View:
    """One warp makes these heads, after one wait for all that they need."""
    loads, awaited, ends = [], [], []
    for name, formula in heads.items():
        own, expected = head_loads(name, formula, "index * kDim")
        shared, (result,) = statements(formula, partial(head_leaf, name), f"{name}_")
        loads += [f"const {head_type('kDim', formula)} {name}{{b}};", *own]
        awaited += expected
        ends += [*shared, f"{name}.store_{name}({name}_to, {result});"]
    body = [*loads, f"await_heads(b, {', '.join(awaited)});", *ends]
    return {"name": "_and_".join(heads), "heads": list(heads), "body": body}


def head_type(width: str, formula: Formula) -> str:
    halves = any(table.rope.pairs == "halves" for table in formula.attributes("rope"))
    return f"Head<{width}, {str(halves).lower()}>"


def head_loads(name: str, formula: Formula, first: str) -> tuple[list[str], list[str]]:
    """What the Head called `name` asks for before its wait, and what it awaits, from element `first` of a row on."""
    loads = [
        f"const auto {name}_w_{v.name} = {name}.load({address(v, 'float')});" for v in formula.attributes("vector")
    ]
    for table in formula.attributes("rope"):
        turned = f"<{table.head_dim}>" * bool(table.rope.last)
        loads.append(f"const auto {name}_angles{table.offset} = {name}.angles{turned}({table.offset}, row);")
    received = formula.attributes("received")
    loads += (f"auto {name}_x_{v.name} = {name}.expect({channel(v)}, {row_start(v)} + {first});" for v in received)
    return loads, [f"{name}_x_{value.name}" for value in received]


def head_leaf(name: str, term: Term, arguments: list[str]) -> str:
    match term.op:
        case "received":
            return f"{name}_x_{term.attribute.name}.values()"
        case "vector":
            return f"{name}_w_{term.attribute.name}"
        case "rope":
            return f"{name}.rope({arguments[0]}, {name}_angles{term.attribute.offset})"
    return f"{name}.reduce<{camel(term.op)}>({arguments[0]})"
