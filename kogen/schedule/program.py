"""The schedule: an immutable description of one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from kogen.dsl.graph import GROUP_COLUMNS, Encoding, Weight
from kogen.schedule.geometry import CODE_BITS, ELEMENT_BYTES, QUAD, packing, tile_bytes
from kogen.schedule.tasks import (
    Attention,
    LatentAttention,
    Projection,
    Route,
    Select,
    Task,
)
from kogen.schedule.values import (
    Exchange,
    Link,
    Lookup,
    Packed,
    RopeTable,
)
from kogen.target.schema import Strategy, Target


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
class Routine:
    """The tasks of the prologue, the epilogue or a class of like layers. `regions` index `Graph.regions`.

    `settings` has the name of a task and a line of text for each of its operators' settings.
    """

    name: str
    regions: tuple[int, ...]
    tasks: tuple[Task, ...]
    settings: tuple[tuple[str, str], ...]

    def settings_of(self, task: Task) -> list[str]:
        return [line for name, line in self.settings if name == task.name]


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
    encodings: tuple[Encoding, ...] = ()  # Of its narrow weights.

    @property
    def narrow(self) -> bool:
        return bool(self.encodings)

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
        return max(map(self.coded_stage_bytes, (None, *self.encodings)))

    def coded_stage_bytes(self, encoding: Encoding | None) -> int:
        return tile_bytes(packing(encoding) * self.stage_columns, self.lanes, encoding)

    @property
    def operand_stage_bytes(self) -> int:
        return self.rows * self.stage_columns * ELEMENT_BYTES


@dataclass(frozen=True)
class Stream:
    """With `bulk`, one thread has stages copied into the ring, or several do `in_turns`. With `direct`, `stage_warps`
    feeder warps load a stage into their registers, `stage_loads` loads a lane, and store it when its place is free."""

    strategy: Strategy
    ring_stages: int
    copies_in_flight: int
    prefetch_stages: int
    prefetch_gap_cycles: int
    poll_delay_cycles: int
    stage_warps: int
    stage_loads: int
    taken_together: int = 1  # Of the stages that a task holds.
    in_turns: bool = False  # Whether each bulk copy in flight has a feeder of its own.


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
    def sampled_vocabulary(self) -> int:
        """The tokens that can be sampled. Ranks that are only emulated have none."""
        return min(self.vocabulary, self.ranks.present * self.own_logits)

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
