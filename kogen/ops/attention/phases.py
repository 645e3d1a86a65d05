"""Attention's prefill kernels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from kogen.ir.formula import Formula
from kogen.ir.geometry import ceil_div, round_up
from kogen.ir.library import Library
from kogen.ir.prefill import Accesses, Buffer, Buffers, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.task import View
from kogen.ops.heads.attending import sink_libraries
from kogen.ops.heads.formulas import prefill_head_view
from kogen.target.isa import MMA_COLUMNS, MMA_ROWS

if TYPE_CHECKING:
    from kogen.ops.attention.task import AttentionTask

TEMPLATE = "ops/attention/phases.j2"
APPEND = Library(90, "ops/attention/prefill_append.j2")
PARTS = ("query", "key", "value")


def warp_heads(head_dim: int, lanes: int) -> int:
    """How many heads a warp makes together, within 64 registers."""
    return next((count for count in (8, 4, 2) if count * ceil_div(head_dim, lanes) <= 64), 1)


def sizes_view(task: AttentionTask, lanes: int) -> View:
    return {"warp_heads": warp_heads(task.head_dim, lanes)}


def head_maker(part: str, formula: Formula, reads: Buffers, head_dim: int) -> View:
    return {"part": part, **prefill_head_view("head", formula, reads, head_dim)}


def plan_append(task: AttentionTask, name: str, scope: PrefillScope, makes_queries: bool) -> Append:
    pitch = task.heads * round_up(task.head_dim, scope.lanes)
    queries = scope.buffer(f"{name}_queries", pitch, "bf16") if makes_queries else None
    tokens, heads = scope.warps * warp_heads(task.head_dim, scope.lanes), task.heads if queries else 0
    reads = scope.reads(task.sources if queries else task.sources[1:])
    split = Split(tokens, heads + len(task.sources[1:]) * task.kv_heads)
    return Append(scope.names.new(f"{name}_heads"), split, reads, {}, task, queries)


def plan_attend(task: AttentionTask, queries: Buffer, name: str, scope: PrefillScope) -> Attend:
    token_tiles, slices, holds_queries = _shape_of_warp(task.head_dim, scope)
    split = Split(token_tiles * MMA_ROWS, task.kv_heads, task.heads // task.kv_heads * slices, scope.warps)
    name, writes = scope.names.new(name), scope.buffers_of(task.values)
    return Attend(name, split, {}, writes, task, queries, token_tiles, slices, holds_queries)


def _shape_of_warp(head_dim: int, scope: PrefillScope) -> tuple[int, int, bool]:
    """A warp's MMA tiles of tokens, the slices of a head whose sums fit in registers, and if its queries do too."""
    room = scope.held_registers // scope.mma_registers * 3 // 4  # The rest is for scores.
    queries, sums = ceil_div(head_dim, MMA_COLUMNS), ceil_div(head_dim, MMA_ROWS)
    if queries >= room:
        return 1, ceil_div(sums, max(1, room - 2)), False  # Two MMA tiles of queries are on their way.
    return 2 if 2 * (queries + sums) <= room else 1, ceil_div(sums, room - queries), True


@dataclass(frozen=True)
class Append(PrefillPhase):
    """Appends the keys and values to the cache. It also makes the `queries`, if attention does not."""

    task: AttentionTask
    queries: Buffer | None

    fills_state = True

    def other_accesses(self) -> Accesses:
        return Accesses((), [self.queries] if self.queries else [])

    def faults(self, chunk: int) -> Iterable[str]:
        return ()

    def facts(self, lanes: int) -> Iterable[str]:
        yield f"template=heads heads={self.task.heads}/{self.task.kv_heads}x{self.task.head_dim}"
        yield f"units={self.task.units} cache_offset={self.task.paging.offset}"

    def equations(self) -> list[str]:
        return self.task.equations()[0 if self.queries else 1 :]

    def code(self, lanes: int) -> PhaseCode:
        task = self.task
        parts = list(zip(PARTS, task.sources, (task.heads, task.kv_heads, task.kv_heads), strict=False))
        return append_code(self, parts if self.queries else parts[1:], task.head_dim, self.queries, lanes)


def append_code(
    phase: PrefillPhase, parts: Sequence[tuple[str, Formula, int]], head_dim: int, queries: Buffer | None, lanes: int
) -> PhaseCode:
    """Each of the `parts` is a name, a formula and a number of heads."""
    bounds = pairwise(accumulate((heads for _, _, heads in parts), initial=0))
    sources = [
        {"first": first, "end": end, **head_maker(part, formula, phase.reads, head_dim)}
        for (part, formula, _), (first, end) in zip(parts, bounds, strict=True)
    ]
    view = {"name": phase.name, "task": phase.task, "queries": queries, "sources": sources}
    view["warp_heads"] = warp_heads(head_dim, lanes)
    return PhaseCode(TEMPLATE, "append", view, [*sink_libraries(None), APPEND])


@dataclass(frozen=True)
class Attend(PrefillPhase):
    """A warp has `token_tiles` MMA tiles of tokens of one head, and one of `slices` slices of its dimensions."""

    task: AttentionTask
    queries: Buffer
    token_tiles: int
    slices: int
    holds_queries: bool

    multiplies = True

    def other_accesses(self) -> Accesses:
        return Accesses([self.queries], ())

    def faults(self, chunk: int) -> Iterable[str]:
        return ()

    def facts(self, lanes: int) -> Iterable[str]:
        yield f"template=attention {self.task.window_facts}"
        yield f"warp_tokens={self.token_tiles * MMA_ROWS} slices={self.slices}"

    def equations(self) -> list[str]:
        return [f"{self.task.value.name} = attention(query, cache)"]

    def code(self, lanes: int) -> PhaseCode:
        task = self.task
        view = {"phase": self, **task.window_view, **sizes_view(task, lanes), "result": self.writes[task.value]}
        values = {**task.features, "reloaded_queries": not self.holds_queries}
        own = Library(91, "ops/attention/prefill_attention.j2", values)
        return PhaseCode(TEMPLATE, "attend", view, [*sink_libraries(task.sinks), own])
