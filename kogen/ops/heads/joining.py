"""Joins heads into one vector again, after work such as a norm of each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

from kogen.errors import ModelError
from kogen.ir.clock import Clock
from kogen.ir.formula import Formula
from kogen.ir.geometry import ceil_div
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Surroundings
from kogen.ir.prefill import PrefillPhase
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.scope import Cut, Scope
from kogen.ir.state import State
from kogen.ir.task import Description, Reads, SharedNeeds, Task, TaskCode, Writes
from kogen.ir.values import Value
from kogen.ops.core.elementwise import times_one
from kogen.ops.core.tensor import Tensor, headed, make, refuse
from kogen.ops.heads.formulas import HEADS, head_formula, head_obstacles, head_view, takes_quads
from kogen.ops.heads.op import OnHeads
from kogen.ops.heads.storing import HeadSource, plan_stored_heads
from kogen.ops.projection.operands import result_of
from kogen.ops.rope.op import Rotation

MAX_JOINED_HEAD = 2048  # A warp holds a head in its registers.
_LONG_HEAD = 512  # Beyond it, an address for each element would fill them.


def join_heads(x: Tensor) -> Tensor:
    """The heads side by side, as one vector: the reverse of `kg.heads`. It costs an exchange."""
    source = headed(x, "join_heads")
    if source.width > MAX_JOINED_HEAD:
        refuse(f"join_heads takes heads of up to {MAX_JOINED_HEAD:,} elements, not {source.width:,}")
    return make(JoinHeads(), (source,), source.heads * source.width)


@dataclass(frozen=True)
class ByWarps(OnHeads):
    """An operator whose warps each make a part of the result from a few heads, and need nothing of each other."""

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        return around.outside_layers(node, self.name)

    def reads_parts(self, node: Node) -> bool:
        return True

    def with_owner(self, node: Node) -> Node:
        return times_one(node)


@dataclass(frozen=True)
class WarpJobs(Task):
    """A task in which warps take the jobs in turn, one block after another, and keep nothing in shared memory."""

    @property
    def reads(self) -> Reads:
        return Reads(others=(), whole=(), seldom=(), in_parts=False)

    @property
    def writes(self) -> Writes:
        return Writes(outputs=(), tiles=0, exchanges=())

    @property
    def stream(self) -> None:
        return None

    @property
    def router(self) -> None:
        return None

    def shared_memory(self, grid: Grid) -> SharedNeeds:
        return SharedNeeds(workspace_bytes=0, dot_tiles=0, reductions=0)

    def head_layout(self, schedule: Schedule, position: int) -> None:
        return None

    @property
    def knobs(self) -> Mapping[str, int | str | None]:
        return {}

    def partial_sums(self, position: int, grid: Grid) -> int:
        return 1

    def prefill_obstacles(self) -> Iterable[str]:
        return head_obstacles(self.formulas)


@dataclass(frozen=True)
class WarpTask(WarpJobs):
    """The task of an operator that is `ByWarps`."""

    sources: tuple[HeadSource, ...]
    value: Value

    @property
    def values(self) -> Sequence[Value]:
        return (self.value,)

    @property
    def formulas(self) -> Sequence[Formula]:
        return tuple(source.formula for source in self.sources)

    def equations(self) -> list[str]:
        return [source.equation for source in self.sources]


@dataclass(frozen=True)
class JoinHeads(ByWarps):
    name = "join_heads"

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return inputs[0].reshape(run.shape(node))

    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        (source,) = (node := cuts[0].node).inputs
        formula, value = head_formula(source, scope), scope.store(node, "joined")
        sources = (HeadSource(value.name, formula, source.heads, source.width),)
        return JoinTask(scope.task_names.new(self.name), sources, value, source.heads, source.width)


@dataclass(frozen=True)
class JoinTask(WarpTask):
    """A job is one head of one row."""

    heads: int
    head_dim: int

    @property
    def states(self) -> Sequence[State]:
        return ()

    def _turns(self, grid: Grid) -> int:
        return ceil_div(grid.rows * self.heads, grid.blocks * grid.warps)

    def state_bytes_read(self, position: int, member: int) -> int:
        return 0

    def cost(self, clock: Clock, position: int, member: int) -> None:
        clock.until("waiting", clock.arrival(self._turns(clock.grid) * ceil(self.head_dim / clock.grid.lanes)))

    def most_marks(self, grid: Grid) -> int:
        return 2 * self._turns(grid)

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        if self.heads * self.head_dim != self.value.width:
            yield "its heads do not write each element of its result once"

    def describe(self, schedule: Schedule) -> Description:
        blocks = min(schedule.grid.blocks, schedule.grid.rows * self.heads)
        return Description("joining", f"blocks={blocks} heads={self.heads}x{self.head_dim}", ())

    def code(self, name: str, grid: Grid) -> TaskCode:
        head = head_view("head", self.formulas[0], "")
        quads = self.head_dim > _LONG_HEAD and takes_quads(head, self.head_dim)
        view = {"name": name, "task": self, "head": {**head, "quads": quads}}
        return TaskCode("ops/heads/joining.j2", view, [HEADS], early=False)

    def prefill(self, name: str, scope: PrefillScope, only_state: bool) -> Iterable[PrefillPhase]:
        in_pairs = self.head_dim % 2 == 0 and not self.formulas[0].find(Rotation)  # A lane's elements are neighbours.
        result = result_of(self.value, scope) if in_pairs else scope.buffer_of(self.value)
        return [plan_stored_heads(self, name, self.sources, [result], scope)]
