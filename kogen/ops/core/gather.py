"""What the operators have in common whose elements come from other places of a vector, or from earlier tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kogen.ir.graph import Node
from kogen.ir.op import Kind
from kogen.ir.scope import Scope
from kogen.ir.values import Value
from kogen.ops.projection.lowering import Fused


@dataclass(frozen=True)
class Gather(Fused):
    """Its inputs are stored, and the owner of an element reads what it needs of them. Every rank computes all of it."""

    kind, leaf, shardable = Kind.GATHER, True, False

    def axis_inputs(self, node: Node) -> Sequence[Node]:
        return ()

    def reads_parts(self, node: Node) -> bool:
        return True

    def stored_inputs(self, node: Node) -> Sequence[Node]:
        return node.inputs

    def sources(self, node: Node, scope: Scope) -> tuple[Value, ...]:
        return tuple(scope.values[source] for source in node.inputs)
