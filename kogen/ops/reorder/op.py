"""With act-order, the columns that share a scale are scattered. The device holds them together, so the input follows.

No model calls it. models/quantising.py puts it before such matrices.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.ir.formula import Site, Term
from kogen.ir.geometry import stored_bytes
from kogen.ir.graph import Node
from kogen.ir.library import Library
from kogen.ir.meaning import Interpreter
from kogen.ir.scope import Scope
from kogen.ir.terms import GatherTerm
from kogen.ir.values import Packed
from kogen.ir.weights import Share, Weight
from kogen.ops.core.gather import Gather


def reorder(x: Node, groups: str, where: str) -> Node:
    """The tensor of the name `groups` has the group of each element of `x`."""
    order = Weight((groups,), (x.width,), "table", stop=x.width, bound=x.width, by_group=True)
    return Node(Reorder(), (x,), x.width, weight=order, where=where)


@dataclass(frozen=True)
class Reorder(Gather):
    """Element n is the source's `weight[n]`.

    A rank's share of the source has parts of all groups. There it falls away, and the matrix takes 16 bits.
    """

    name, stored, shardable, falls_away_in_shards = "reorder", True, True, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return inputs[0][..., run.weights(node)[0].astype(np.intp)]

    def axis_inputs(self, node: Node) -> Sequence[Node]:
        return node.inputs

    def shard(self, node: Node, share: Share | None, input_share: Share | None, port: int) -> Node:
        return node.inputs[0] if share else node

    def term(self, node: Node, scope: Scope) -> Term:
        return ReorderTerm(node.width, self.sources(node, scope), scope.pack_weight(node))


@dataclass(frozen=True)
class ReorderTerm(GatherTerm):
    order: Packed

    kind, template, sites, loads = "reorder", "ops/reorder/terms.j2", (Site.OUTPUT, Site.PREFILL_ROW), 2

    @property
    def prefill_libraries(self) -> Sequence[Library]:
        return ()

    def text(self, arguments: Sequence[str]) -> str:
        return f"{self.sources[0].name}[{self.order.name}]"

    def weight_bytes(self, experts: float) -> float:
        return stored_bytes(self.order.first)
