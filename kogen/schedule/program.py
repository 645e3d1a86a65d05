"""The schedule: an immutable description of one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from kogen.dsl.graph import GROUP_COLUMNS, Encoding, Sinkhorn, Take, Weight
from kogen.dsl.rotary import Rope
from kogen.schedule.formula import Formula
from kogen.schedule.geometry import CODE_BITS, ELEMENT_BYTES, QUAD, TILE_ROWS, ceil_div, packing, tile_bytes
from kogen.target.schema import Strategy, Target

Parts = tuple[tuple[Weight, ...], ...]


@dataclass(frozen=True)
class Packed:
    """Weights in device memory. The copy for the nth layer of a class is at `base + n * stride`.

    Each copy is a list of parts, one after the other. The matrices of a part alternate tile by tile. Experts have a
    part each, one after the other.
    """

    name: str
    base: int
    stride: int
    copies: tuple[Parts, ...]

    @property
    def first(self) -> Weight:
        return self.copies[0][0][0]


@dataclass(frozen=True)
class Lookup:
    ids: Literal["tokens", "positions"]
    table: Packed


@dataclass(frozen=True)
class Mixed:
    """The weighted sum of a row's `chosen` experts' vectors."""

    vectors: Packed
    chosen: int


@dataclass(frozen=True)
class RopeTable:
    """For `head_dim` rotated elements. `offset` counts the floats that earlier tables take for each position."""

    rope: Rope
    head_dim: int
    offset: int


@dataclass(frozen=True)
class Exchange:
    """A buffer of `words` 32-bit words in each slot, whose data carries its own ready tag.

    With several `copies`, `offset` is in the placement's region, and counts the words of one copy. If there are
    `arrivals`, that many writers also count themselves in the word at `counter`, which readers watch first.
    """

    index: int
    name: str
    offset: int
    words: int
    payload: Literal["f24+tag8", "b32+tag32"]
    copies: int
    counter: int = 0
    arrivals: int = 0


@dataclass(frozen=True)
class Ranks:
    """`count` ranks run the same kernel, each on its own weights. One launch on one GPU holds `hosted` of them.

    A message takes `link_ns`. If `emulated`, there is one GPU, whose ranks get their own messages back as the others'.
    """

    count: int = 1
    hosted: int = 1
    link_ns: float = 0.0
    emulated: bool = False

    @property
    def gpus(self) -> int:
        return self.count // self.hosted

    @property
    def present(self) -> int:
        return self.hosted if self.emulated else self.count


@dataclass(frozen=True)
class Link:
    """An exchange between ranks. Each has `slots` of `words` in its inbox, which all write and it alone polls.

    With a `period`, the model's regions but its epilogue, a region's number less `first_region` picks the slot.
    Otherwise a vote of all ranks lies between two uses.
    """

    index: int
    name: str
    offset: int
    words: int
    slots: int
    payload: Literal["f24+tag8", "b32+tag32"]
    period: int = 0
    first_region: int = 0


@dataclass(frozen=True)
class RankSum:
    """The sum, in the ranks' order, of the `width` elements that each sent `delay` regions earlier."""

    link: Link
    width: int
    delay: int
    own: bool

    @property
    def name(self) -> str:
        return f"{'all' if self.own else 'other'}_ranks({self.link.name}{f', -{self.delay}' * bool(self.delay)})"


@dataclass(frozen=True)
class History:
    """A part of a request's cache, with a row of `row_bytes` for `every` positions.

    For each page of context, earlier parts take `offset` bytes, and each of its `layers` takes `page_bytes`.
    """

    offset: int
    page_bytes: int
    layers: int
    row_bytes: int
    every: int = 1


@dataclass(frozen=True)
class Value:
    """A [rows, width] vector, sharded over the blocks that compute it.

    An `exchange` replicates it to other blocks; `kept` is the offset of the owner's own fp32 copy in shared memory.
    `node` is its place among its region's nodes, and `trace` its offset in a trace of one position. A `link` takes each
    element to its owner in every rank. With `slots`, each row has that many: one for each of its experts. In the
    last layer, owners also put it in `recall`, for an MTP layer.
    """

    name: str
    width: int
    role: Literal["local", "carry_in", "carry_out", "logits"]
    exchange: Exchange | None
    kept: int | None
    node: int
    trace: int
    link: Link | None = None
    slots: int = 0
    recall: History | None = None

    @property
    def size(self) -> int:
        return self.width * (self.slots or 1)


@dataclass(frozen=True)
class Gather:
    """An element of a vector of `width`, made from other places of the `sources`, or from a `history`."""

    width: int
    sources: tuple[Value, ...]
    settings: Take | Sinkhorn | Packed | None
    history: History | None = None


@dataclass(frozen=True)
class Reduction:
    name: str
    op: str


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


@dataclass(frozen=True)
class Routine:
    """The tasks of the prologue, the epilogue or a class of like layers. `regions` index `Graph.regions`."""

    name: str
    regions: tuple[int, ...]
    tasks: tuple[Task, ...]


@dataclass(frozen=True)
class Grid:
    blocks: int  # Of a rank.
    warps: int  # That compute.
    feeder_warps: int  # That fill the ring.
    lanes: int
    rows: int
    launch_registers: int  # What every thread starts with. With bulk copies, feeders then hand some to the others.
    feeder_registers: int
    registers: int
    batch_loads: int  # The 16-byte loads that a thread may hold while it waits.
    held_fragments: int  # The same, for fragments of a KV page.
    narrow: bool = False  # Whether any weights are.

    @property
    def consumers(self) -> int:
        return self.warps * self.lanes

    @property
    def threads(self) -> int:
        return self.consumers + self.feeder_warps * self.lanes

    @property
    def stage_columns(self) -> int:
        return self.consumers * QUAD

    @property
    def stage_bytes(self) -> int:
        """Of a place in the ring. Narrow weights bring their scales."""
        return max(map(self.coded_stage_bytes, (None, *GROUP_COLUMNS) if self.narrow else (None,)))

    def coded_stage_bytes(self, encoding: Encoding | None) -> int:
        return tile_bytes(packing(encoding) * self.stage_columns, self.lanes, encoding)

    @property
    def operand_stage_bytes(self) -> int:
        return self.rows * self.stage_columns * ELEMENT_BYTES


@dataclass(frozen=True)
class Stream:
    """With `bulk`, one thread has stages copied into the ring. With `direct`, `stage_warps` feeder warps load a stage
    into their registers, `stage_loads` loads a lane, and store it when its place in the ring is free."""

    strategy: Strategy
    ring_stages: int
    copies_in_flight: int
    prefetch_stages: int
    prefetch_gap_cycles: int
    poll_delay_cycles: int
    stage_warps: int
    stage_loads: int
    taken_together: int = 1  # Of the stages that a task holds.


@dataclass(frozen=True)
class Placement:
    """How the work follows the chip. All of it affects speed alone.

    Consecutive roles of a launch share one of `xcds` dies, and those of a rank one of `l2s` caches.
    Exchanges that every block reads have `copies`,
    interleaved in pieces so that each lies in one IOD. Within a page, bit n of a piece's number is flipped where the
    address has odd parity under `flips[n]`.
    """

    xcds: int
    l2s: int
    copies: int
    piece_bytes: int
    page_bytes: int
    flips: tuple[int, ...]


@dataclass(frozen=True)
class SharedMemory:
    """The sizes of a block's buffers, and the bytes that they take together."""

    workspace_bytes: int  # A projection's operand or attention's buffers, by turns.
    dot_tiles: int
    reductions: int
    kept_floats: int
    total_bytes: int


Drafter = Literal["lookup", "model", "mtp"]


@dataclass(frozen=True)
class Batch:
    """What a step's rows are for: the requests in `seats`, and up to `drafts` guessed tokens after each."""

    seats: int
    drafter: Drafter | None = None
    drafts: int = 0


@dataclass(frozen=True)
class Schedule:
    """Without a `batch`, the kernel serves one request.

    A `draft` is a second model in the same kernel. It has its own routines, packed weights and vocabulary. Its memory
    follows the first model's, and every total counts both. The grid and all sizes are those of one rank.
    """

    target: Target
    weight_type: Literal["bf16", "fp16"]
    grid: Grid
    stream: Stream
    placement: Placement
    shared: SharedMemory
    routines: tuple[Routine, ...]  # The prologue, the classes of layer, the epilogue.
    packed: tuple[Packed, ...]
    exchanges: tuple[Exchange, ...]  # The vote is last.
    rope_tables: tuple[RopeTable, ...]
    vocabulary: int
    weight_bytes: int
    exchange_bytes: int  # Of those with one copy.
    copied_bytes: int  # Of all copies of the others.
    cache_bytes_per_page: int
    trace_floats: int
    batch: Batch | None = None
    draft: Schedule | None = None
    ranks: Ranks = Ranks()
    links: tuple[Link, ...] = ()  # The shortlist and the vote are last.
    inbox_bytes: int = 0

    @property
    def models(self) -> tuple[Schedule, ...]:
        return (self, self.draft) if self.draft else (self,)

    @property
    def seats(self) -> int:
        return self.batch.seats if self.batch else 1

    @property
    def shares_pages(self) -> bool:
        """Whether a block reads KV pages that another wrote in the same launch, which takes two fences a step."""
        latent = any(isinstance(task, LatentAttention) for model in self.models for _, task in model.tasks())
        return latent or (self.grid.rows > 1 and self.cache_bytes_per_page > 0)

    @property
    def routes(self) -> list[Route]:
        return [task for model in self.models for _, task in model.tasks() if isinstance(task, Route)]

    @property
    def link_kind(self) -> str:
        return "emulated" if self.ranks.emulated else self.target.link.kind if self.ranks.gpus > 1 else "memory"

    @property
    def own_logits(self) -> int:
        """Rank n has those from n times this."""
        return self.routines[-1].tasks[-1].values[0].width

    @property
    def logit_pitch(self) -> int:
        return max(model.own_logits for model in self.models)

    @property
    def layers(self) -> int:
        return self.routines[-1].regions[0] - 1

    @property
    def embedded(self) -> int:
        """The token ids that it can read. They may be more than it can write."""
        terms = (term for _, task in self.tasks() for formula in task.formulas for term in formula.terms)
        lookups = (term.attribute for term in terms if isinstance(term.attribute, Lookup))
        return min(one.table.first.shape[0] for one in lookups if one.ids == "tokens")

    def tasks(self) -> Iterator[tuple[Routine, Task]]:
        return ((routine, task) for routine in self.routines for task in routine.tasks)

    def bytes_per_token(self, position: int, requests: int = 1, taken: Mapping[str, float] | None = None) -> int:
        """What a step must read on a GPU: the weights it uses, without padding, and the keys and values it sees.

        `taken` has the experts that a step reads in a layer of each routine. Without it, chance decides.
        """
        total = 0.0
        for routine, task in self.tasks():
            experts = next((one.distinct(requests) for one in routine.tasks if isinstance(one, Route)), 1)
            experts = (taken or {}).get(routine.name, experts)
            vectors = {vector for formula in task.formulas for vector in formula.attributes("vector")}
            used = [vector.first for vector in vectors]
            if isinstance(task, Attention):
                seen = sum(task.seen(position, member) for member in range(len(routine.regions)))
                total += 2 * requests * task.kv_heads * task.head_dim * seen * ELEMENT_BYTES
            elif isinstance(task, LatentAttention | Select):
                width = task.head_dim if isinstance(task, Select) else sum(task.widths)
                total += requests * width * task.seen(position) * len(routine.regions) * ELEMENT_BYTES
            elif isinstance(task, Projection) and task.weights:
                used += (weight for part in task.weights.copies[0] for weight in part)
            used += (one.first for formula in task.formulas for one in formula.attributes("expert_vector"))
            used += (one.vectors.first for formula in task.formulas for one in formula.attributes("mixed_vector"))
            lookups = {lookup for formula in task.formulas for lookup in formula.attributes("lookup")}
            size = sum(_stored_bytes(weight) * (experts if weight.experts else 1) for weight in used)
            size += sum(lookup.table.first.columns for lookup in lookups) * ELEMENT_BYTES
            total += size * len(routine.regions)
        return round(total) * self.ranks.hosted

    def __str__(self) -> str:
        from kogen.schedule.listing import listing

        return listing(self)


def _stored_bytes(weight: Weight) -> float:
    """As a checkpoint has it. The scales of FP8 are too few to count."""
    elements = weight.rows * (weight.columns if weight.role == "matrix" else 1)
    return elements * (CODE_BITS[weight.encoding] / 8 + (weight.encoding == "mxfp4") / GROUP_COLUMNS["mxfp4"])
