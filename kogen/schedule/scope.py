"""Places the values of one class of region, and copies its nodes into formulas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kogen.dsl.graph import GATHERS, REDUCTIONS, Node, ordered
from kogen.schedule.classes import RegionClass
from kogen.schedule.formula import FormulaBuilder, Term
from kogen.schedule.fusion import OWNED, Cut
from kogen.schedule.geometry import (
    ELEMENT_BYTES,
    QUAD,
    TILE_ROWS,
    ceil_div,
    round_up,
)
from kogen.schedule.knobs import Knobs
from kogen.schedule.memory import DeviceMemory, Names
from kogen.schedule.program import Grid, Placement
from kogen.schedule.values import Exchange, Gather, History, Link, Lookup, Mixed, Packed, RankSum, Reduction, Value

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
    tasks: int  # Of the whole kernel.


def kept_floats(width: int, grid: Grid) -> int:
    return grid.rows * ceil_div(ceil_div(width, TILE_ROWS), grid.blocks) * TILE_ROWS


def arrivals(width: int, grid: Grid, knobs: Knobs) -> int:
    """The blocks that count themselves when they have written their part of a projection's only output."""
    return min(grid.blocks, ceil_div(width, TILE_ROWS)) if knobs.exchange == "counter" else 0


class Scope:
    """`values` has the nodes that the tasks so far have stored."""

    def __init__(self, kind: RegionClass, tasks: list[list[Cut]], context: Context, recalled: bool) -> None:
        self.kind, self._fused, self.context, self._recalled = kind, tasks, context, recalled
        self.grid, self.memory = context.grid, context.memory
        self._number = {node: index for index, node in enumerate(kind.region.nodes)}
        self._names, self.task_names = Names("carry", "result", "logits", "vote"), Names()
        self.values: dict[Node, Value] = {}
        self._gathers: dict[Node, Gather] = {}
        self._kept, self._received = self._placements()
        carry = kind.region.carry
        self._kept_floats = kept_floats((carry or kind.region.result).width, self.grid)
        if carry:
            self.values[carry] = Value("carry", carry.width, "carry_in", context.carry, 0, self._number[carry], 0)

    def _placements(self) -> tuple[set[Node], set[Node]]:
        """The values that are read from their owner's copy, and those that are read from an exchange.

        Tasks with one output split equal widths equally, so the block that needs an element is the one that made it.
        """
        stored: set[Node] = {self.kind.region.carry} if self.kind.region.carry else set()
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

    def store(self, node: Node, wish: str, countable: bool = False) -> Value:
        trace = self.memory.trace(node.width * (node.slots or 1) * len(self.kind.members))
        value = Value("result", node.width, "carry_out", self.context.carry, 0, self._number[node], trace)
        if node is not self.kind.region.result:
            value = replace(value, name=self._names.new(wish), role="local", exchange=None, kept=None, slots=node.slots)
            if node in self._received:
                words = self.grid.rows * (node.slots or 1) * round_up(node.width, QUAD)
                writers = arrivals(node.width, self.grid, self.context.knobs) if countable and not node.slots else 0
                exchange = self.memory.exchange(self.exchange_name(value.name), words, "f24+tag8", True, writers)
                value = replace(value, exchange=exchange)
            if node in self._kept:
                value = replace(value, kept=self._kept_floats)
                self._kept_floats += kept_floats(node.width, self.grid)
        elif self.kind.name == "epilogue":
            value = replace(value, name="logits", role="logits", exchange=None, kept=None)
        elif self._recalled:
            value = replace(value, recall=self.context.recall)
        return replace(value, link=self.context.links.get(node))

    def exchange_name(self, name: str) -> str:
        return self.context.prefix + (name if self.kind.name == "layer" else f"{self.kind.name}_{name}")

    def pack(self, name: str, parts: Sequence[Sequence[Node]]) -> Packed:
        copies = range(len(self.kind.members))
        weights = self.kind.weights
        return self.memory.pack(
            name, tuple(tuple(tuple(weights[x][n] for x in part) for part in parts) for n in copies)
        )

    def builder(self, reductions: dict[Node, Reduction], epilogue: bool = False) -> FormulaBuilder:
        def leaf(node: Node) -> Term | None:
            if node in self.values:
                value = self.values[node]
                return Term("kept" if epilogue and value.kept is not None else "received", attribute=value)
            if node.op == "heads":
                return leaf(node.inputs[0])
            if node in reductions:
                return Term("reduction", attribute=reductions[node])
            if node.op == "lane_sum":
                found = node.attribute
                link = self.context.links[found.source]
                return Term("ranks", attribute=RankSum(link, node.width, found.delay, found.own))
            if node.op == "vector":
                packed = self.pack(node.attribute.label, [[node]])
                if node.inputs and not node.slots:
                    return Term("mixed_vector", attribute=Mixed(packed, node.inputs[0].width // 2))
                return Term("expert_vector" if node.slots else "vector", attribute=packed)
            if node.op == "scalar":
                return Term(node.op, attribute=self.pack(node.attribute.label, [[node]]))
            if node.op in GATHERS:
                return Term(node.op, attribute=self._gather(node))
            if node.op == "expert_weight":
                return Term(node.op)
            if node.op in ("embedding", "hashed"):
                ids = node.inputs[0].op == "tokens"
                table = self.pack(node.attribute.label, [[node]])
                op = "lookup" if node.op == "embedding" else node.op
                return Term(op, attribute=Lookup("tokens" if ids else "positions", table))
            return None

        return FormulaBuilder(leaf)

    def _gather(self, node: Node) -> Gather:
        if node not in self._gathers:
            gather = Gather(node.width, tuple(self.values[source] for source in node.inputs), node.attribute)
            if node.op == "pool":  # A value and its gate share a word.
                history = self.history(2 * ELEMENT_BYTES * node.inputs[0].width)
                gather = replace(gather, settings=self.pack(node.attribute.label, [[node]]), history=history)
            self._gathers[node] = replace(gather, history=self.context.recall) if node.op == "recalled" else gather
        return self._gathers[node]

    def history(self, row_bytes: int, every: int = 1) -> History:
        return self.memory.history(len(self.kind.members), row_bytes, every)

    def cone(self, roots: Sequence[Node]) -> list[Node]:
        nodes = ordered(roots, lambda node: node in self.values or node.op in OWNED)
        return [node for node in nodes if node not in self.values]
