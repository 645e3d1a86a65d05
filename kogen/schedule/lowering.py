"""Turns a region's fused tasks into scheduled ones: its routes, and its projections with their sweeps and tiles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from kogen.dsl.graph import REDUCTIONS, Encoding, Latent, Node, Weight, ordered
from kogen.errors import ScheduleError
from kogen.schedule.classes import RegionClass
from kogen.schedule.formula import Formula, Term
from kogen.schedule.fusion import Cut
from kogen.schedule.geometry import (
    QUAD,
    TILE_ROWS,
    ceil_div,
    packing,
)
from kogen.schedule.head_tasks import attention, latent_attention, select
from kogen.schedule.program import Routine
from kogen.schedule.scope import Context, Scope
from kogen.schedule.settings import settings_lines
from kogen.schedule.tasks import Output, Projection, Route, Sweep, Task
from kogen.schedule.values import Reduction

# Partial sums wait in shared memory for their epilogue. More tiles than this would only shorten the ring.
_DOT_TILE_ROWS = 16
_MIN_DOT_TILES = 4
_PROJECTION_REGISTERS = 104
_REGISTER_BYTES = 4
_MAX_HELD_STAGES = 6
# Narrow weights meet a chunk of the operand that stays in registers. More held places cost more in code than they gain.
_NARROW_CHUNK_STAGES, _MAX_HELD_PLACES = 4, 2
# Compilers move constants out of the loop over layers, and so keep about this many for each task beyond a few.
_HOISTED_REGISTERS, _NARROW_HOISTED_REGISTERS, _FEW_TASKS = 2, 7, 24


def _loads(formula: Formula, rows: int) -> int:
    """The 16-byte loads that a thread holds for one stage."""
    return rows * len(formula.attributes("received")) + len(formula.attributes("vector"))


class Lowering:
    def __init__(self, kind: RegionClass, tasks: list[list[Cut]], context: Context, recalled: bool) -> None:
        self._kind, self._fused, self._context, self._grid = kind, tasks, context, context.grid
        self._scope = Scope(kind, tasks, context, recalled)
        self._route: Route | None = None

    def routine(self) -> Routine:
        tasks, settings, layers = [], [], [region - 1 for region in self._kind.members]
        for cuts in self._fused:
            stored = set(self._scope.values)
            nodes = [node for node in ordered((cut.node for cut in cuts), stored.__contains__) if node not in stored]
            tasks.append(task := self._task(cuts))
            settings += [(task.name, line) for line in settings_lines(nodes, self._kind.settings, layers)]
        return Routine(self._context.prefix + self._kind.name, self._kind.members, tuple(tasks), tuple(settings))

    def _task(self, cuts: list[Cut]) -> Task:
        match (node := cuts[0].node).op:
            case "attention":
                return (latent_attention if isinstance(node.attribute, Latent) else attention)(self._scope, node)
            case "select":
                return select(self._scope, node)
            case "route":
                return self._routing(node)
        return self._projection(cuts)

    def _projection(self, cuts: list[Cut]) -> Projection:
        matrices = len(cuts[0].linears)
        operand, scale = self._factor(cuts[0].linears[0].inputs[0]) if matrices else (None, None)
        roots = [node for node in (operand, scale, *(cut.node for cut in cuts)) if node]
        found = [node for node in self._scope.cone(roots) if node.op in REDUCTIONS]
        reductions = {node: Reduction(f"{node.op}{number}", node.op) for number, node in enumerate(found)}
        groups = cuts[0].linears[0].groups if matrices else 1
        narrow = bool(matrices and cuts[0].linears[0].attribute.encoding)
        sweeps = self._sweeps(operand, reductions, groups, narrow)

        formulas, tiles, firsts = [], 0, []
        for cut in cuts:
            builder = self._scope.builder(reductions, epilogue=True)
            for number, linear in enumerate(cut.linears):
                dot = builder.term(Term("dot", attribute=number))
                builder.bind(linear, builder.term(Term("mul", (dot, builder.add(scale)))) if scale else dot)
            formulas.append(builder.finish([cut.node]))
            firsts.append(tiles)
            tiles += ceil_div(cut.node.width, TILE_ROWS)
        labels = [self._label(cut, short=len(cuts) * matrices > 1) for cut in cuts]
        values = [self._scope.store(cut.node, label, len(cuts) == 1) for cut, label in zip(cuts, labels, strict=True)]
        self._scope.values.update(zip((cut.node for cut in cuts), values, strict=True))

        name = self._scope.task_names.new("_".join(dict.fromkeys(labels)))
        shared = tiles * (cuts[0].node.slots or 1)
        group = min(ceil_div(shared, self._grid.blocks), self._grid.consumers // (TILE_ROWS * self._grid.rows))
        if matrices:
            group = min(group, max(1, max(_DOT_TILE_ROWS // self._grid.rows, _MIN_DOT_TILES) // matrices))
        if groups > 1 and sweeps[-1].chunks > 1:  # The stream's order would have to follow the groups' edges.
            group = 1
        weights = self._scope.pack(name, [cut.linears for cut in cuts]) if matrices else None
        outputs = tuple(map(Output, values, firsts, formulas))
        first_tiles = (
            1 if groups > 1 else min(group, max(1, tiles // self._grid.blocks))
        )  # No block that has any has fewer.
        route, held = self._route if weights and weights.first.experts else None, 0
        if weights and not route:
            places = ceil_div(sweeps[-1].chunk_stages, packing(weights.first.encoding))
            held = min(first_tiles * matrices * places, self._room_for_stages(sweeps, weights.first.encoding))
            held -= held % places if narrow else 0
        return Projection(name, sweeps, weights, matrices, outputs, tiles, group, held, route)

    def _routing(self, node: Node) -> Route:
        experts, formula = node.inputs[0].width, self._scope.builder({}).finish(node.inputs)
        for source in ordered(node.inputs, self._scope.values.__contains__):
            if source.width not in (0, experts) or source.op == "embedding":
                raise ScheduleError(
                    f"{source.where}: scores and weights of {experts} experts come from vectors of that width, which "
                    "projections or weights give"
                )
        self._scope.values[node] = self._scope.store(node, "route")
        self._route = Route(
            self._scope.task_names.new("route"), experts, node.width // 2, formula, self._scope.values[node]
        )
        return self._route

    def _room_for_stages(self, sweeps: Sequence[Sweep], encoding: Encoding | None) -> int:
        """In the registers that the task's polls and vectors leave."""
        if self._context.knobs.held_stages is not None:
            return self._context.knobs.held_stages
        loads = sum(sweep.chunk_stages * _loads(sweep.formula, sweep.poll_rows) for sweep in sweeps)
        spare = self._grid.registers - _PROJECTION_REGISTERS - 2 * self._grid.rows - QUAD * loads
        hoisted = _NARROW_HOISTED_REGISTERS if self._grid.narrow else _HOISTED_REGISTERS
        spare -= hoisted * max(0, self._context.tasks - _FEW_TASKS)
        each = ceil_div(self._grid.coded_stage_bytes(encoding), _REGISTER_BYTES * self._grid.consumers)
        return max(0, min(spare // each, _MAX_HELD_PLACES if encoding else _MAX_HELD_STAGES))

    def _label(self, cut: Cut, short: bool) -> str:
        if self._kind.name == "epilogue" and cut.node is self._kind.region.result:
            return "head"
        if cut.node.op in ("sinkhorn", "pool"):
            return cut.node.op
        named = cut.linears or [node for node in self._scope.cone([cut.node]) if isinstance(node.attribute, Weight)][:1]
        own = (node.attribute.label.removesuffix("_proj" if short else "") for node in named)
        sums = (
            node.attribute.source for node in self._scope.cone([cut.node]) if node.op == "lane_sum" and not cut.linears
        )
        summed = (f"sum_{self._context.links[source].name.removeprefix(self._context.prefix)}" for source in sums)
        return next(summed, "") or "_".join(dict.fromkeys(own)) or "map"

    def _factor(self, node: Node) -> tuple[Node, Node | None]:
        """Split a product into a vector and one number a row, since W (s v) = s (W v).

        A norm's 1/rms then needs no pass of its own before the matrix.
        """
        if not self._context.defer_scales or node in self._scope.values or node.op != "mul":
            return node, None
        factors = [self._factor(x) if x.width else (None, x) for x in node.inputs]
        vectors = [vector for vector, _ in factors if vector]
        scales = [scale for _, scale in factors if scale]
        if not scales:
            return node, None

        def multiply(a: Node, b: Node) -> Node:
            return Node("mul", (a, b), a.width, where=node.where)

        return reduce(multiply, vectors), reduce(multiply, scales)

    def _sweeps(
        self, operand: Node | None, reductions: dict[Node, Reduction], groups: int, narrow: bool
    ) -> tuple[Sweep, ...]:
        """Reductions go in the earliest pass that can take them, or with the operand if only the epilogue waits."""
        needs = {node: [x for x in self._scope.cone(node.inputs) if x in reductions] for node in reductions}
        awaited = {x for needed in needs.values() for x in needed} | set(self._scope.cone([operand] if operand else []))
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
            formula = self._scope.builder(reductions).finish(roots)
            parts = groups if operands else 1
            stages = ceil_div(roots[0].width // parts, self._grid.stage_columns)
            room = self._grid.batch_loads
            slots = roots[0].slots  # Then all rows are polled at once, for as many experts as there is room for.
            most = max(1, room // max(1, _loads(formula, self._grid.rows if slots else 1)))
            most = min(most, self._context.operand_stages) if operands else most
            length = ceil_div(stages, ceil_div(stages, most))
            if operands and narrow and length > _NARROW_CHUNK_STAGES:
                length = _NARROW_CHUNK_STAGES
            fitting = max(n for n in range(1, self._grid.rows + 1) if n == 1 or length * _loads(formula, n) <= room)
            rows = ceil_div(self._grid.rows, ceil_div(self._grid.rows, fitting))
            found = tuple(reductions[node] for node in nodes)
            if slots:
                together = most // stages if length == stages else 1
                together = ceil_div(self._grid.rows * slots, ceil_div(self._grid.rows * slots, together))
                return Sweep(roots[0].width, stages, length, found, True, formula, self._grid.rows, together)
            return Sweep(roots[0].width // parts, stages, length, found, bool(operands), formula, rows, groups=parts)

        return (*(sweep(passes[key], []) for key in sorted(passes)), *([sweep(last, [operand])] if operand else []))
