"""The graph: what a model computes for one token, with nothing about where or when."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from kogen.ir.weights import UNLISTED, Weight

if TYPE_CHECKING:
    from kogen.ir.op import Op

MAX_LANES = 8
MAX_LAYERS = 500  # A reader may be a whole token early, and 8-bit tags on two buffers repeat after 512 uses.
# Planning takes ever more time with each of these.
MAX_WIDTH, MAX_HEADS, MAX_OPERATORS, MAX_REGION_OPERATORS = 1 << 24, 4096, 100_000, 1000
MAX_COUNT = 1 << 30  # The kernel adds such a number to a position in 32 bits.


@dataclass(frozen=True)
class Message:
    """What an all-reduce sums: `source` of every rank, with or without the rank's `own`.

    `source` left through `port`, `delay` regions earlier. Without a delay it is also the node's input. If it is
    `optional`, the first layers ask for it too. There it is `absent`, its sum is zero, and its `source` means nothing.
    """

    port: int
    delay: int
    own: bool
    source: Node = field(compare=False, repr=False, metadata=UNLISTED)
    optional: bool = False
    absent: bool = field(default=False, compare=False, metadata=UNLISTED)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operator and its result for one token.

    `width` is the length of the last axis, or 0 for one number a row (a constant or a reduction).
    `heads` is 0 unless the result is split into heads. `choices` is 0 unless there is a result for each of a token's
    chosen experts. A weight of the experts takes their route as its last input. Without `choices`, its results are
    mixed. `where` is the file and line of the model that made it.
    """

    op: Op
    inputs: tuple[Node, ...]
    width: int
    heads: int = 0
    weight: Weight | None = None
    message: Message | None = None
    where: str = ""
    choices: int = 0

    @property
    def own_weight(self) -> Weight:
        """The weight of a node that is known to have one."""
        assert self.weight is not None
        return self.weight

    @property
    def own_message(self) -> Message:
        """That of a node that is known to be an all-reduce."""
        assert self.message is not None
        return self.message

    @property
    def groups(self) -> int:
        """Of a projection: the parts of its input that each have a matrix, and a part of the result."""
        return self.inputs[0].width // self.own_weight.columns if self.op.kind.streams_weights else 1

    @property
    def shape(self) -> str:
        return f"[{', '.join(map(str, filter(None, ('rows', self.choices, self.heads, self.width or 1))))}]"


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The nodes under `roots`, inputs first. A node for which `stop` holds is listed without its inputs."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if node in done:
            continue
        if expanded or stop(node):
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
    return list(done)


def nearest_matrices(roots: Iterable[Node]) -> frozenset[tuple[str, ...]]:
    """The names of the matrices whose products reach `roots` through no other product."""
    nodes = ordered(roots, lambda node: node.op.kind.streams_weights)
    return frozenset(node.own_weight.names for node in nodes if node.op.kind.streams_weights)


@dataclass(frozen=True)
class Region:
    """Straight-line code from the `residual` stream to `result`. The prologue has no residual to start from.

    `sent` has the nodes that other ranks get, each with its port. In the prologue of a block's drafter, the `context`
    nodes come first. They store what each layer attends to, and run on rows of their own.
    """

    residual: Node | None
    result: Node
    sent: tuple[tuple[int, Node], ...] = ()
    context: tuple[Node, ...] = ()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(ordered([*self.context, self.result]))

    @property
    def users(self) -> dict[Node, list[Node]]:
        """For each node, those that read it."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in users:
            for source in node.inputs:
                users[source].append(node)
        return users

    def copied(self, copies: Mapping[Node, Node]) -> Region:
        """The same region in a graph whose nodes are the `copies`."""
        sent = tuple((port, copies[node]) for port, node in self.sent)
        context = tuple(copies[node] for node in self.context)
        return Region(self.residual and copies[self.residual], copies[self.result], sent, context)

    def __str__(self) -> str:
        number = {node: index for index, node in enumerate(self.nodes)}
        lines = []
        for node, index in number.items():
            arguments = [f"%{number[source]}" for source in node.inputs]
            arguments += (str(part) for part in (node.weight, node.message) if part)
            lines.append(f"  %{index} = {node.op}({', '.join(arguments)})  {node.shape}")
        return "\n".join(lines)


def rewired(node: Node, copies: Mapping[Node, Node]) -> Node:
    """A copy of `node` that reads the `copies` of what it read."""
    message = node.message
    if message and not message.absent:
        message = replace(message, source=copies[message.source])
    return replace(node, inputs=tuple(copies[source] for source in node.inputs), message=message)


@dataclass(frozen=True)
class TokenBlock:
    """The rows that a drafter runs at once: a request's last token, and then masks."""

    size: int
    mask_token: int
    first_drafts: bool  # Whether each row drafts the token after it. Otherwise each mask drafts its own.

    @property
    def drafts(self) -> int:
        return self.size if self.first_drafts else self.size - 1


@dataclass(frozen=True)
class Graph:
    """Each of the model's lanes runs the whole graph. With a `joined_vocabulary`, each makes a share of the logits.

    The results of its `recalled` regions are kept for each position, for a drafter that `recalls` the same. If that
    `feeds_back`, its own last layer's result stands in where the model has not been yet. With a `token_map`, logit n is
    that of the model's token n + token_map[n].
    """

    prologue: Region
    layers: tuple[Region, ...]
    epilogue: Region
    model_lanes: int = 1
    joined_vocabulary: int = 0
    recalled: tuple[int, ...] = ()
    recalls: tuple[int, ...] = ()
    feeds_back: bool = False
    token_map: Weight | None = None
    block: TokenBlock | None = None
    layer_parts: int = 1  # So many of its `layers` make one of the checkpoint's.

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.prologue, *self.layers, self.epilogue)

    @property
    def nodes(self) -> list[Node]:
        return [node for region in self.regions for node in region.nodes]

    @property
    def weights(self) -> tuple[Weight, ...]:
        """Those that its own checkpoint has."""
        found = (*(node.weight for node in self.nodes), self.token_map)
        return tuple(dict.fromkeys(weight for weight in found if weight and not weight.borrowed))

    def keeping(self, drafter: Graph) -> Graph:
        """The model as it must run for the `drafter`."""
        return replace(self, recalled=drafter.recalls)

    @property
    def routes(self) -> list[Node]:
        return [node for node in self.nodes if node.op.routes]

    def with_nodes(self, change: Callable[[Node, Node], Node]) -> Graph:
        """`change` takes each node and its copy, whose inputs are already the new ones, and gives the new node."""
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            copies[node] = change(node, rewired(node, copies))
        first, *layers, last = (region.copied(copies) for region in self.regions)
        return replace(self, prologue=first, layers=tuple(layers), epilogue=last)

    def with_weights(self, change: Callable[[Node], Weight]) -> Graph:
        """`change` gives the new weight of each node that has one of its own."""
        return self.with_nodes(
            lambda node, copy: replace(copy, weight=change(node)) if node.weight and not node.weight.borrowed else copy
        )

    @property
    def vocabulary(self) -> int:
        return self.joined_vocabulary or self.epilogue.result.width

    def tables(self, ids: str) -> list[Weight]:
        """The weights that are indexed by `tokens` or `positions`."""
        return [node.own_weight for node in self.nodes if any(source.op.given == ids for source in node.inputs)]

    def table_rows(self, ids: str) -> int | None:
        """The rows of the shortest of those, if there is one."""
        return min((table.shape[0] for table in self.tables(ids)), default=None)

    def __str__(self) -> str:
        titles = ["prologue", *(f"layer {index}" for index in range(len(self.layers))), "epilogue"]
        return "\n".join(f"{title}:\n{region}" for title, region in zip(titles, self.regions, strict=True))
