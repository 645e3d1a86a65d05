"""Turns a region's fused tasks into scheduled ones: formulas, sweeps, tiles and the placement of each value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from kogen.dsl.graph import GATHERS, REDUCTIONS, Latent, Node, Weight, ordered
from kogen.errors import ScheduleError
from kogen.schedule.classes import RegionClass
from kogen.schedule.formula import Formula, FormulaBuilder, Term
from kogen.schedule.fusion import OWNED, Cut
from kogen.schedule.geometry import (
    ELEMENT_BYTES,
    LATENT_SPAN,
    MAX_ROWS,
    QUAD,
    TALLY_BINS,
    TALLY_ROUNDS,
    TILE_ROWS,
    ceil_div,
    page_bytes,
    round_up,
)
from kogen.schedule.knobs import Knobs
from kogen.schedule.memory import DeviceMemory, Names
from kogen.schedule.placement import count_scorers, run_tokens, slice_values, split_attention, split_latent
from kogen.schedule.program import (
    Attention,
    Exchange,
    Gather,
    Grid,
    History,
    LatentAttention,
    Link,
    Lookup,
    Mixed,
    Output,
    Packed,
    Placement,
    Projection,
    RankSum,
    Reduction,
    Route,
    Routine,
    Select,
    Sweep,
    Task,
    Value,
    unit_shape,
)

# Partial sums wait in shared memory for their epilogue. More tiles than this would only shorten the ring.
_DOT_TILE_ROWS = 16
_MIN_DOT_TILES = 4
_PROJECTION_REGISTERS = 104
_MAX_HELD_STAGES = 6
_WHOLE_TASKS = ("attention", "select", "route")


@dataclass(frozen=True)
class Context:
    grid: Grid
    placement: Placement
    operand_stages: int  # The most that shared memory should hold.
    memory: DeviceMemory
    carry: Exchange
    defer_scales: bool
    knobs: Knobs
    prefix: str  # Of the names of the model's routines and exchanges.
    links: Mapping[Node, Link]
    recall: History | None  # The result of the first model's last layer.


def kept_floats(width: int, grid: Grid) -> int:
    return grid.rows * ceil_div(ceil_div(width, TILE_ROWS), grid.blocks) * TILE_ROWS


def arrivals(width: int, grid: Grid, knobs: Knobs) -> int:
    """The blocks that count themselves when they have written their part of a projection's only output."""
    return min(grid.blocks, ceil_div(width, TILE_ROWS)) if knobs.exchange == "counter" else 0


def _loads(formula: Formula, rows: int) -> int:
    """The 16-byte loads that a thread holds for one stage."""
    return rows * len(formula.attributes("received")) + len(formula.attributes("vector"))


class Lowering:
    def __init__(self, kind: RegionClass, tasks: list[list[Cut]], context: Context, recalled: bool) -> None:
        self._kind, self._fused, self._context, self._recalled = kind, tasks, context, recalled
        self._grid, self._memory = context.grid, context.memory
        self._number = {node: index for index, node in enumerate(kind.region.nodes)}
        self._names, self._task_names = Names("carry", "result", "logits", "vote"), Names()
        self._values: dict[Node, Value] = {}
        self._route: Route | None = None
        self._gathers: dict[Node, Gather] = {}
        self._kept, self._received = self._placements()
        carry = kind.region.carry
        self._kept_floats = kept_floats((carry or kind.region.result).width, self._grid)
        if carry:
            self._values[carry] = Value("carry", carry.width, "carry_in", context.carry, 0, self._number[carry], 0)

    def routine(self) -> Routine:
        tasks = [self._task(cuts) for cuts in self._fused]
        return Routine(self._context.prefix + self._kind.name, self._kind.members, tuple(tasks))

    def _task(self, cuts: list[Cut]) -> Task:
        match (node := cuts[0].node).op:
            case "attention":
                return self._latent(node) if isinstance(node.attribute, Latent) else self._attention(node)
            case "select":
                return self._select(node)
            case "route":
                return self._routing(node)
        return self._projection(cuts)

    def _placements(self) -> tuple[set[Node], set[Node]]:
        """The values that are read from their owner's copy, and those that are read from an exchange.

        Tasks with one output split equal widths equally, so the block that needs an element is the one that made it.
        """
        stored: set[Node] = {self._kind.region.carry} if self._kind.region.carry else set()
        owned = set(stored)
        kept: set[Node] = set()
        received: set[Node] = set()
        for cuts in self._fused:
            for cut in cuts:
                wide = ("linear", *_WHOLE_TASKS, *GATHERS, *REDUCTIONS)
                near = ordered([cut.node], lambda x: x in stored or x.op in (*wide, *OWNED))  # noqa: B023 (used at once)
                whole_rows = [x for node in near if node not in stored and node.op in wide for x in node.inputs]
                received |= stored.intersection(ordered(whole_rows, stored.__contains__))
                kept |= owned.intersection(near)
                received |= (stored - owned).intersection(near)
            stored.update(cut.node for cut in cuts)
            if len(cuts) == 1 and cuts[0].node.op not in _WHOLE_TASKS:
                owned.add(cuts[0].node)
        return kept, {node for node in received if node.op != "route"}

    def _store(self, node: Node, wish: str, countable: bool = False) -> Value:
        trace = self._memory.trace(node.width * (node.slots or 1) * len(self._kind.members))
        value = Value("result", node.width, "carry_out", self._context.carry, 0, self._number[node], trace)
        if node is not self._kind.region.result:
            value = replace(value, name=self._names.new(wish), role="local", exchange=None, kept=None, slots=node.slots)
            if node in self._received:
                words = self._grid.rows * (node.slots or 1) * round_up(node.width, QUAD)
                writers = arrivals(node.width, self._grid, self._context.knobs) if countable and not node.slots else 0
                exchange = self._memory.exchange(self._global(value.name), words, "f24+tag8", True, writers)
                value = replace(value, exchange=exchange)
            if node in self._kept:
                value = replace(value, kept=self._kept_floats)
                self._kept_floats += kept_floats(node.width, self._grid)
        elif self._kind.name == "epilogue":
            value = replace(value, name="logits", role="logits", exchange=None, kept=None)
        elif self._recalled:
            value = replace(value, recall=self._context.recall)
        return replace(value, link=self._context.links.get(node))

    def _global(self, name: str) -> str:
        return self._context.prefix + (name if self._kind.name == "layer" else f"{self._kind.name}_{name}")

    def _pack(self, name: str, parts: Sequence[Sequence[Node]]) -> Packed:
        copies = range(len(self._kind.members))
        weights = self._kind.weights
        return self._memory.pack(
            name, tuple(tuple(tuple(weights[x][n] for x in part) for part in parts) for n in copies)
        )

    def _builder(self, reductions: dict[Node, Reduction], epilogue: bool = False) -> FormulaBuilder:
        def leaf(node: Node) -> Term | None:
            if node in self._values:
                value = self._values[node]
                return Term("kept" if epilogue and value.kept is not None else "received", attribute=value)
            if node.op == "heads":
                return leaf(node.inputs[0])
            if node in reductions:
                return Term("reduction", attribute=reductions[node])
            if node.op == "lane_sum":
                found = node.attribute
                link = self._context.links[found.source]
                return Term("ranks", attribute=RankSum(link, node.width, found.delay, found.own))
            if node.op == "vector":
                packed = self._pack(node.attribute.label, [[node]])
                if node.inputs and not node.slots:
                    return Term("mixed_vector", attribute=Mixed(packed, node.inputs[0].width // 2))
                return Term("expert_vector" if node.slots else "vector", attribute=packed)
            if node.op == "scalar":
                return Term(node.op, attribute=self._pack(node.attribute.label, [[node]]))
            if node.op in GATHERS:
                return Term(node.op, attribute=self._gather(node))
            if node.op == "expert_weight":
                return Term(node.op)
            if node.op in ("embedding", "hashed"):
                ids = node.inputs[0].op == "tokens"
                table = self._pack(node.attribute.label, [[node]])
                op = "lookup" if node.op == "embedding" else node.op
                return Term(op, attribute=Lookup("tokens" if ids else "positions", table))
            return None

        return FormulaBuilder(leaf)

    def _gather(self, node: Node) -> Gather:
        if node not in self._gathers:
            gather = Gather(node.width, tuple(self._values[source] for source in node.inputs), node.attribute)
            if node.op == "pool":  # A value and its gate share a word.
                history = self._history(2 * ELEMENT_BYTES * node.inputs[0].width)
                gather = replace(gather, settings=self._pack(node.attribute.label, [[node]]), history=history)
            self._gathers[node] = replace(gather, history=self._context.recall) if node.op == "recalled" else gather
        return self._gathers[node]

    def _history(self, row_bytes: int, every: int = 1) -> History:
        return self._memory.history(len(self._kind.members), row_bytes, every)

    def _cone(self, roots: Sequence[Node]) -> list[Node]:
        nodes = ordered(roots, lambda node: node in self._values or node.op in OWNED)
        return [node for node in nodes if node not in self._values]

    def _projection(self, cuts: list[Cut]) -> Projection:
        matrices = len(cuts[0].linears)
        operand, scale = self._factor(cuts[0].linears[0].inputs[0]) if matrices else (None, None)
        roots = [node for node in (operand, scale, *(cut.node for cut in cuts)) if node]
        found = [node for node in self._cone(roots) if node.op in REDUCTIONS]
        reductions = {node: Reduction(f"{node.op}{number}", node.op) for number, node in enumerate(found)}
        groups = cuts[0].linears[0].groups if matrices else 1
        sweeps = self._sweeps(operand, reductions, groups)

        formulas, tiles, firsts = [], 0, []
        for cut in cuts:
            builder = self._builder(reductions, epilogue=True)
            for number, linear in enumerate(cut.linears):
                dot = builder.term(Term("dot", attribute=number))
                builder.bind(linear, builder.term(Term("mul", (dot, builder.add(scale)))) if scale else dot)
            formulas.append(builder.finish([cut.node]))
            firsts.append(tiles)
            tiles += ceil_div(cut.node.width, TILE_ROWS)
        labels = [self._label(cut, short=len(cuts) * matrices > 1) for cut in cuts]
        values = [self._store(cut.node, label, len(cuts) == 1) for cut, label in zip(cuts, labels, strict=True)]
        self._values.update(zip((cut.node for cut in cuts), values, strict=True))

        name = self._task_names.new("_".join(dict.fromkeys(labels)))
        shared = tiles * (cuts[0].node.slots or 1)
        group = min(ceil_div(shared, self._grid.blocks), self._grid.consumers // (TILE_ROWS * self._grid.rows))
        if matrices:
            group = min(group, max(1, max(_DOT_TILE_ROWS // self._grid.rows, _MIN_DOT_TILES) // matrices))
        if groups > 1 and sweeps[-1].chunks > 1:  # The stream's order would have to follow the groups' edges.
            group = 1
        weights = self._pack(name, [cut.linears for cut in cuts]) if matrices else None
        outputs = tuple(map(Output, values, firsts, formulas))
        first_tiles = (
            1 if groups > 1 else min(group, max(1, tiles // self._grid.blocks))
        )  # No block that has any has fewer.
        held = min(first_tiles * matrices * sweeps[-1].chunk_stages, self._room_for_stages(sweeps)) if matrices else 0
        route = self._route if weights and weights.first.experts else None
        if route or (weights and weights.first.encoding):
            held = 0
        return Projection(name, sweeps, weights, matrices, outputs, tiles, group, held, route)

    def _routing(self, node: Node) -> Route:
        experts, formula = node.inputs[0].width, self._builder({}).finish(node.inputs)
        for source in ordered(node.inputs, self._values.__contains__):
            if source.width not in (0, experts) or source.op == "embedding":
                raise ScheduleError(
                    f"{source.where}: scores and weights of {experts} experts come from vectors of that width, which "
                    "projections or weights give"
                )
        self._values[node] = self._store(node, "route")
        self._route = Route(self._task_names.new("route"), experts, node.width // 2, formula, self._values[node])
        return self._route

    def _room_for_stages(self, sweeps: Sequence[Sweep]) -> int:
        """In the registers that the task's polls and vectors leave."""
        if self._context.knobs.held_stages is not None:
            return self._context.knobs.held_stages
        loads = sum(sweep.chunk_stages * _loads(sweep.formula, sweep.poll_rows) for sweep in sweeps)
        spare = self._grid.registers - _PROJECTION_REGISTERS - 2 * self._grid.rows - QUAD * loads
        if self._grid.rows == 1 and sweeps[-1].chunks > 1 and sweeps[-1].reductions:
            spare //= 2  # They stay through the loop over chunks, beside all that the compiler moves out of it.
        return max(0, min(spare // (QUAD * QUAD), _MAX_HELD_STAGES))

    def _label(self, cut: Cut, short: bool) -> str:
        if self._kind.name == "epilogue" and cut.node is self._kind.region.result:
            return "head"
        if cut.node.op in ("sinkhorn", "pool"):
            return cut.node.op
        named = cut.linears or [node for node in self._cone([cut.node]) if isinstance(node.attribute, Weight)][:1]
        own = (node.attribute.label.removesuffix("_proj" if short else "") for node in named)
        sums = (node.attribute.source for node in self._cone([cut.node]) if node.op == "lane_sum" and not cut.linears)
        summed = (f"sum_{self._context.links[source].name.removeprefix(self._context.prefix)}" for source in sums)
        return next(summed, "") or "_".join(dict.fromkeys(own)) or "map"

    def _factor(self, node: Node) -> tuple[Node, Node | None]:
        """Split a product into a vector and one number a row, since W (s v) = s (W v).

        A norm's 1/rms then needs no pass of its own before the matrix.
        """
        if not self._context.defer_scales or node in self._values or node.op != "mul":
            return node, None
        factors = [self._factor(x) if x.width else (None, x) for x in node.inputs]
        vectors = [vector for vector, _ in factors if vector]
        scales = [scale for _, scale in factors if scale]
        if not scales:
            return node, None

        def multiply(a: Node, b: Node) -> Node:
            return Node("mul", (a, b), a.width, where=node.where)

        return reduce(multiply, vectors), reduce(multiply, scales)

    def _sweeps(self, operand: Node | None, reductions: dict[Node, Reduction], groups: int) -> tuple[Sweep, ...]:
        """Reductions go in the earliest pass that can take them, or with the operand if only the epilogue waits."""
        needs = {node: [x for x in self._cone(node.inputs) if x in reductions] for node in reductions}
        awaited = {x for needed in needs.values() for x in needed} | set(self._cone([operand] if operand else []))
        last = [
            node
            for node in reductions
            if operand
            and node not in awaited
            and node.inputs[0].width == operand.width
            and not operand.slots
            and groups == 1
        ]
        level: dict[Node, int] = {}
        passes: dict[tuple[int, int], list[Node]] = {}
        for node in reductions:
            level[node] = max((level[x] + 1 for x in needs[node]), default=0)
            if node not in last:
                passes.setdefault((level[node], node.inputs[0].width), []).append(node)

        def sweep(nodes: list[Node], operands: list[Node]) -> Sweep:
            roots = [*(node.inputs[0] for node in nodes), *operands]
            formula = self._builder(reductions).finish(roots)
            parts = groups if operands else 1
            stages = ceil_div(roots[0].width // parts, self._grid.stage_columns)
            room = self._grid.batch_loads
            slots = roots[0].slots  # Then all rows are polled at once, for as many experts as there is room for.
            most = max(1, room // max(1, _loads(formula, self._grid.rows if slots else 1)))
            length = ceil_div(stages, ceil_div(stages, min(most, self._context.operand_stages) if operands else most))
            fitting = max(n for n in range(1, self._grid.rows + 1) if n == 1 or length * _loads(formula, n) <= room)
            rows = ceil_div(self._grid.rows, ceil_div(self._grid.rows, fitting))
            found = tuple(reductions[node] for node in nodes)
            if slots:
                together = min(most, self._context.operand_stages) // stages or 1
                together = ceil_div(self._grid.rows * slots, ceil_div(self._grid.rows * slots, together))
                return Sweep(roots[0].width, stages, length, found, True, formula, self._grid.rows, together)
            return Sweep(roots[0].width // parts, stages, length, found, bool(operands), formula, rows, groups=parts)

        return (*(sweep(passes[key], []) for key in sorted(passes)), *([sweep(last, [operand])] if operand else []))

    def _attention(self, node: Node) -> Attention:
        query, key = node.inputs[:2]
        formulas = tuple(self._head_formula(source) for source in node.inputs[:3])
        units, unit_heads = unit_shape(query.heads, key.heads)
        context = self._context
        units_per_l2, splits = split_attention(units, self._grid, context.placement, context.knobs.attention_splits)
        windows = self._kind.windows[node]
        window = min(filter(None, windows), default=None)
        slices = slice_values(query.width, splits, window, self._grid, context.knobs.attention_slices)
        partials = None
        if splits > 1:
            words = self._grid.rows * units * splits * unit_heads * query.width * QUAD
            partials = self._memory.exchange(self._global("partials"), words, "b32+tag32", broadcast=False)
        value = self._values[node] = self._store(node, "attended")
        page = page_bytes(query.width, self._grid.lanes)
        offset = self._memory.cache(len(self._kind.members) * units * page)
        shape = (query.heads, key.heads, query.width, window, node.attribute.scale)
        name = self._task_names.new("attention")
        run = run_tokens(query.width, unit_heads, self._grid, context.operand_stages)
        task = Attention(name, *shape, formulas, value, splits, partials, offset, page, units_per_l2, slices, run)
        if sinks := node.inputs[3:]:
            task = replace(task, sinks=self._pack("sinks", [sinks]))
        return replace(task, windows=windows) if len(set(windows)) > 1 else task

    def _latent(self, node: Node) -> LatentAttention:
        settings: Latent = node.attribute
        inputs, context = settings.sort(node.inputs), self._context
        heads, widths = inputs.queries[0].heads, tuple(part.width for part in inputs.queries)
        formulas = tuple(map(self._head_formula, (*inputs.queries, *inputs.entries, *inputs.summaries)))
        chosen = self._values[inputs.chosen[0]] if inputs.chosen else None
        bounded = settings.window and (chosen or not settings.every)
        most_seen = (settings.window or 0) + (chosen.width if chosen else 0) if bounded else None
        units, unit_heads = unit_shape(heads, 1)
        splits, partials = split_latent(units, most_seen, self._grid, context.knobs.attention_splits), None
        if splits > 1:
            words = self._grid.rows * units * splits * unit_heads * widths[0] * QUAD
            partials = self._memory.exchange(self._global("partials"), words, "b32+tag32", broadcast=False)
        value = self._values[node] = self._store(node, "attended")
        row_bytes = round_up(sum(widths), LATENT_SPAN) * ELEMENT_BYTES
        return LatentAttention(
            self._task_names.new("attention"),
            *(heads, widths, settings.window, settings.scale, formulas, value, splits, partials),
            entries=self._history(row_bytes),
            summaries=self._history(row_bytes, settings.every) if settings.every else None,
            chosen=chosen,
            unturn=settings.unturn and self._memory.rope_table(settings.unturn, widths[0]),
            sinks=self._pack("sinks", [inputs.sinks]) if inputs.sinks else None,
        )

    def _select(self, node: Node) -> Select:
        query, every, scorers = node.inputs[0], node.attribute.every, count_scorers(self._grid)
        formulas = tuple(map(self._head_formula, node.inputs))
        value = self._values[node] = self._store(node, "chosen")
        words = self._grid.rows * TALLY_ROUNDS * scorers * TALLY_BINS * 2
        tallies = self._memory.exchange(self._global("tallies"), words, "b32+tag32", broadcast=False)
        keys = self._history(round_up(query.width, LATENT_SPAN) * ELEMENT_BYTES, every)
        scores = self._memory.history(1, 4 * MAX_ROWS, every)
        name = self._task_names.new("select")
        return Select(name, query.heads, query.width, formulas, value, scorers, tallies, keys, scores)

    def _head_formula(self, root: Node) -> Formula:
        formula = self._builder({}).finish([root])
        if len({rope.pairs for rope in formula.attributes("rope")}) > 1:
            raise ScheduleError(f"{root.where}: one tensor is rotated both in halves and in adjacent pairs; choose one")
        terms = (
            replace(term, attribute=self._memory.rope_table(term.attribute, root.width)) if term.op == "rope" else term
            for term in formula.terms
        )
        return replace(formula, terms=tuple(terms))
