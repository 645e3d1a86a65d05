"""Attention over the KV cache of an earlier layer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kogen.errors import ModelError, ScheduleError
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import HeadShape, Op, Surroundings
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.scope import Cut, Scope
from kogen.ir.state import State
from kogen.ir.task import Description, Task, TaskCode, View, field_values
from kogen.ops.attention.op import Attention
from kogen.ops.attention.shares import unit_pairs
from kogen.ops.attention.task import AttentionTask
from kogen.ops.core.elementwise import times_one
from kogen.ops.core.tensor import Tensor, headed, make, refuse
from kogen.ops.heads.attending import partials_exchange
from kogen.ops.heads.formulas import head_formula
from kogen.ops.heads.op import OnHeads
from kogen.ops.heads.sharing import Origin, Provider, find_origin, find_provider

# With these alike, a block reads only the fresh keys that it stored itself in the earlier layer.
_LAYOUT = ("heads", "kv_heads", "head_dim", "units", "units_per_l2", "splits", "slices", "short_window", "paging")


def shared_attention(q: Tensor, name: str) -> Tensor:
    """The latest `attention` of an earlier layer that was `shared_as` this name, with other queries."""
    query = headed(q, "shared_attention")
    origin, _, node = find_origin(name, Attention, "kg.attention")
    theirs, key = node.inputs[:2]
    if query.shape != theirs.shape:
        refuse(f"shared_attention needs queries like those of layer {origin.layer}, {theirs.shape}, not {query.shape}")
    return make(SharedAttention(origin, query.heads // key.heads), (query,), node.width)


@dataclass(frozen=True)
class SharedAttention(OnHeads):
    """Each KV head serves a `group` of query heads."""

    origin: Origin
    group: int

    name, principal = "shared_attention", True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return run.shared[self.origin.name](inputs[0])

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        return around.outside_layers(node, "attention")

    def head_shape(self, node: Node) -> HeadShape:
        (query,) = node.inputs
        return HeadShape(query.heads, max(1, query.heads // self.group), query.width)

    def with_owner(self, node: Node) -> Node:
        return times_one(node)

    def common_form(self) -> Op:
        return replace(self, origin=Origin(self.origin.name))

    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        node = cuts[0].node
        origins = [twin.op.origin for twin in scope.kind.twins[node] if isinstance(twin.op, SharedAttention)]
        provider = find_provider(node, origins, scope)
        theirs = provider.task
        assert isinstance(theirs, AttentionTask)
        if node.inputs[0].heads != theirs.heads:
            raise ScheduleError(
                f"{node.where}: a rank has {node.inputs[0].heads} query heads here, but {theirs.heads} in the layer "
                "that shares its KV cache; make the queries of both in the same way"
            )
        pairs = unit_pairs(theirs.head_dim, theirs.unit_heads, scope.grid)
        own: dict[str, Any] = {
            "name": scope.task_names.new("attention"),
            "sources": (head_formula(node.inputs[0], scope),),
            "partials": partials_exchange(theirs.units, pairs, theirs.splits, scope) if theirs.partials else None,
            "value": scope.store(node, "attended"),
            "layers": scope.layers,
            "windows": theirs.windows and tuple(theirs.windows[member] for member in provider.members),
        }
        same = field_values(theirs)
        return SharedAttentionTask(**same | own, provider=provider)


@dataclass(frozen=True)
class SharedAttentionTask(AttentionTask):
    """It has only queries. Its blocks are laid out as its provider's are, and so its knobs are those too."""

    provider: Provider

    @property
    def states(self) -> Sequence[State]:
        return ()

    @property
    def knobs(self) -> Mapping[str, int | str | None]:
        return {}

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        yield from super().faults(routine, schedule)
        yield from self.provider.faults(routine, schedule)
        if any(getattr(self, name) != getattr(self.provider.task, name) for name in (*_LAYOUT, "shares_kv")):
            yield "a block would read keys that another wrote in this step, with no fence between them"

    def describe(self, schedule: Schedule) -> Description:
        own = super().describe(schedule)
        return own._replace(facts=f"{own.facts} kv=shared")

    def code(self, name: str, grid: Grid) -> TaskCode:
        own = super().code(name, grid)
        return own._replace(view=own.view | {"kv_layers": self.provider.members})

    @property
    def window_view(self) -> View:
        return super().window_view | {"kv_layers": self.provider.members}
