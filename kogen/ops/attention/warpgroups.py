"""Prefill's attention on a target with wgmma."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kogen.ir.geometry import ELEMENT_BYTES, PAGE_TOKENS, TILE_ROWS, round_up
from kogen.ir.library import Library
from kogen.ir.prefill import Accesses, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.warpgroups import WARPGROUP_WARPS, WGMMA_MOST_COLUMNS, WGMMA_ROWS, Wgmma, warpgroup_library
from kogen.ops.attention.phases import APPEND, TEMPLATE, head_maker, sizes_view
from kogen.ops.heads.attending import sink_libraries
from kogen.ops.heads.warpgroups import Registers, scales_late, share_registers, softmax_library, softmax_registers
from kogen.ops.projection.operands import result_of
from kogen.target.isa import BARRIER_BYTES
from kogen.target.schema import Target

if TYPE_CHECKING:
    from kogen.ops.attention.task import AttentionTask

_SHAPES = ((3, 128), (2, 128), (2, 64))  # Consumers and positions of a tile, the fastest first.
_STAGES = (3, 2)
_PRODUCER_REGISTERS = 24
_CAP_REGISTERS = 16


class Tiling(NamedTuple):
    consumers: int
    positions: int
    stages: int
    registers: Registers
    shared_bytes: int


def find_tiling(head_dim: int, target: Target, soft_cap: bool = False) -> Tiling | None:
    """None if the target has no wgmma, or a head's sums or tiles have no room."""
    if not target.isa.has_warpgroups or head_dim > WGMMA_MOST_COLUMNS:
        return None
    padded, columns = round_up(head_dim, target.compute.lanes), round_up(head_dim, TILE_ROWS)
    for consumers, positions in _SHAPES:
        registers = share_registers(consumers, _PRODUCER_REGISTERS, target)
        if softmax_registers(positions, columns) + (_CAP_REGISTERS if soft_cap else 0) > registers.consumer:
            continue
        for stages in _STAGES:
            elements = consumers * WGMMA_ROWS * padded + stages * positions * (padded + columns)
            size = ELEMENT_BYTES * elements + 4 * stages * BARRIER_BYTES
            if size <= target.compute.shared_bytes_per_block:
                return Tiling(consumers, positions, stages, registers, size)
    return None


def plan_attend(task: AttentionTask, tiling: Tiling, name: str, scope: PrefillScope) -> WarpgroupAttend:
    split = Split(1, task.kv_heads, task.heads // task.kv_heads, tiling.consumers * WGMMA_ROWS)
    result = scope.buffer_of(task.value) if task.head_dim % scope.lanes else result_of(task.value, scope)
    reads = scope.reads(task.sources[:1])
    return WarpgroupAttend(scope.names.new(name), split, reads, {task.value: result}, task, tiling, scope.lanes)


@dataclass(frozen=True)
class WarpgroupAttend(PrefillPhase):
    """A job is one query head of one token. The phase makes its own queries."""

    task: AttentionTask
    tiling: Tiling
    lanes: int

    multiplies = True

    @property
    def threads(self) -> int:
        return (self.tiling.consumers + 1) * WARPGROUP_WARPS * self.lanes

    @property
    def shared_bytes(self) -> int:
        return self.tiling.shared_bytes

    def other_accesses(self) -> Accesses:
        return Accesses((), ())

    def faults(self, chunk: int) -> Iterable[str]:
        consumers, positions, stages, registers, _ = self.tiling
        if self.split.block_jobs != consumers * WGMMA_ROWS or self.split.groups * self.split.jobs != self.task.heads:
            yield f"{self.name} does not give each query one row of a consumer"
        if PAGE_TOKENS % positions or positions % self.lanes:
            yield f"a tile of {self.name}, of {positions} positions, is not a whole part of one page"
        if stages < 2:
            yield f"{self.name} awaits a tile's values while it holds those of the one before: a cycle of waits"
        yield from registers.faults(consumers, self.name)

    def facts(self, lanes: int) -> Iterable[str]:
        yield f"template=warpgroup_attention {self.task.window_facts}"
        yield f"tile={self.split.block_jobs}x{self.tiling.positions} stages={self.tiling.stages}"
        yield f"shared_bytes={self.shared_bytes}"

    def equations(self) -> list[str]:
        return [self.task.equations()[0], f"{self.task.value.name} = attention(query, cache)"]

    def code(self, lanes: int) -> PhaseCode:
        task = self.task
        view = {"phase": self, **task.window_view, **sizes_view(task, lanes), "result": self.writes[task.value]}
        view["query"] = head_maker("query", task.sources[0], self.reads, task.head_dim)
        view["scales_late"] = not task.soft_cap and scales_late(task.scale)
        forms = [Wgmma(self.tiling.positions, "bf16", False), Wgmma(round_up(task.head_dim, TILE_ROWS), "bf16", True)]
        own = [softmax_library(view["result"]), Library(93, "ops/attention/prefill_warpgroups.j2", task.features)]
        libraries = [warpgroup_library(forms), *sink_libraries(task.sinks), APPEND, *own]
        return PhaseCode(TEMPLATE, "attend_by_warpgroups", view, libraries)
