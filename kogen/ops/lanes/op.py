"""The operators in which ranks meet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.ir.formula import Constant, Term
from kogen.ir.graph import Message, Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Kind
from kogen.ir.scope import Scope
from kogen.ir.terms import AllReduced, DelayedSum
from kogen.ir.weights import Share
from kogen.ops.projection.lowering import Fused


@dataclass(frozen=True)
class AllReduce(Fused):
    """The sum of the node's `message` over the ranks."""

    name, kind, leaf, shardable, principal = "lane_sum", Kind.ALL_REDUCE, True, False, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        if node.own_message.absent:
            return np.zeros(run.shape(node), np.float32)
        kept = (inputs[0] if node.own_message.own else np.delete(inputs[0], lane, 0) for lane in range(run.model_lanes))
        return np.stack([lanes.sum(axis=0) for lanes in kept])

    def axis_inputs(self, node: Node) -> Sequence[Node]:
        return ()

    def varies(self, node: Node, inputs_vary: bool) -> bool:
        return not node.own_message.own

    def term(self, node: Node, scope: Scope) -> Term:
        message = node.own_message
        kind = DelayedSum if message.delay else AllReduced
        link = scope.link_of(node)
        return kind(link, node.width, message.delay, message.own, optional=message.optional) if link else Constant(0.0)


def all_reduce(part: Node, port: int) -> Node:
    """The sum of every rank's `part`, which is sent and awaited in the same region."""
    return Node(AllReduce(), (part,), part.width, message=Message(port, 0, True, part), where=part.where)


@dataclass(frozen=True)
class LaneConcat(Fused):
    """Nothing is moved: each lane's input is its share of the result."""

    name, joins_lanes = "lane_concat", True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return np.broadcast_to(np.concatenate(list(inputs[0]), axis=1), run.shape(node))

    def axis_inputs(self, node: Node) -> Sequence[Node]:
        return ()

    def varies(self, node: Node, inputs_vary: bool) -> bool:
        return False

    def shard(self, node: Node, share: Share | None, input_share: Share | None, port: int) -> Node:
        return node.inputs[0]
