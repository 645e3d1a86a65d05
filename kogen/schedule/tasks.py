"""The kinds of task that a routine is made of."""

from __future__ import annotations

from dataclasses import dataclass

from kogen.dsl.graph import Encoding
from kogen.schedule.formula import Formula
from kogen.schedule.geometry import TILE_ROWS, ceil_div, packing, tile_bytes
from kogen.schedule.values import (
    Exchange,
    Gather,
    History,
    Packed,
    Reduction,
    RopeTable,
    Value,
)


@dataclass(frozen=True)
class Route:
    """Every block finds each row's `chosen` of `experts` for itself, and tells its feeders.

    The formula gives a mask and the weights. `value` is only traced: the experts' numbers, then their weights.
    """

    name: str
    experts: int
    chosen: int
    formula: Formula
    value: Value

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.formula,)

    @property
    def early(self) -> bool:
        """Whether its choice needs no value, and so is made at the start of the layer."""
        return self.formula.terms[self.formula.results[0]].op == "hashed"

    def distinct(self, rows: int) -> float:
        """How many experts `rows` tokens take in all, if each is as likely as any other."""
        return self.experts * (1 - (1 - self.chosen / self.experts) ** rows) if rows > 1 else self.chosen


@dataclass(frozen=True)
class Sweep:
    """One pass of a block over `width` columns, `chunk_stages` stages of them and `poll_rows` rows at a time.

    The formula has a result for each reduction and, if `operand`, a last one that the matrices multiply. Of
    an operand for each expert, it takes those of `together` experts at a time. If the input has several `groups` of
    `width`, each is the operand of an equal part of the tiles.
    """

    width: int
    stages: int
    chunk_stages: int
    reductions: tuple[Reduction, ...]
    operand: bool
    formula: Formula
    poll_rows: int
    together: int = 1
    groups: int = 1

    @property
    def chunks(self) -> int:
        return ceil_div(self.stages, self.chunk_stages)


@dataclass(frozen=True)
class Output:
    value: Value
    first_tile: int
    formula: Formula


@dataclass(frozen=True)
class Projection:
    """Sweeps, then `matrices` products for each tile, then each output's formula. Without weights it is a map.

    Block b owns tiles ceil(b * tiles / blocks) up to the next block's first, and finishes `group_tiles` at a time.
    It takes its first `held_stages` from the ring before it waits for its input.

    With a `route`, it streams the weights of the experts that any row chose. If its output has slots, each of those
    experts has `tiles`, and blocks share them all. Otherwise it `mixes`: each tile is summed over the experts.
    """

    name: str
    sweeps: tuple[Sweep, ...]
    weights: Packed | None
    matrices: int
    outputs: tuple[Output, ...]
    tiles: int
    group_tiles: int
    held_stages: int
    route: Route | None = None

    @property
    def mixes(self) -> bool:
        return self.route is not None and not self.outputs[0].value.slots

    @property
    def encoding(self) -> Encoding | None:
        return self.weights.first.encoding if self.weights else None

    def tile_bytes(self, lanes: int) -> int:
        return tile_bytes(self.sweeps[-1].width, lanes, self.encoding)

    def streamed_tiles(self, rows: int = 1) -> tuple[int, int]:
        """The tiles that blocks share in a step, and the matrices that each of them has."""
        experts = round(self.route.distinct(rows)) if self.route else 1
        return (self.tiles, experts * self.matrices) if self.mixes else (experts * self.tiles, self.matrices)

    def streamed_bytes(self, lanes: int, rows: int = 1) -> int:
        tiles, matrices = self.streamed_tiles(rows)
        return matrices and tiles * matrices * self.tile_bytes(lanes)

    @property
    def tile_stages(self) -> int:
        """The places in the ring that one tile of one matrix takes."""
        sweep = self.sweeps[-1]
        chunks = (min(sweep.chunk_stages, sweep.stages - first) for first in range(0, sweep.stages, sweep.chunk_stages))
        return sum(ceil_div(stages, packing(self.encoding)) for stages in chunks)

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(output.value for output in self.outputs)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (*(sweep.formula for sweep in self.sweeps), *(output.formula for output in self.outputs))


@dataclass(frozen=True)
class Attention:
    """A unit is a KV head with up to `TILE_ROWS` of its query heads. `splits` blocks share a unit's positions.

    All of a unit's blocks are behind one L2. Its state is an appended KV cache. With one row, a page's only reader
    is its writer. `cache_offset` counts the bytes that earlier tasks take for each page of context.
    """

    name: str
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    scale: float
    formulas: tuple[Formula, ...]  # q, k and v
    value: Value
    splits: int
    partials: Exchange | None
    cache_offset: int
    page_bytes: int
    units_per_l2: int
    slices: int  # While blocks are to spare, this many share a span, each with a slice of the values' dimensions.
    run_tokens: int  # Consecutive tokens of a request that share one pass over the cache.
    windows: tuple[int | None, ...] = ()  # Each layer's, if they differ. Then `window` is the shortest.
    sinks: Packed | None = None

    def seen(self, position: int, member: int) -> int:
        window = self.windows[member] if self.windows else self.window
        return min(position + 1, window or position + 1)

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    @property
    def unit_heads(self) -> int:
        return unit_shape(self.heads, self.kv_heads)[1]

    @property
    def units(self) -> int:
        return unit_shape(self.heads, self.kv_heads)[0]


def unit_shape(heads: int, kv_heads: int) -> tuple[int, int]:
    """The number of attention units, and the most query heads in one."""
    per_kv_head = ceil_div(heads // kv_heads, TILE_ROWS)
    return kv_heads * per_kv_head, ceil_div(heads // kv_heads, per_kv_head)


@dataclass(frozen=True)
class LatentAttention:
    """A unit is up to `TILE_ROWS` query heads. `splits` blocks share the entries and summaries that it sees.

    A query, an entry and a summary have a formula for each of their parts, of `widths`. The first part is the value.
    """

    name: str
    heads: int
    widths: tuple[int, ...]
    window: int | None
    scale: float
    formulas: tuple[Formula, ...]
    value: Value
    splits: int
    partials: Exchange | None
    entries: History
    summaries: History | None
    chosen: Value | None
    unturn: RopeTable | None
    sinks: Packed | None

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    @property
    def units(self) -> int:
        return unit_shape(self.heads, 1)[0]

    @property
    def unit_heads(self) -> int:
        return unit_shape(self.heads, 1)[1]

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def parts(self) -> dict[str, tuple[Formula, ...]]:
        count = len(self.widths)
        names = ("query", "entry", "summary")[: len(self.formulas) // count]
        return {name: self.formulas[n * count : (n + 1) * count] for n, name in enumerate(names)}

    def seen(self, position: int) -> int:
        groups = (position + 1) // self.summaries.every if self.summaries else 0
        return min(position + 1, self.window or position + 1) + min(
            groups, self.chosen.width if self.chosen else groups
        )


@dataclass(frozen=True)
class Select:
    """Up to `scorers` blocks each score a range of the `keys`, and agree on the lowest score that is chosen.

    `value` has the numbers of the chosen. Each row of a step has its own `scores`, which do not outlive the task.
    """

    name: str
    heads: int
    head_dim: int
    formulas: tuple[Formula, ...]  # The query, the weights and the key.
    value: Value
    scorers: int
    tallies: Exchange
    keys: History
    scores: History

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,)

    def seen(self, position: int) -> int:
        """While all are chosen, none is scored."""
        groups = (position + 1) // self.keys.every
        return groups * (groups > self.value.width)


Task = Projection | Attention | LatentAttention | Select | Route


def gathers(task: Task) -> list[Gather]:
    terms = (term for formula in task.formulas for term in formula.terms)
    return list(dict.fromkeys(term.attribute for term in terms if isinstance(term.attribute, Gather)))


def awaited(task: Task) -> list[Value]:
    """What it reads from exchanges."""
    values = [value for formula in task.formulas for value in formula.attributes("received")]
    values += (value for gather in gathers(task) for value in gather.sources)
    values += [task.chosen] if isinstance(task, LatentAttention) and task.chosen else []
    return list(dict.fromkeys(values))


def histories(task: Task) -> list[History]:
    if isinstance(task, LatentAttention):
        return list(filter(None, (task.entries, task.summaries)))
    if isinstance(task, Select):
        return [task.keys, task.scores]
    return list(filter(None, [*(gather.history for gather in gathers(task)), *(value.recall for value in task.values)]))
