"""The schedule: an immutable description of one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from kogen.ir.encoding import Encoding
from kogen.ir.formula import terms_of
from kogen.ir.geometry import ELEMENT_BYTES, MAX_ROWS, QUAD, is_scaled, packing, stored_bytes, tile_bytes
from kogen.ir.graph import TokenBlock
from kogen.ir.head_filter import HeadFilter
from kogen.ir.state import CacheLayout, Recall
from kogen.ir.task import Router, Task, all_states
from kogen.ir.values import Exchange, Link, Packed, RopeTable, Value
from kogen.target.isa import Strategy
from kogen.target.schema import Target


@dataclass(frozen=True)
class Ranks:
    """`count` ranks run the same kernel, each on its own weights. One launch on one GPU holds `hosted` of them.

    A message takes `link_ns`, and `word_ns` more for each word that a rank sends to all. If `emulated`, there is one
    GPU, whose ranks get their own messages back as the others'.
    """

    count: int = 1
    hosted: int = 1
    link_ns: float = 0.0
    emulated: bool = False
    word_ns: float = 0.0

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

    @property
    def result(self) -> Value:
        """The residual that it hands on, or the logits."""
        return self.tasks[-1].values[0]

    @property
    def context_tasks(self) -> int:
        """In the prologue of a block's drafter, so many come before the block's own."""
        return max((number + 1 for number, task in enumerate(self.tasks) if task.stores_context), default=0)

    @property
    def router(self) -> Router | None:
        return next((task.router for task in self.tasks if task.router), None)

    def settings_of(self, task: Task) -> list[str]:
        return [line for name, line in self.settings if name == task.name]


@dataclass(frozen=True)
class Grid:
    blocks: int  # Of a rank.
    warps: int  # That compute.
    producer_warps: int  # That fill the ring.
    lanes: int
    rows: int
    launch_registers: int  # What every thread starts with. With TMA copies, producers then hand some on.
    producer_registers: int
    registers: int
    batch_loads: int  # The 16-byte loads that a thread may hold while it waits.
    held_fragments: int  # The same, for fragments of a KV page.
    routed: bool = False  # Whether it streams experts.
    encodings: tuple[Encoding, ...] = ()  # Of its quantised weights.
    long_places: bool = False  # Whether the ring's places have grown for an encoding whose bits do not divide 16.
    saves_registers: bool = False  # Whether tasks give up overlap to need fewer registers.

    @property
    def quantised(self) -> bool:
        return bool(self.encodings)

    @property
    def scaled(self) -> bool:
        return any(map(is_scaled, self.encodings))

    @property
    def unscaled(self) -> bool:
        return not all(map(is_scaled, self.encodings))

    @property
    def encoding_templates(self) -> list[str]:
        return list(dict.fromkeys(encoding.template for encoding in self.encodings))

    @property
    def consumers(self) -> int:
        return self.warps * self.lanes

    @property
    def threads(self) -> int:
        return self.consumers + self.producer_warps * self.lanes

    @property
    def stage_columns(self) -> int:
        return self.consumers * QUAD

    @property
    def stage_bytes(self) -> int:
        """Of a place in the ring. Quantised weights bring their scales."""
        return max(map(self.encoded_stage_bytes, (None, *self.encodings)))

    def encoded_stage_bytes(self, encoding: Encoding | None) -> int:
        return tile_bytes(self.packing(encoding) * self.stage_columns, self.lanes, encoding)

    def packing(self, encoding: Encoding | None) -> int:
        return packing(encoding, self.long_places)

    @property
    def operand_stage_bytes(self) -> int:
        return self.rows * self.stage_columns * ELEMENT_BYTES


@dataclass(frozen=True)
class Stream:
    """With `bulk`, one thread starts TMA copies into the ring, or several do `in_turns`. With `direct`, `stage_warps`
    producer warps load a stage into their registers, `stage_loads` loads a lane, and store it once it has room."""

    strategy: Strategy
    ring_stages: int
    copies_in_flight: int
    prefetch_stages: int
    prefetch_gap_cycles: int
    poll_delay_cycles: int
    stage_warps: int
    stage_loads: int
    taken_together: int = 1  # Of the stages that a task holds.
    in_turns: bool = False  # Whether each TMA copy in flight has a producer warp of its own.
    # If not 0, a copy may start with that many in flight once it is late. Memory brings every block 4 KiB in
    # `pace_cycles`, and a copy takes `read_cycles`.
    most_copies: int = 0
    pace_cycles: int = 0
    read_cycles: int = 0
    early_stages: int = 0  # Of the next layer's first task, which move to registers before a route.
    early_copies: int = 0  # That may be in flight for those, if fewer than for others.
    extra_copy_from: int = 0  # If not 0, one more copy may be in flight from this stage of each task on.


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
    """What a step's rows are for: the requests in `slots` batch slots, and up to `drafts` draft tokens for each."""

    slots: int
    drafter: Drafter | None = None
    drafts: int = 0

    @property
    def rows(self) -> int:
        return min(MAX_ROWS, self.slots * (1 + self.drafts))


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
    cache: CacheLayout
    trace_floats: int
    embedded: int  # The token ids that it can read. They may be more than it can write.
    printer: Callable[[Schedule], str] = field(compare=False, repr=False)
    batch: Batch | None = None
    draft: Schedule | None = None
    ranks: Ranks = Ranks()
    links: tuple[Link, ...] = ()  # The shortlist and the vote are last.
    inbox_bytes: int = 0
    recurrent_bytes: int = 0  # Of one request, whatever its context.
    recall: Recall | None = None  # What the model keeps for its drafter.
    lag: int = 0  # A drafter with 1 reads each token at the position before it, with what it recalls of that one.
    token_map: Packed | None = None  # A drafter's logit n is that of the model's token n + token_map[n].
    block: TokenBlock | None = None  # Of a drafter that makes all its drafts in one pass.
    # Given this schedule, makes the one that prefill is planned from. That one has none.
    plain: Callable[[Schedule], Schedule] | None = field(default=None, compare=False, repr=False)

    @property
    def models(self) -> tuple[Schedule, ...]:
        return (self, self.draft) if self.draft else (self,)

    @property
    def slots(self) -> int:
        return self.batch.slots if self.batch else 1

    @property
    def drafts_of_each(self) -> int:
        """The drafts that a step has rows for when every batch slot has a request."""
        return min(self.batch.drafts, self.grid.rows // self.slots - 1) if self.batch else 0

    @property
    def feeds_back(self) -> bool:
        """Whether it is a drafter that drafts on from its own result."""
        return any(routine.result.fed_back for routine in self.routines)

    @property
    def shares_pages(self) -> bool:
        """Whether a block reads KV pages that another wrote in the same launch, which takes two fences a step."""
        read_by_others = any(state.owner == "readers" for task in self.all_tasks for state in task.states)
        return read_by_others or (self.grid.rows > 1 and self.cache.is_paged)

    @property
    def fence_period(self) -> int:
        """The positions from one pair of fences to the next, or 0. With one row, only full spans change hands."""
        in_spans = any(state.owner == "block_of_span" for task in self.all_tasks for state in task.states)
        return 1 if self.shares_pages else self.grid.lanes if in_spans else 0

    @property
    def needs_snapshots(self) -> bool:
        """Whether this model, its draft model apart, has a state that cannot be truncated."""
        return any(state.rollback == "snapshot" for _, task in self.tasks() for state in all_states(task))

    @property
    def all_tasks(self) -> list[Task]:
        """With those of the draft model."""
        return [task for model in self.models for _, task in model.tasks()]

    @property
    def sampling_exchanges(self) -> tuple[Exchange, ...]:
        """The vote and, unless it crosses ranks, the shortlist."""
        return self.exchanges[-1:] if self.links else self.exchanges[-2:]

    @property
    def bound_by_code(self) -> bool:
        """Whether its layers take longer to fetch than calls would."""
        return bool(self.routes) and self.ranks.count > 1

    @property
    def routes(self) -> list[Router]:
        return [task.router for task in self.all_tasks if task.router]

    @property
    def link_kind(self) -> str:
        return "emulated" if self.ranks.emulated else self.target.link.kind if self.ranks.gpus > 1 else "memory"

    @property
    def head_filter(self) -> HeadFilter | None:
        stream = self.routines[-1].tasks[-1].stream
        return stream.filter if stream else None

    @property
    def own_logits(self) -> int:
        """Rank n has those from n times this."""
        return self.routines[-1].result.width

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

    def knob(self, name: str) -> int | None:
        """The highest value that a task has for it, or None if it steers no task."""
        values = (task.knobs.get(name) for _, task in self.tasks())
        return max((value for value in values if isinstance(value, int)), default=None)

    def tasks(self) -> Iterator[tuple[Routine, Task]]:
        return ((routine, task) for routine in self.routines for task in routine.tasks)

    def bytes_per_token(
        self, position: int, requests: int = 1, taken: Mapping[str, float] | None = None, filtered: bool = True
    ) -> int:
        """What a step must read on a GPU: the weights it uses, without padding, and the keys and values it sees.

        `taken` has the experts that a step reads in a layer of each routine. Without it, chance decides. Unless
        the step is `filtered`, it reads the full head; one of several requests always does.
        """
        total = 0.0
        for routine, task in self.tasks():
            experts = (taken or {}).get(routine.name, routine.router.distinct(requests) if routine.router else 1)
            size = sum(term.weight_bytes(experts) for term in terms_of(task.formulas))
            for weight in (weight for part in task.stream.weights.copies[0] for weight in part) if task.stream else ():
                size += stored_bytes(weight) * (experts if weight.experts else 1)
            total += size * len(routine.regions)
            total += requests * sum(task.state_bytes_read(position, member) for member in range(len(routine.regions)))
        if self.head_filter and filtered and requests == 1:
            full = self.own_logits * self.head_filter.columns * ELEMENT_BYTES
            total += self.head_filter.bytes_read(self.own_logits) - full
        return round(total) * self.ranks.hosted

    def __str__(self) -> str:
        return self.printer(self)
