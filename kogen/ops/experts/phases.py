"""The router's prefill kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kogen.ir.library import Library
from kogen.ir.prefill import Accesses, Buffers, PhaseCode, PrefillPhase, Routing, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.task import Router
from kogen.ops.heads.formulas import HEADS, prefill_head_view

ROUTER = Library(84, "ops/experts/router.j2")
_TEMPLATE = "ops/experts/phases.j2"
_LIBRARIES = (
    HEADS,
    ROUTER,
    Library(85, "core/scan.j2"),
    Library(86, "ops/experts/prefill_sort.j2"),
    Library(87, "ops/experts/prefill_experts.j2"),
)
_WORD_BYTES = 4


def plan_routing(task: Router, name: str, scope: PrefillScope) -> Iterator[PrefillPhase]:
    scope.routing = routing = Routing(
        task,
        picks=scope.buffer(f"{name}_picks", task.chosen, "i32"),
        weights=scope.buffer(f"{name}_weights", task.chosen, "f32"),
        lists=scope.buffer(f"{name}_lists", scope.chunk, "i32", task.experts),
        counts=scope.buffer(f"{name}_counts", 1, "i32", task.experts),
    )
    yield Choose(scope.names.new(name), Split(scope.warps), scope.reads(task.formulas), {}, task, routing=routing)
    split = Split(scope.chunk, groups=task.experts)
    yield Sort(scope.names.new(f"{name}_sort"), split, {}, {}, task, scope.warps, routing=routing)


@dataclass(frozen=True)
class Choose(PrefillPhase):
    """Makes each row's picks and their weights."""

    task: Router

    @property
    def traced(self) -> Buffers:
        return {**self.reads, self.task.value: self.routing.picks} if self.routing else {}

    def other_accesses(self) -> Accesses:
        return Accesses((), [self.routing.picks, self.routing.weights] if self.routing else [])

    def faults(self, chunk: int) -> Iterable[str]:
        return () if self.routing else [f"{self.name} has no routing"]

    def facts(self, lanes: int) -> Iterable[str]:
        return [f"template=route experts={self.task.chosen}/{self.task.experts}"]

    def equations(self) -> list[str]:
        return self.task.equations()

    def code(self, lanes: int) -> PhaseCode:
        (formula,) = self.task.formulas
        view = {"name": self.name, "routing": self.routing, **prefill_head_view("router", formula, self.reads, None)}
        return PhaseCode(_TEMPLATE, "choose", view, _LIBRARIES)


@dataclass(frozen=True)
class Sort(PrefillPhase):
    """Lists each expert's picks. A block has one expert, and a word of shared memory for each of its `warps`."""

    task: Router
    warps: int

    @property
    def shared_bytes(self) -> int:
        return self.warps * _WORD_BYTES

    def other_accesses(self) -> Accesses:
        if not self.routing:
            return Accesses((), ())
        return Accesses([self.routing.picks, self.routing.weights], [self.routing.lists, self.routing.counts])

    def faults(self, chunk: int) -> Iterable[str]:
        if not self.routing:
            yield f"{self.name} has no routing"
        elif (blocks := self.split.blocks(chunk)) != self.routing.task.experts:
            yield f"{self.name} has {blocks} blocks for {self.routing.task.experts} experts"
        elif self.routing.picks.pitch > self.routing.task.chosen:
            yield f"{self.name} reads the picks as one row, but {self.routing.picks.name} has gaps"

    def facts(self, lanes: int) -> Iterable[str]:
        return [f"template=sort experts={self.task.chosen}/{self.task.experts}"]

    def equations(self) -> list[str]:
        return ["lists[expert] = its picks"]

    def code(self, lanes: int) -> PhaseCode:
        return PhaseCode(_TEMPLATE, "sort", {"name": self.name, "routing": self.routing}, _LIBRARIES)
