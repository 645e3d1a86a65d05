"""Prefill's plan: an immutable description of the kernels that read a prompt in wide chunks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from kogen.schedule.geometry import ELEMENT_BYTES, ceil_div, round_up
from kogen.schedule.program import Routine, Schedule
from kogen.schedule.tasks import Attention, Output, Projection, Route, Task
from kogen.schedule.values import RankSum, Reduction, Value

PATCH_ROWS, PATCH_COLUMNS = 16, 32  # What one patch product takes of the tokens, and of the weights.
STEP_COLUMNS = 2 * PATCH_COLUMNS
LANE_COLUMNS = 8
_ELEMENT_BYTES = {"f32": 4, "i32": 4, "bf16": ELEMENT_BYTES, "fp16": ELEMENT_BYTES}
Element = Literal["f32", "i32", "bf16", "fp16"]


@dataclass(frozen=True)
class Buffer:
    """[rows, pitch] elements of the scratch memory. One that other ranks read has `slots`, as its link does."""

    name: str
    offset: int
    rows: int
    pitch: int
    element: Element
    slots: int = 1

    @property
    def slot_bytes(self) -> int:
        return self.rows * self.pitch * _ELEMENT_BYTES[self.element]

    @property
    def end(self) -> int:
        return self.offset + self.slots * self.slot_bytes


Buffers = Mapping[Value | Reduction | RankSum, Buffer]


@dataclass(frozen=True)
class Split:
    """Every `tokens` tokens make `jobs` jobs in each of `groups` groups. A block has `block_jobs` of one group."""

    tokens: int
    groups: int = 1
    jobs: int = 1
    block_jobs: int = 1

    def blocks(self, count: int) -> int:
        return self.groups * ceil_div(ceil_div(count, self.tokens) * self.jobs, self.block_jobs)


@dataclass(frozen=True)
class ExpertSplit(Split):
    """Every `tokens` picks of one expert make a job in each group. There are blocks for the worst routing."""

    experts: int = 1
    chosen: int = 1

    def blocks(self, count: int) -> int:
        picks = count * self.chosen
        used = min(self.experts, picks)
        return self.groups * min((picks + used * (self.tokens - 1)) // self.tokens, used * ceil_div(count, self.tokens))


@dataclass(frozen=True)
class Routing:
    """A pick is one of a row's chosen experts, and has the number row * chosen + slot.

    `picks` and `weights` are [rows, chosen]. For each expert, `lists` has its picks in order, and `counts` how many.
    """

    task: Route
    picks: Buffer
    weights: Buffer
    lists: Buffer
    counts: Buffer


def made_columns(value: Value) -> int:
    """What a product writes of a row. An expert's hidden row is an operand, so it has zeros up to a whole patch."""
    return round_up(value.width, PATCH_COLUMNS) if value.slots else value.width


@dataclass(frozen=True)
class Tiling:
    """A block's warps stand `warps_down` deep along the tokens, and `warps_across` along the weight rows.

    Each has `token_patches` by `row_patches` patches of each matrix. Shared memory holds `stages` steps.
    """

    warps_down: int
    warps_across: int
    token_patches: int
    row_patches: int
    matrices: int
    stages: int

    @property
    def tokens(self) -> int:
        return self.warps_down * self.token_patches * PATCH_ROWS

    @property
    def strip_rows(self) -> int:
        return self.warps_across * self.row_patches * PATCH_ROWS

    @property
    def weight_rows(self) -> int:
        return self.strip_rows * self.matrices

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.tokens + self.weight_rows) * STEP_COLUMNS * ELEMENT_BYTES

    def strips(self, output: Output) -> int:
        return ceil_div(made_columns(output.value), self.strip_rows)


@dataclass(frozen=True)
class Phase:
    """One kernel. `reads` and `writes` have the buffers of values and of reductions.

    It has a `routing` if it makes or uses the layer's choice of experts.
    """

    name: str
    split: Split
    reads: Buffers
    writes: Buffers
    task: Task
    routing: Routing | None = field(default=None, kw_only=True)

    @property
    def shared_bytes(self) -> int:
        return 0

    @property
    def reads_peers(self) -> bool:
        """If so, every rank must have finished the phases before it."""
        return any(isinstance(item, RankSum) for item in self.reads)


@dataclass(frozen=True)
class Sweeps(Phase):
    """A task's sweeps, which end in its `operand` or, for a map, in its outputs.

    For each of the task's formulas that runs here, `batches` has the pieces that a lane loads together.
    """

    task: Projection
    operand: Buffer | None
    batches: tuple[int, ...]


@dataclass(frozen=True)
class Combine(Sweeps):
    """Sums each row's `parts`, one for each of its picks, and then works out the task's output."""

    parts: Buffer


@dataclass(frozen=True)
class Product(Phase):
    """If the task has a route, a tile's rows are picks of one expert, and the result has a row for each pick."""

    task: Projection
    operand: Buffer
    tiling: Tiling

    @property
    def shared_bytes(self) -> int:
        return self.tiling.shared_bytes


@dataclass(frozen=True)
class Choose(Phase):
    """Makes each row's picks and their weights."""

    task: Route


@dataclass(frozen=True)
class Sort(Phase):
    """Lists each expert's picks. A block has one expert, and a word of shared memory for each of its `warps`."""

    task: Route
    warps: int

    @property
    def shared_bytes(self) -> int:
        return self.warps * _ELEMENT_BYTES["i32"]


@dataclass(frozen=True)
class Heads(Phase):
    """Makes the queries, and appends the keys and values to the cache."""

    task: Attention
    queries: Buffer


@dataclass(frozen=True)
class Attend(Phase):
    """A warp has `token_patches` patches of tokens of one head, and one of `slices` slices of its dimensions."""

    task: Attention
    queries: Buffer
    token_patches: int
    slices: int


@dataclass(frozen=True)
class Loop:
    """The phases of a routine, and the buffers that last only while one of its regions runs."""

    routine: Routine
    phases: tuple[Phase, ...]
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Prefill:
    """A pass reads up to `chunk` tokens. It ends with the model's last append to the cache, `last` in `last_region`."""

    schedule: Schedule
    chunk: int
    threads: int
    tokens: Buffer
    carry: Buffer
    sent: tuple[Buffer, ...]
    loops: tuple[Loop, ...]
    last_region: int
    last: Phase
    scratch_bytes: int

    @property
    def phases(self) -> tuple[Phase, ...]:
        return tuple(phase for loop in self.loops for phase in loop.phases)

    @property
    def shared_bytes(self) -> int:
        return max(phase.shared_bytes for phase in self.phases)

    def launches(self) -> Iterator[tuple[Phase, int, int]]:
        """A pass's phases in order, each with its region and that one's number within its class."""
        places = {region: (loop, n) for loop in self.loops for n, region in enumerate(loop.routine.regions)}
        for region in range(self.last_region + 1):
            loop, member = places[region]
            for phase in loop.phases:
                yield phase, region, member
                if region == self.last_region and phase is self.last:
                    return

    def __str__(self) -> str:
        from kogen.schedule.prefill_listing import listing

        return listing(self)
