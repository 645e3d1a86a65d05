"""Latent attention's prefill kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from kogen.errors import ScheduleError
from kogen.ir.geometry import ELEMENT_BYTES, FLOAT_BYTES, ceil_div, round_up
from kogen.ir.library import Library
from kogen.ir.prefill import WAY_OUT, Accesses, Buffer, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ops.heads.attending import LONGEST_WINDOW, sink_libraries
from kogen.ops.heads.cache_rows import CACHE_SPAN
from kogen.ops.heads.vectors import VECTORS, Vector, plan_vectors
from kogen.ops.heads.warpgroups import scales_late, softmax_library
from kogen.ops.latent_attention.warpgroups import WarpgroupTile, find_tile
from kogen.ops.projection.operands import result_of
from kogen.target.isa import MMA_COLUMNS, MMA_ROWS

if TYPE_CHECKING:
    from kogen.ops.latent_attention.task import LatentAttentionTask

QUERIES = Library(91, "ops/latent_attention/prefill_queries.j2")
_LINES = Library(91, "ops/latent_attention/prefill_lines.j2")
_TEMPLATE = "ops/latent_attention/phases.j2"


def plan_phases(task: LatentAttentionTask, name: str, scope: PrefillScope, only_state: bool) -> Iterator[PrefillPhase]:
    parts, pitch = task.parts, round_up(sum(task.widths), CACHE_SPAN)
    cached = [
        Vector(part, parts[part], task.widths, 1, rows)
        for part, rows in (("entry", task.cache), ("summary", task.compressed))
        if rows
    ]
    if only_state:
        yield plan_vectors(task, name, cached, scope)
        return
    queries, made = _plan_queries(task, name, scope)
    yield plan_vectors(task, name, [*made, *cached], scope)
    tile = (find_tile(task, pitch, scope.target) if scope.warpgroups else None) or _choose_tile(task, pitch, scope)
    split = Split(1, ceil_div(task.heads, tile.lines)) if task.chosen else Split(1, 1, task.heads, tile.lines)
    result = result_of(task.value, scope) if isinstance(tile, WarpgroupTile) else scope.buffer_of(task.value)
    reads = scope.buffers_of([task.chosen] if task.chosen else [])
    yield Attend(scope.names.new(name), split, reads, {task.value: result}, task, queries, tile)


class Queries(NamedTuple):
    """The phase before may have left each head's first `given_width` elements in `given`. The rest are `made`."""

    given: Buffer | None
    given_width: int
    made: Buffer | None

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in (self.given, self.made) if buffer]

    def faults(self, phase: PrefillPhase, chunk: int, heads: int, pitch: int) -> Iterator[str]:
        for buffer, width in ((self.given, self.given_width), (self.made, pitch - self.given_width)):
            if width and not (buffer and buffer.rows >= chunk and buffer.pitch == heads * width):
                yield f"{phase.name} does not find {width} elements for each of {heads} heads, end to end"


def _plan_queries(task: LatentAttentionTask, name: str, scope: PrefillScope) -> tuple[Queries, list[Vector]]:
    given = next((buffer for buffer in scope.reads(task.sources[:1]).values() if buffer.rounded), None)
    first, given_width = (1, task.widths[0]) if given else (0, 0)
    if not (widths := task.widths[first:]):
        return Queries(given, given_width, None), []
    made = scope.buffer(f"{name}_queries", task.heads * round_up(sum(widths), CACHE_SPAN), "bf16")
    return Queries(given, given_width, made), [Vector("query", task.parts["query"][first:], widths, task.heads, made)]


@dataclass(frozen=True)
class Tile:
    """A block has `line_tiles` MMA tiles of heads, and `stages` steps of `turns` MMA tiles of entries of `pitch`."""

    line_tiles: int
    turns: int
    stages: int
    pitch: int

    @property
    def lines(self) -> int:
        return self.line_tiles * MMA_ROWS

    @property
    def entries(self) -> int:
        return self.turns * MMA_COLUMNS

    @property
    def shared_bytes(self) -> int:
        """The entries, the queries, their weights, and the state of each line's softmax."""
        elements = (self.stages * self.entries + self.lines) * self.pitch + self.lines * self.entries
        return elements * ELEMENT_BYTES + self.lines * (2 * self.turns + 1) * FLOAT_BYTES


def _choose_tile(task: LatentAttentionTask, pitch: int, scope: PrefillScope) -> Tile:
    """Copies that overlap the products come first, and then as many lines as possible for each entry."""
    room, chunk_dims = scope.target.compute.shared_bytes_per_block, 2 * scope.lanes
    sum_tiles = ceil_div(task.widths[0], scope.warps * chunk_dims) * chunk_dims // MMA_ROWS
    most = scope.held_registers // (sum_tiles * scope.mma_registers)
    most = min(most, ceil_div(task.heads, MMA_ROWS)) if task.chosen else most
    tiles = (Tile(*shape, pitch) for shape in product(range(1, most + 1), (1, 2), (1, 2)))
    fitting = [tile for tile in tiles if tile.shared_bytes <= room and tile.line_tiles * tile.turns <= scope.warps]
    if not fitting:
        raise ScheduleError(
            f"{MMA_COLUMNS} entries of {pitch} elements and their queries do not fit in the {room:,} bytes of shared "
            f"memory on {scope.target.name}; {WAY_OUT}"
        )
    return max(fitting, key=lambda tile: (tile.stages, tile.line_tiles, tile.turns))


@dataclass(frozen=True)
class Attend(PrefillPhase):
    """A block has consecutive heads of consecutive tokens or, if each token has chosen its entries, of one."""

    task: LatentAttentionTask
    queries: Queries
    tile: Tile | WarpgroupTile

    multiplies = True

    @property
    def threads(self) -> int:
        return self.tile.threads if isinstance(self.tile, WarpgroupTile) else super().threads

    @property
    def shared_bytes(self) -> int:
        return self.tile.shared_bytes

    def other_accesses(self) -> Accesses:
        return Accesses(self.queries.buffers, ())

    def faults(self, chunk: int) -> Iterable[str]:
        task, lines = self.task, self.tile.lines
        if isinstance(self.tile, WarpgroupTile):
            yield from self.tile.faults(self.name)
        yield from self.queries.faults(self, chunk, task.heads, self.tile.pitch)
        needed = chunk * -(-task.heads // lines) if task.chosen else -(-chunk * task.heads // lines)
        if (blocks := self.split.blocks(chunk)) != needed:
            yield f"{self.name} has {blocks} blocks for {needed} tiles of heads"

    def facts(self, lanes: int) -> Iterable[str]:
        template = "warpgroup_latent" if isinstance(self.tile, WarpgroupTile) else "latent"
        yield f"template={template} window={self.task.window or '-'}"
        yield f"tile={self.tile.lines}x{self.tile.entries} stages={self.tile.stages} shared_bytes={self.shared_bytes}"

    def equations(self) -> list[str]:
        chosen = f", {self.task.chosen.name}" if self.task.chosen else ""
        return [f"{self.task.value.name} = attention(query, cache{chosen})"]

    def code(self, lanes: int) -> PhaseCode:
        view = {"phase": self, "window": min(self.task.window or 0, LONGEST_WINDOW)}
        libraries = [*sink_libraries(self.task.sinks), VECTORS, QUERIES, _LINES]
        if not isinstance(self.tile, WarpgroupTile):
            own = Library(92, "ops/latent_attention/prefill_attention.j2")
            return PhaseCode(_TEMPLATE, "attend", view, [*libraries, own])
        libraries += (softmax_library(self.writes[self.task.value]), *self.tile.libraries)
        return PhaseCode(
            _TEMPLATE, "attend_by_warpgroups", view | {"scales_late": scales_late(self.task.scale)}, libraries
        )
