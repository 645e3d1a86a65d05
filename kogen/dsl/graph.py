"""The graph: what a model computes for one token, with nothing about where or when."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

REDUCTIONS = ("sum", "max")
CHOICES = ("top_k", "top_groups", "hashed")
GATHERS = ("take", "sinkhorn", "pool", "recalled")  # An element needs others, of this token or of earlier ones.
MAX_LANES = 8
MAX_LAYERS = 500  # A reader may be a whole token early, and 8-bit tags on two slots repeat after 512 uses.
# Planning takes ever more time with each of these.
MAX_WIDTH, MAX_HEADS, MAX_OPERATORS, MAX_REGION_OPERATORS = 1 << 24, 4096, 100_000, 1000
MAX_COUNT = 1 << 30  # The kernel adds such a number to a position in 32 bits.
EXPERT = "*"  # Stands for an expert's number in a weight's name.
Role = Literal["matrix", "gain", "bias", "table"]
Encoding = Literal["fp8", "fp8_blocks", "mxfp4"]
# The columns of a row that ranks cannot split. They share a scale; in `fp8`, so does the whole row.
GROUP_COLUMNS: dict[Encoding, int] = {"fp8": 32, "fp8_blocks": 128, "mxfp4": 32}
_UNLISTED = {"listed": False}  # Marks a field that changes no result, or that the sizes in a schedule give.


@dataclass(frozen=True)
class Share:
    """An axis dealt to ranks. Each has `size` places, which start with its own span of the axis."""

    size: int
    spans: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Pattern:
    """Of every `period` rows, the `run` from `first` on."""

    period: int
    first: int
    run: int


@dataclass(frozen=True)
class Weight:
    """The output rows `start:stop` of a checkpoint tensor. Several names mean tied tensors.

    With `lanes`, the tensor stacks that many of `shape`, and `rank` picks one. With a share of the rows or columns,
    `rank` picks a span. Places beyond a span hold later rows, or zero columns, so they are finite and add nothing.

    Each of `experts` has one, and `expert` picks it. They are stacked in one tensor, unless the name has a place for
    the number. With a `pattern`, only its rows count. If `turned`, those make that many equal matrices, each of which
    is transposed. A matrix with an `encoding` stays narrow on the device. A table is one vector of all its elements;
    with a `bound`, they are integers below that.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...] = field(metadata=_UNLISTED)
    role: Role = field(metadata=_UNLISTED)
    start: int = 0
    stop: int = field(default=0, metadata=_UNLISTED)
    transposed: bool = False
    lanes: int = 0
    row_share: Share | None = field(default=None, metadata=_UNLISTED)
    column_share: Share | None = field(default=None, metadata=_UNLISTED)
    rank: int = 0
    experts: int = 0
    expert: int = 0
    pattern: Pattern | None = None
    turned: int = 0
    encoding: Encoding | None = None
    bound: int = 0

    @property
    def rows(self) -> int:
        return self.row_share.size if self.row_share else self.stop - self.start

    @property
    def columns(self) -> int:
        """The input width of a matrix."""
        return self.column_share.size if self.column_share else self.all_columns

    @property
    def all_columns(self) -> int:
        return self._counted_rows // self.turned if self.turned else self.shape[0 if self.transposed else 1]

    @property
    def all_rows(self) -> int:
        return (
            self.shape[1] * (self.turned or self.shape[0])
            if self.turned or self.role == "table"
            else self._counted_rows
        )

    @property
    def _counted_rows(self) -> int:
        stored = self.shape[self.transposed]
        return stored // self.pattern.period * self.pattern.run if self.pattern else stored

    @property
    def stored_shape(self) -> tuple[int, ...]:
        stacked = self.lanes or self.experts * (EXPERT not in self.names[0].split("."))
        return (stacked, *self.shape) if stacked else self.shape

    @property
    def stored_names(self) -> tuple[str, ...]:
        return tuple(name.replace(EXPERT, str(self.expert)) for name in self.names) if self.experts else self.names

    @property
    def each_expert(self) -> list[Weight]:
        return [replace(self, expert=expert) for expert in range(self.experts or 1)]

    @property
    def varies(self) -> bool:
        return bool(self.lanes or self.row_share or self.column_share)

    def on(self, rank: int) -> Weight:
        return replace(self, rank=rank) if self.varies else self

    @property
    def read_rows(self) -> range:
        """Those of the tensor that this rank has. If they are fewer than `rows`, the last repeats."""
        first = self.start + (self.row_share.spans[self.rank][0] if self.row_share else 0)
        return range(min(first, self.stop - 1), min(first + self.rows, self.stop))

    @property
    def read_columns(self) -> range:
        return range(*self.column_share.spans[self.rank]) if self.column_share else range(self.all_columns)

    def piece(self, first: int, count: int) -> Weight:
        """Up to `count` of its rows."""
        if not self.row_share:
            return replace(self, start=self.start + first, stop=min(self.stop, self.start + first + count))
        spans = tuple((start + first, stop) for start, stop in self.row_share.spans)
        return replace(self, row_share=Share(min(count, self.rows - first), spans))

    @property
    def label(self) -> str:
        """The part of the name that says what the tensor is for: `q_proj`."""
        words = (part for part in self.names[0].split(".") if part not in ("weight", EXPERT) and not part.isdigit())
        parts = list(words) or ["weight"]
        return "_".join(parts[-2:]) if parts[-1] == "bias" else parts[-1]

    def __str__(self) -> str:
        pattern = f"[{self.pattern.first}+{self.pattern.run} of each {self.pattern.period}]" if self.pattern else ""
        part = "" if self.stop - self.start == self.all_rows else f"[{self.start}:{self.stop}]"
        return self.names[0] + ".T" * self.transposed + pattern + ".T" * bool(self.turned) + part


@dataclass(frozen=True)
class Attention:
    window: int | None
    scale: float


class LatentInputs(NamedTuple):
    queries: tuple[Node, ...]
    entries: tuple[Node, ...]
    summaries: tuple[Node, ...]
    chosen: tuple[Node, ...]
    sinks: tuple[Node, ...]


@dataclass(frozen=True)
class Latent(Attention):
    """All heads share one entry a token, of `parts`, and one summary for `every` tokens. `unturn` is a Rope."""

    parts: int = 1
    every: int = 0
    unturn: Any = None

    def sort(self, inputs: tuple[Node, ...]) -> LatentInputs:
        queries, entries, summaries = (inputs[n * self.parts : (n + 1) * self.parts] for n in range(3))
        chosen, sinks = (tuple(node for node in inputs if node.op == op) for op in ("select", "sinks"))
        return LatentInputs(queries, entries, summaries if self.every else (), chosen, sinks)


@dataclass(frozen=True)
class Selection:
    count: int
    every: int


@dataclass(frozen=True)
class Take:
    """From element `at` on, `count` of them have the source's `first + n // repeat % span`. The others are zero."""

    first: int
    span: int
    repeat: int
    at: int
    count: int


@dataclass(frozen=True)
class Sinkhorn:
    size: int
    iterations: int
    eps: float


@dataclass(frozen=True)
class Choice:
    """The `count` best of `groups` equal groups. A group is as good as the sum of its `best` highest elements."""

    count: int
    groups: int
    best: int = 1


@dataclass(frozen=True)
class LaneSum:
    """The sum of `source` over the lanes, with or without the lane's `own`.

    `source` left through `port`, `delay` regions earlier. Without a delay it is also the node's input.
    """

    port: int
    delay: int
    own: bool
    source: Node = field(compare=False, repr=False, metadata=_UNLISTED)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operator and its result for one token.

    `width` is the length of the last axis, or 0 for one number a row (a constant or a reduction).
    `heads` is 0 unless the result is split into heads. `slots` is 0 unless there is a result for each of a token's
    chosen experts. A weight of the experts takes their route as its last input. Without `slots`, its results are mixed.
    """

    op: str
    inputs: tuple[Node, ...]
    width: int
    heads: int = 0
    attribute: Any = None
    where: str = ""
    slots: int = 0

    @property
    def groups(self) -> int:
        """Of a projection: the parts of its input that each have a matrix, and a part of the result."""
        return int(self.inputs[0].width // self.attribute.columns) if self.op == "linear" else 1

    @property
    def shape(self) -> str:
        return f"[{', '.join(map(str, filter(None, ('rows', self.slots, self.heads, self.width or 1))))}]"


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


@dataclass(frozen=True)
class Region:
    """Straight-line code from the carried vector (the residual stream) to `result`. The prologue has no carry.

    `sent` has the nodes that other lanes get, each with its port.
    """

    carry: Node | None
    result: Node
    sent: tuple[tuple[int, Node], ...] = ()

    @property
    def nodes(self) -> list[Node]:
        return ordered([self.result])

    def __str__(self) -> str:
        number = {node: index for index, node in enumerate(self.nodes)}
        lines = []
        for node, index in number.items():
            arguments = [f"%{number[source]}" for source in node.inputs]
            if node.attribute is not None:
                arguments.append(str(node.attribute))
            lines.append(f"  %{index} = {node.op}({', '.join(arguments)})  {node.shape}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Graph:
    """Each of `lanes` runs all of it. With a `joined_vocabulary`, each ends with its share of that many logits.

    If it is `recalled`, the result of its last layer is kept for each position, for a graph that drafts from it.
    """

    prologue: Region
    layers: tuple[Region, ...]
    epilogue: Region
    lanes: int = 1
    joined_vocabulary: int = 0
    recalled: bool = False

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.prologue, *self.layers, self.epilogue)

    @property
    def weights(self) -> tuple[Weight, ...]:
        attributes = (node.attribute for region in self.regions for node in region.nodes)
        return tuple(dict.fromkeys(attribute for attribute in attributes if isinstance(attribute, Weight)))

    @property
    def routes(self) -> list[Node]:
        return [node for region in self.layers for node in region.nodes if node.op == "route"]

    def with_weights(self, change: Callable[[Node], Weight]) -> Graph:
        """`change` gives the new weight of each node that has one."""
        copies: dict[Node, Node] = {}
        for node in (node for region in self.regions for node in region.nodes):
            found = node.attribute
            if isinstance(found, Weight | LaneSum):
                found = change(node) if isinstance(found, Weight) else replace(found, source=copies[found.source])
            copies[node] = replace(node, inputs=tuple(copies[source] for source in node.inputs), attribute=found)
        first, *layers, last = (
            Region(old.carry and copies[old.carry], copies[old.result], tuple((n, copies[x]) for n, x in old.sent))
            for old in self.regions
        )
        return replace(self, prologue=first, layers=tuple(layers), epilogue=last)

    @property
    def vocabulary(self) -> int:
        return self.joined_vocabulary or self.epilogue.result.width

    def table_rows(self, ids: str) -> int | None:
        """The rows of the shortest embedding table indexed by `tokens` or `positions`, if there is one."""
        lookups = (node for region in self.regions for node in region.nodes if node.op in ("embedding", "hashed"))
        return min((node.attribute.shape[0] for node in lookups if node.inputs[0].op == ids), default=None)

    def __str__(self) -> str:
        titles = ["prologue", *(f"layer {index}" for index in range(len(self.layers))), "epilogue"]
        return "\n".join(f"{title}:\n{region}" for title, region in zip(titles, self.regions, strict=True))
