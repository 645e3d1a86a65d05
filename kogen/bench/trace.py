"""Runs the kernel so that it records every stored value, and finds each value's node."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from kogen.bench.choices import Array, Taken
from kogen.engine.runner import Runner
from kogen.ir.graph import Graph, Node
from kogen.runtime.prefill import Record
from kogen.schedule.passes.sharding import shard_for


@dataclass(frozen=True)
class Traced:
    """`values` is [ranks, tokens, width], with an axis for the choices if the node has any."""

    region: int
    routine: str
    task: str
    node: Node
    values: Array

    @property
    def numbers(self) -> Array:
        """Of a choice."""
        return self.values[..., : self.node.width // 2] if self.node.op.routes else self.values


@dataclass(frozen=True)
class Trace:
    """`graph` is the one that each rank runs. `prefilled` has prefill's choices, and what they were made of."""

    graph: Graph
    logits: Array
    values: list[Traced]
    prefilled: dict[Node, Array]

    @property
    def choices(self) -> list[Traced]:
        """Those that rest on scores, in the order of the graph."""
        return [one for one in self.values if one.node.op.choice(one.node)]

    @property
    def taken(self) -> list[Taken]:
        choices = ((one, one.node.op.choice(one.node)) for one in self.values)
        return [Taken(one.numbers[0].astype(np.int64), choice.experts) for one, choice in choices if choice]


def trace(graph: Graph, runner: Runner, tokens: Sequence[int], prefilled: int = 0) -> Trace:
    """The first `prefilled` tokens have no logits, and no values but their choices.

    Those are -1 in the layers that prefill skips, where no later token depends on them.
    """
    schedule, memory = runner.resident.schedule, runner.memory
    recording = runner.launches.kernels.prefills[0].recording() if prefilled else nullcontext(Record())
    with memory.borrow(4 * len(tokens) * schedule.trace_floats) as addresses, recording as record:
        logits = runner.logits(list(tokens), trace=addresses, prefilled=prefilled)
        floats = memory.gather(addresses, (len(tokens), schedule.trace_floats))
    floats[:, :prefilled] = -1
    ranks, values = shard_for(graph, schedule.ranks, schedule.target), []
    known = {ranks.regions[n].nodes[value.node]: np.concatenate(passes, 1) for (n, value), passes in record.items()}
    for index, region in enumerate(ranks.regions):
        routine = next(routine for routine in schedule.routines if index in routine.regions)
        nodes = region.nodes
        for task in routine.tasks:
            for value in task.values:
                own = floats[:, :, value.trace + routine.regions.index(index) * value.size :][:, :, : value.size]
                shape = (value.choices, value.width) if value.choices else (value.width,)
                own = own.reshape(*own.shape[:2], *shape)
                values.append(one := Traced(index, routine.name, task.name, nodes[value.node], own))
                if one.node in known and (one.node.op.routes or one.node.op.choice(one.node)):
                    one.numbers[:, :prefilled] = known[one.node]
    return Trace(ranks, logits, values, known)
