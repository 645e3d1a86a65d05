"""A weight with one number for each head."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kogen.ir.formula import Site, Term
from kogen.ir.geometry import stored_bytes
from kogen.ir.graph import Node
from kogen.ir.scope import Scope
from kogen.ir.values import Packed
from kogen.ops.core.tensor import Parameter, Tensor, headed, make, plain, positive, refuse, weight_of
from kogen.ops.heads.op import HeadNumbers


def per_head(weight: Parameter, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """One number for each head of `like`, which broadcasts over that head. It is stored as a vector, or in `shape`."""
    count = headed(like, "per_head").heads
    stored = tuple(positive(size, "each size of shape") for size in shape or (count,))
    if math.prod(stored) != count:
        refuse(f"a weight of shape {list(stored)} has no number for each of {count} heads")
    return make(PerHead(), (), 0, count, weight_of(plain(weight, "per_head"), stored, "table"))


@dataclass(frozen=True)
class PerHeadLoad(Term):
    packed: Packed

    kind, template, sites = "per_head", "ops/heads/terms.j2", (Site.HEAD, Site.PREFILL_HEAD)

    def text(self, arguments: Sequence[str]) -> str:
        return f"{self.packed.name}[head]"

    def weight_bytes(self, experts: float) -> float:
        return stored_bytes(self.packed.first)


@dataclass(frozen=True)
class PerHead(HeadNumbers):
    name, leaf = "per_head", True

    def term(self, node: Node, scope: Scope) -> Term:
        return PerHeadLoad(scope.pack_weight(node))
