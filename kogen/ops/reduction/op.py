"""A reduction along the last axis. Over a whole row it is a sweep of a projection, and over a head a warp does it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from kogen.ir.formula import Site, Term
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Kind
from kogen.ir.scope import Scope
from kogen.ir.weights import UNLISTED, Share
from kogen.ops.core.tensor import Tensor, make, node_of, refuse
from kogen.ops.lanes.gathering import all_gather
from kogen.ops.projection.lowering import Fused


def row_sum(x: Tensor) -> Tensor:
    """The sum along the last axis. It broadcasts back in element-wise work."""
    return _reduce("sum", x)


def row_max(x: Tensor) -> Tensor:
    return _reduce("max", x)


def _reduce(rule: Literal["sum", "max"], x: Tensor) -> Tensor:
    node = node_of(x, f"row_{rule}")
    if not node.width:
        refuse(f"row_{rule} of {node.shape}: it is already one number a row")
    return make(Reduce(rule), (node,), 0, node.heads)


@dataclass(frozen=True)
class WarpReduction(Term):
    rule: str

    macro, template, sites = "reduce", "ops/reduction/terms.j2", (Site.HEAD, Site.PREFILL_HEAD)

    @property
    def kind(self) -> str:
        return self.rule


@dataclass(frozen=True)
class Reduce(Fused):
    rule: Literal["sum", "max"] = field(metadata=UNLISTED)  # The equations give it.

    kind, gathers_shards = Kind.ROW, True

    @property
    def name(self) -> str:
        return self.rule

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return (np.sum if self.rule == "sum" else np.max)(inputs[0], axis=-1, keepdims=True)

    def shard(self, node: Node, share: Share | None, input_share: Share | None, port: int) -> Node:
        if node.heads or not input_share:
            return super().shard(node, share, input_share, port)
        return replace(node, inputs=(_whole(node.inputs[0], input_share, port),))

    def term(self, node: Node, scope: Scope) -> Term:
        return WarpReduction(self.rule)


def _whole(shard: Node, share: Share, port: int) -> Node:
    """Work on one vector, such as its square, is done after the all-gather, so that it needs no task of its own."""
    vectors = {source for source in shard.inputs if source.width}
    if not shard.op.elementwise or shard.weight or len(vectors) != 1:
        return all_gather(shard, share, port)
    whole = _whole(vectors.pop(), share, port)
    return replace(shard, width=whole.width, inputs=tuple(whole if x.width else x for x in shard.inputs))
