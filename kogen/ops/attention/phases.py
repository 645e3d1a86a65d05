"""Attention's prefill kernels."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from kogen.ir.geometry import ceil_div, round_up
from kogen.ir.library import Library
from kogen.ir.prefill import Accesses, Buffer, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ops.heads.attending import sink_libraries
from kogen.ops.heads.formulas import prefill_head_view
from kogen.target.isa import MMA_COLUMNS, MMA_ROWS

if TYPE_CHECKING:
    from kogen.ops.attention.task import AttentionTask

_TEMPLATE = "ops/attention/phases.j2"


def _libraries(task: AttentionTask, holds_queries: bool = True) -> list[Library]:
    values = {**task.features, "reloaded_queries": not holds_queries}
    return [Library(90, "ops/attention/prefill_append.j2"), Library(91, "ops/attention/prefill_attention.j2", values)]


def plan_append(task: AttentionTask, name: str, scope: PrefillScope) -> Append:
    queries = scope.buffer(f"{name}_queries", task.heads * round_up(task.head_dim, scope.lanes), "bf16")
    split = Split(scope.warps, groups=task.heads + 2 * task.kv_heads)
    return Append(scope.names.new(f"{name}_heads"), split, scope.reads(task.formulas), {}, task, queries)


def plan_attend(append: Append, name: str, scope: PrefillScope) -> Attend:
    task = append.task
    token_tiles, slices, holds_queries = _shape_of_warp(task.head_dim, scope)
    split = Split(token_tiles * MMA_ROWS, task.kv_heads, task.heads // task.kv_heads * slices, scope.warps)
    name, writes = scope.names.new(name), scope.buffers_of(task.values)
    return Attend(name, split, {}, writes, task, append.name, append.queries, token_tiles, slices, holds_queries)


def _shape_of_warp(head_dim: int, scope: PrefillScope) -> tuple[int, int, bool]:
    """A warp's MMA tiles of tokens, the slices of a head whose sums fit in registers, and if its queries do too."""
    room = scope.held_registers // scope.mma_registers * 3 // 4  # The rest is for scores.
    queries, sums = ceil_div(head_dim, MMA_COLUMNS), ceil_div(head_dim, MMA_ROWS)
    if queries >= room:
        return 1, ceil_div(sums, max(1, room - 2)), False  # Two MMA tiles of queries are on their way.
    return 2 if 2 * (queries + sums) <= room else 1, ceil_div(sums, room - queries), True


@dataclass(frozen=True)
class Append(PrefillPhase):
    """Makes the queries, and appends the keys and values to the cache."""

    task: AttentionTask
    queries: Buffer

    fills_state = True

    def other_accesses(self) -> Accesses:
        return Accesses((), [self.queries])

    def faults(self, chunk: int) -> Iterable[str]:
        return ()

    def facts(self, lanes: int) -> Iterable[str]:
        yield f"template=heads heads={self.task.heads}/{self.task.kv_heads}x{self.task.head_dim}"
        yield f"units={self.task.units} cache_offset={self.task.paging.offset}"

    def equations(self) -> list[str]:
        return self.task.equations()

    def code(self, lanes: int) -> PhaseCode:
        task = self.task
        bounds = pairwise(accumulate((task.heads, task.kv_heads, task.kv_heads), initial=0))
        sources = [
            {"part": part, "first": first, "end": end, **prefill_head_view("head", formula, self.reads, task.head_dim)}
            for part, formula, (first, end) in zip(("query", "key", "value"), task.sources, bounds, strict=True)
        ]
        view = {"name": self.name, "task": task, "queries": self.queries, "sources": sources}
        return PhaseCode(_TEMPLATE, "append", view, [*sink_libraries(None), *_libraries(task)])


@dataclass(frozen=True)
class Attend(PrefillPhase):
    """A warp has `token_tiles` MMA tiles of tokens of one head, and one of `slices` slices of its dimensions.

    `append` names the phase that made its queries.
    """

    task: AttentionTask
    append: str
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
        view = {"phase": self, **self.task.window_view, "result": self.writes[self.task.value]}
        libraries = [*sink_libraries(self.task.sinks), *_libraries(self.task, self.holds_queries)]
        return PhaseCode(_TEMPLATE, "attend", view, libraries)
