"""Attention's prefill kernels."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from kogen.errors import ScheduleError
from kogen.ir.geometry import ceil_div, round_up
from kogen.ir.library import Library
from kogen.ir.prefill import WAY_OUT, Accesses, Buffer, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ops.heads.attending import sink_libraries
from kogen.ops.heads.formulas import prefill_head_view
from kogen.target.isa import MMA_COLUMNS, MMA_ROWS

if TYPE_CHECKING:
    from kogen.ops.attention.task import AttentionTask

_TEMPLATE = "ops/attention/phases.j2"
_LIBRARIES = (Library(90, "ops/attention/prefill_append.j2"), Library(91, "ops/attention/prefill_attention.j2"))


def plan_append(task: AttentionTask, name: str, scope: PrefillScope) -> Append:
    queries = scope.buffer(f"{name}_queries", task.heads * round_up(task.head_dim, scope.lanes), "bf16")
    split = Split(scope.warps, groups=task.heads + 2 * task.kv_heads)
    return Append(scope.names.new(f"{name}_heads"), split, scope.reads(task.formulas), {}, task, queries)


def plan_attend(append: Append, name: str, scope: PrefillScope) -> Attend:
    task = append.task
    token_tiles, slices = _shape_of_warp(task.head_dim, scope)
    split = Split(token_tiles * MMA_ROWS, task.kv_heads, task.heads // task.kv_heads * slices, scope.warps)
    name, writes = scope.names.new(name), scope.buffers_of(task.values)
    return Attend(name, split, {}, writes, task, append.name, append.queries, token_tiles, slices)


def _shape_of_warp(head_dim: int, scope: PrefillScope) -> tuple[int, int]:
    """A warp's MMA tiles of tokens and the slices of a head, such that its queries and sums stay in registers."""
    room = scope.held_registers // scope.mma_registers * 3 // 4  # The rest is for scores.
    queries, sums = ceil_div(head_dim, MMA_COLUMNS), ceil_div(head_dim, MMA_ROWS)
    if queries >= room:
        raise ScheduleError(
            f"a head has {head_dim} dimensions, and prefill has registers for {(room - 1) * MMA_COLUMNS} on "
            f"{scope.target.name}; {WAY_OUT}"
        )
    return 2 if 2 * (queries + sums) <= room else 1, ceil_div(sums, room - queries)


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
        yield f"units={self.task.units} cache_offset={self.task.cache_offset}"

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
        return PhaseCode(_TEMPLATE, "append", view, [*sink_libraries(None), *_LIBRARIES])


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
        return PhaseCode(_TEMPLATE, "attend", view, [*sink_libraries(self.task.sinks), *_LIBRARIES])
