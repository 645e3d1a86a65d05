"""The all-gather: every rank places its shard among zeros, and an all-reduce follows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.ir.formula import Term
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.terms import GatherTerm
from kogen.ir.weights import Share
from kogen.ops.core.gather import Gather
from kogen.ops.lanes.op import all_reduce

Spans = tuple[tuple[int, int], ...]


def all_gather(shard: Node, share: Share, port: int) -> Node:
    """The whole vector in every rank. Of the ranks that have the same span, the first gives it."""
    spans = tuple(span if span not in share.spans[:rank] else (0, 0) for rank, span in enumerate(share.spans))
    return all_reduce(Node(Place(spans), (shard,), max(stop for _, stop in spans), where=shard.where), port)


@dataclass(frozen=True)
class Place(Gather):
    """Each rank's span has the first elements of its input. The others are zero."""

    spans: Spans

    name = "place"

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        placed = np.zeros(run.shape(node), np.float32)
        for rank, (start, stop) in enumerate(self.spans):
            placed[rank, :, start:stop] = inputs[0][rank, :, : stop - start]
        return placed

    def term(self, node: Node, scope: Scope) -> Term:
        return PlaceTerm(node.width, self.sources(node, scope), self.spans)


@dataclass(frozen=True)
class PlaceTerm(GatherTerm):
    spans: Spans

    kind, template = "place", "ops/lanes/terms.j2"

    def text(self, arguments: Sequence[str]) -> str:
        return f"place({self.sources[0].name})"

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        starts, stops = zip(*sorted(span for span in self.spans if span[0] < span[1]), strict=True)
        if (*starts, self.width) != (0, *stops):
            yield f"the ranks' shards of {self.sources[0].name} overlap or leave a gap"
        if any(stop - start > self.sources[0].width for start, stop in self.spans):
            yield f"it waits for elements past the end of {self.sources[0].name}, which nothing writes"
