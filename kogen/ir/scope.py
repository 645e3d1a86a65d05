"""What an operator builds its task with: the values of one class of region, and room in device memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, TypeVar, cast

from kogen.ir.formula import FormulaBuilder, Term
from kogen.ir.geometry import TILE_ROWS, ceil_div
from kogen.ir.graph import Graph, Node, Region, ordered
from kogen.ir.knobs import Knobs
from kogen.ir.memory import DeviceMemory, Names
from kogen.ir.schedule import Grid, Placement, Ranks
from kogen.ir.state import SNAPSHOTS, History, Owner, Paging, Recall, Recurrent, Scratch, SnapshotPlace
from kogen.ir.task import Router, Task
from kogen.ir.terms import Kept, Received
from kogen.ir.values import Exchange, Link, Packed, Parts, Value
from kogen.target.schema import Costs, Target

_Place = TypeVar("_Place")


@dataclass(frozen=True)
class RegionClass:
    """`region` stands for all of `members`, which index `Graph.regions`. `twins` has each member's own nodes."""

    name: str
    region: Region
    members: tuple[int, ...]
    twins: Mapping[Node, tuple[Node, ...]]

    def repeats_in(self, graph: Graph) -> bool:
        """Whether its exchanges may be used again before the next vote, so that its tasks must pace each other.

        A drafter's layer that has no like runs once between two votes, so it may also start from the token.
        """
        return self.region in graph.layers and not (graph.recalls and len(self.members) == 1)

    def weights(self, parts: Sequence[Sequence[Node]]) -> tuple[Parts, ...]:
        """Those of the nodes, in each member."""
        members = range(len(self.members))
        return tuple(tuple(tuple(self.twins[x][n].own_weight for x in part) for part in parts) for n in members)


@dataclass(frozen=True)
class Cut:
    """A value that is stored, and the matrix products, all of one input, that its task computes for it.

    If a node is `sent`, the task computes that on its way, and other ranks get it in place of the value.
    """

    node: Node
    products: tuple[Node, ...]
    sent: Node | None = None


@dataclass(frozen=True)
class Context:
    """What all regions of a model have in common."""

    grid: Grid
    placement: Placement
    operand_stages: int  # The most that shared memory should hold.
    memory: DeviceMemory
    residual: Exchange
    defer_scales: bool
    knobs: Knobs
    prefix: str  # Of the names of the model's routines and exchanges.
    links: Mapping[Node, Link]
    recall: Recall | None
    fed_back_region: int | None  # A drafter's last layer, if it drafts on from that one's result.
    tasks: int  # Of the whole kernel.
    target: Target
    costs: Costs
    ranks: Ranks
    # The tasks that later layers share, by the name that the model gave them and the regions in which they run.
    shared: dict[tuple[str, tuple[int, ...]], Task] = field(default_factory=dict)
    plain: bool = False  # Whether the tasks are those from which prefill is planned.
    places: dict[tuple[Node, int], Any] = field(default_factory=dict)  # See `Scope.once`.

    @property
    def most_blocks(self) -> int:
        """That a rank could have."""
        return self.target.compute.sms // self.ranks.hosted

    @property
    def block_shared_bytes(self) -> int:
        return self.target.compute.shared_bytes_per_block

    @property
    def relay_bytes(self) -> int:
        """The shared memory that a projection with a relay may take from the ring."""
        return self.block_shared_bytes // 4


class Readers(NamedTuple):
    """The stored nodes that are read from their owner's copy, and those that are read from an exchange."""

    kept: Collection[Node]
    received: Collection[Node]


def kept_floats(width: int, grid: Grid) -> int:
    return grid.rows * ceil_div(ceil_div(width, TILE_ROWS), grid.blocks) * TILE_ROWS


def arrivals(width: int, grid: Grid) -> int:
    """The blocks that count themselves when they have written their part of a projection's only output."""
    return min(grid.blocks, ceil_div(width, TILE_ROWS))


class Scope:
    """`values` has the nodes that the tasks so far have stored, and `router` the task that chose the experts."""

    def __init__(self, kind: RegionClass, readers: Readers, context: Context) -> None:
        self.kind, self._readers, self.context = kind, readers, context
        self.grid, self.memory = context.grid, context.memory
        self._number = {node: index for index, node in enumerate(kind.region.nodes)}
        self._names, self.task_names = Names("residual", "result", "logits", "vote"), Names()
        self.values: dict[Node, Value] = {}
        self.router: Router | None = None
        self._lowering: list[tuple[Node, Iterator[int]]] = []
        residual = kind.region.residual
        self._kept_floats = kept_floats((residual or kind.region.result).width, self.grid)
        if residual:
            number = self._number[residual]
            self.values[residual] = Value("residual", residual.width, "residual_in", context.residual, 0, number, 0)

    @property
    def layers(self) -> int:
        return len(self.kind.members)

    def knobs_of(self, task: str) -> Knobs:
        """The kernel's knobs, with those that were set for the task of this name in their place."""
        return self.context.knobs.for_task(self.kind.name, task)

    def is_set_for(self, task: str, knob: str) -> bool:
        return any(one.knob == knob for one in self.context.knobs.settings_of(self.kind.name, task))

    def store(self, node: Node, wish: str, counted: bool = False, sent: Node | None = None) -> Value:
        """Gives a node's result a name like `wish`, and a place wherever later tasks read it.

        From here on, formulas read the node instead of computing it. Only a task's one output can be `counted`.
        """
        trace, recall = self.memory.trace(node.width * (node.choices or 1) * self.layers), self.context.recall
        value = Value("result", node.width, "residual_out", self.context.residual, 0, self._number[node], trace)
        if node is not self.kind.region.result:
            value = replace(
                value, name=self._names.new(wish), role="local", exchange=None, kept=None, choices=node.choices
            )
            if node in self._readers.received:
                words = self.grid.rows * (node.choices or 1) * value.pitch
                writers = arrivals(node.width, self.grid) if counted and not node.choices else 0
                exchange = self.memory.exchange(self._exchange_name(value.name), words, "f24+tag8", True, writers)
                value = replace(value, exchange=exchange)
            if node in self._readers.kept:
                value = replace(value, kept=self._kept_floats)
                self._kept_floats += kept_floats(node.width, self.grid)
        elif self.kind.name == "epilogue":
            value = replace(value, name="logits", role="logits", exchange=None, kept=None)
        elif self.context.fed_back_region in self.kind.members:
            value = replace(value, fed_back=recall)
        elif recall and not self.context.prefix and set(recall.regions) & set(self.kind.members):
            value = replace(value, recall=recall)
        self.values[node] = replace(value, link=self.context.links.get(sent or node))
        return self.values[node]

    def link_of(self, node: Node) -> Link | None:
        """The one that an all-reduce reads, unless its message is absent in every layer of the class."""
        messages = (twin.message for twin in self.kind.twins.get(node, (node,)))
        return next((self.context.links[one.source] for one in messages if one and not one.absent), None)

    def store_in_blocks(self, node: Node, wish: str) -> Value:
        """As `store`, for a result that every block makes for itself."""
        trace, name = self.memory.trace(node.width * self.layers), self._names.new(wish)
        value = Value(name, node.width, "local", None, None, self._number[node], trace, in_blocks=self._kept_floats)
        self._kept_floats += self.grid.rows * value.pitch
        self.values[node] = value
        return value

    def partials_exchange(self, name: str, words: int) -> Exchange:
        """Through which the blocks of a task hand their partial sums to all."""
        return self.memory.exchange(self._exchange_name(f"{name}_partials"), words, "f24+tag8", broadcast=True)

    def private_exchange(self, name: str, words: int) -> Exchange:
        """For the blocks of one task. Its words keep all 32 bits."""
        return self.memory.exchange(self._exchange_name(name), words, "b32+tag32", broadcast=False)

    def relay_exchange(self, name: str, words: int) -> Exchange:
        """Through which some blocks of a task hand its operand to all."""
        return self.memory.exchange(self._exchange_name(f"{name}_operand"), words, "b16+tag8", broadcast=True)

    def _exchange_name(self, name: str) -> str:
        return self.context.prefix + (name if self.kind.name == "layer" else f"{self.kind.name}_{name}")

    def pack(self, name: str, parts: Sequence[Sequence[Node]]) -> Packed:
        """Puts the nodes' weights, those of every layer of the class, in device memory."""
        return self.memory.pack(name, self.kind.weights(parts))

    def pack_weight(self, node: Node) -> Packed:
        return self.pack(node.own_weight.label, [[node]])

    @contextmanager
    def lowering(self, node: Node) -> Iterator[None]:
        """While the node's operator makes its task or its term."""
        self._lowering.append((node, count()))
        yield
        self._lowering.pop()

    def once(self, take: Callable[[], _Place]) -> _Place:
        """Room in a request's cache. When the node is lowered again, as it is for prefill, it gets the same."""
        node, calls = self._lowering[-1]
        if (key := (node, next(calls))) not in self.context.places:
            self.context.places[key] = take()
        return cast(_Place, self.context.places[key])

    def paging(self, layer_bytes: int, windows: Sequence[int | None] = ()) -> Paging:
        """`layer_bytes` of a page for each layer of the class. A token reads the latest `windows` positions of each."""
        return self.once(lambda: self.memory.paging(layer_bytes, self._windows(windows)))

    def history(self, owner: Owner, row_bytes: int, every: int = 1, windows: Sequence[int | None] = ()) -> History:
        """With a table for each layer of the class."""
        return self.once(lambda: self.memory.history(self._windows(windows), owner, row_bytes, every))

    def _windows(self, windows: Sequence[int | None]) -> Sequence[int | None]:
        """A draft model may fall far behind the model, so it keeps all positions."""
        return windows if windows and not self.context.prefix else [None] * self.layers

    def scratch(self, row_bytes: int, every: int) -> Scratch:
        return self.once(lambda: self.memory.scratch(row_bytes, every))

    @property
    def snapshots(self) -> int:
        """Of each recurrent state. A draft model has none, since the host orders them for the model's positions."""
        return 0 if self.context.prefix else SNAPSHOTS

    def recurrent(self, form: str, owner: Owner, layer_bytes: int, place: SnapshotPlace) -> Recurrent:
        """`layer_bytes` include the snapshots."""
        return self.once(lambda: self.memory.recurrent(self.layers, owner, layer_bytes, self.snapshots, form, place))

    def builder(self, bound: Mapping[Node, Term] | None = None, by_owner: bool = False) -> FormulaBuilder:
        """The `bound` nodes have the terms given. A formula that runs `by_owner` may read the owner's copies."""
        bound = bound or {}

        def is_leaf(node: Node) -> bool:
            return node in self.values or node in bound or node.op.leaf

        def term_of(node: Node) -> Term:
            if value := self.values.get(node):
                return Kept(value) if by_owner and value.kept is not None else Received(value)
            with self.lowering(node):
                return bound.get(node) or node.op.term(node, self)

        return FormulaBuilder(is_leaf, term_of)

    def cone(self, roots: Sequence[Node]) -> list[Node]:
        """The nodes that computing `roots` would still take, up to those that only an owner has."""
        nodes = ordered(roots, lambda node: node in self.values or node.op.kind.owned)
        return [node for node in nodes if node not in self.values]
