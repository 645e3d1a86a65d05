"""How a layer finds what an earlier one shares under a name: a KV cache, or an indexer's choice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kogen.errors import ScheduleError
from kogen.ir.graph import Node
from kogen.ir.op import Op
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.task import Task
from kogen.ops.core.recording import recording
from kogen.ops.core.tensor import Tensor, refuse

_Op = TypeVar("_Op", bound=Op)


@dataclass(frozen=True)
class Origin:
    """The latest `layer` that shared something under this `name`."""

    name: str
    layer: int = 0


@dataclass(frozen=True)
class Provider:
    """The `task` that shares, which runs in `regions`. For each layer that reads it, `members` has a place in those."""

    task: Task
    regions: tuple[int, ...]
    members: tuple[int, ...]

    def faults(self, routine: Routine, schedule: Schedule) -> Iterator[str]:
        owners = (own for model in schedule.models for own, task in model.tasks() if task is self.task)
        if [own.regions for own in owners] != [self.regions]:
            yield "what it shares is written by no task of those layers"
        latest = tuple(sum(own < region for own in self.regions) - 1 for region in routine.regions)
        if self.members != latest or min(latest) < 0:
            yield "what it shares is yet to be written, or may have been rewritten"


def share(result: Tensor, name: str | None) -> Tensor:
    """While a model is traced, offers an operator's work to later layers, if it has a name."""
    if name is not None:
        record = recording.get(None)
        if not (isinstance(name, str) and name.isidentifier() and name.isascii() and record):
            refuse(f"shared_as takes a name of letters, digits and underscores, within a model, not {name!r}")
        if name in record.shared and record.shared[name][0] == len(record.regions):
            refuse(f"this layer already shares something as {name!r}")
        record.shared[name] = len(record.regions), result.node
    return result


def find_origin(name: str, kind: type[_Op], what: str) -> tuple[Origin, _Op, Node]:
    """While a model is traced: the operator that an earlier layer shared, and its node."""
    record = recording.get(None)
    region, node = record.shared.get(name, (0, None)) if record and isinstance(name, str) else (0, None)
    if not (record and node and isinstance(node.op, kind) and region < len(record.regions)):
        refuse(f"the latest {what} with shared_as={name!r} must be in an earlier layer")
    return Origin(name, region - 1), node.op, node


def provide(task: Task, name: str | None, scope: Scope) -> Task:
    if name:
        scope.context.shared[name, scope.kind.members] = task
    return task


def find_provider(node: Node, origins: Sequence[Origin], scope: Scope) -> Provider:
    """`origins` are those of the node in each layer of its class."""
    wanted = [origin.layer + 1 for origin in origins]
    for (name, regions), task in scope.context.shared.items():
        if name == origins[0].name and set(wanted) <= set(regions):
            return Provider(task, regions, tuple(map(regions.index, wanted)))
    raise ScheduleError(
        f"{node.where}: the layers that share {origins[0].name!r} with this one must be alike, also in how their "
        "weights are stored, and each must use it too; give each kind of layer a name of its own"
    )
