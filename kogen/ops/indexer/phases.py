"""The indexer's prefill kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kogen.ir.geometry import ceil_div, round_up
from kogen.ir.library import Library
from kogen.ir.prefill import Accesses, Buffer, Buffers, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ops.heads.cache_rows import CACHE_SPAN
from kogen.ops.heads.vectors import VECTORS, Vector, plan_vectors
from kogen.target.isa import MMA_COLUMNS, MMA_ROWS

if TYPE_CHECKING:
    from kogen.ops.indexer.task import IndexerTask

_STEP_TILES = 4
_STEP = _STEP_TILES * MMA_ROWS  # The groups that a warp scores at a time.
_MOST_SPARE = 2048  # Candidates beyond those that will be chosen. With more, they are thinned out less often.
TALLY_ROUNDS, TALLY_BINS = 3, 256  # The lowest score that is chosen is found a byte at a time.
_WORD_BYTES = 4
_LIBRARIES = (
    VECTORS,
    Library(85, "core/scan.j2"),
    Library(93, "ops/indexer/prefill_select.j2", {"tally_rounds": TALLY_ROUNDS, "tally_bins": TALLY_BINS}),
)


def plan_phases(task: IndexerTask, name: str, scope: PrefillScope) -> Iterator[PrefillPhase]:
    (query, shares, key), count = task.sources, task.value.width
    queries = scope.buffer(f"{name}_queries", task.heads * round_up(task.head_dim, CACHE_SPAN), "bf16")
    weights = scope.buffer(f"{name}_weights", round_up(task.heads, MMA_ROWS), "f32")
    vectors = (
        Vector("query", (query,), (task.head_dim,), task.heads, queries),
        Vector("weights", (shares,), (task.heads,), 1, weights),
        Vector("key", (key,), (task.head_dim,), 1, task.keys),
    )
    yield (made := plan_vectors(task, name, vectors, scope))
    room = count + min(count, _MOST_SPARE) + _STEP
    candidates = scope.buffer(f"{name}_candidates", 2 * room, "i32")
    fitting = scope.held_registers // (ceil_div(task.head_dim, MMA_COLUMNS) * scope.mma_registers)
    held = max(tiles for tiles in (1, 2, _STEP_TILES) if tiles <= max(1, fitting))
    writes: Buffers = {task.value: scope.lasting_buffer(task.value, f"{name}_chosen", count, "i32")}
    name, split = scope.names.new(name), Split(scope.warps)
    yield Select(name, split, {}, writes, task, made.reads, queries, weights, candidates, room, held)


@dataclass(frozen=True)
class Select(PrefillPhase):
    """A warp has one token, `room` for its `candidates`, and `held_tiles` MMA tiles of keys in its registers.

    The `queries` and their `weights` were made of the `inputs`. Later layers may read its choice.
    """

    task: IndexerTask
    inputs: Buffers
    queries: Buffer
    weights: Buffer
    candidates: Buffer
    room: int
    held_tiles: int

    multiplies = True

    @property
    def shared_bytes(self) -> int:
        return self.split.tokens * TALLY_BINS * _WORD_BYTES

    @property
    def traced(self) -> Buffers:
        return {**self.inputs, **self.writes}

    def other_accesses(self) -> Accesses:
        return Accesses([self.queries, self.weights], [self.candidates])

    def faults(self, chunk: int) -> Iterable[str]:
        yield from self.size_faults(self.candidates, chunk, 2 * self.room)
        yield from self.size_faults(self.weights, chunk, -(-self.task.heads // MMA_ROWS) * MMA_ROWS)

    def facts(self, lanes: int) -> Iterable[str]:
        return [f"template=select chosen={self.task.value.width} candidates={self.room} held_tiles={self.held_tiles}"]

    def equations(self) -> list[str]:
        return [f"{self.task.value.name} = select(query, weights, keys)"]

    def code(self, lanes: int) -> PhaseCode:
        return PhaseCode("ops/indexer/phases.j2", "select", {"phase": self}, _LIBRARIES)
