"""The operators that choose a few experts for each token. Each gives a mask, which only a route may read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.errors import ModelError
from kogen.ir.formula import Site, Term
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Kind, Surroundings
from kogen.ir.scope import Scope
from kogen.ir.values import Packed
from kogen.ops.core.tensor import Ids, Parameter, Tensor, make, node_of, plain, positive, refuse, weight_of
from kogen.ops.projection.lowering import Fused

MAX_EXPERTS, MAX_CHOSEN, MAX_GROUPS = 1024, 16, 32
_TEMPLATE, _SITES = "ops/experts/terms.j2", (Site.HEAD, Site.PREFILL_HEAD)


def top_k(scores: Tensor, count: int) -> Tensor:
    """1 for the `count` highest scores, the first among equals, and 0 for the others. NaN for all if any is NaN."""
    source = scores_of(scores, "top_k")
    if positive(count, "count") > min(source.width, MAX_CHOSEN):
        refuse(f"top_k takes up to {min(source.width, MAX_CHOSEN)} of these {source.width} scores, not {count}")
    return make(TopK(int(count), source.width), (source,), source.width)


def top_groups(scores: Tensor, groups: int, count: int, best: int = 1) -> Tensor:
    """As `top_k`, for all members of the `count` best of `groups` equal groups, each rated by its `best` highest."""
    source = scores_of(scores, "top_groups")
    if positive(groups, "groups") > MAX_GROUPS or source.width % groups:
        refuse(f"{source.width} scores make up to {MAX_GROUPS} equal groups, and not {groups}")
    if positive(count, "count") > groups or positive(best, "best") > source.width // groups:
        refuse(f"cannot take {count} of {groups} groups by the best {best} of their {source.width // groups} scores")
    return make(TopGroups(int(count), int(groups), int(best)), (source,), source.width)


def hashed(ids: Ids, table: Parameter, rows: int, count: int, experts: int) -> Tensor:
    """For each of `experts`, how often it is among the `count` numbers that a [rows, count] table lists for the id.

    Such a choice needs no value, so the experts' weights are on their way from the layer's start.
    """
    if not isinstance(ids, Ids):
        refuse(f"hashed takes the model's tokens or kg.positions(), not {ids!r}")
    if positive(experts, "experts") > MAX_EXPERTS or positive(count, "count") > min(experts, MAX_CHOSEN):
        refuse(f"a token takes up to {MAX_CHOSEN} of up to {MAX_EXPERTS} experts, not {count} of {experts}")
    weight = weight_of(plain(table, "hashed"), (positive(rows, "rows"), int(count)), "table")
    return make(Hashed(), (ids.node,), int(experts), weight=replace(weight, bound=int(experts)))


def scores_of(scores: Tensor, operator: str) -> Node:
    node = node_of(scores, operator)
    if node.heads or not 0 < node.width <= MAX_EXPERTS:
        refuse(f"{operator} takes one vector a token, for up to {MAX_EXPERTS} experts, not {node.shape}")
    return node


@dataclass(frozen=True)
class Chooser(Fused):
    kind = Kind.ROW

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        if node in around.outside_routes:
            return ModelError(f"{node.where}: the result of {self.name} serves only to choose and weigh experts")
        return None


@dataclass(frozen=True)
class TopGroups(Chooser):
    """The `count` best of `groups` equal groups. A group is as good as the sum of its `best` highest elements."""

    count: int
    groups: int
    best: int = 1

    name = "top_groups"

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        if node in run.forced:
            return _mask(run.forced[node], node.width)
        (scores,) = inputs
        groups = scores.reshape(*scores.shape[:-1], self.groups, -1)
        ratings = np.sort(groups, axis=-1)[..., -self.best :].sum(axis=-1)
        picks = np.argsort(-ratings, axis=-1, kind="stable")[..., : self.count]
        mask = np.repeat(_mask(picks, self.groups), groups.shape[-1], axis=-1)
        return np.where(np.isnan(scores).any(axis=-1, keepdims=True), np.float32("nan"), mask)

    def term(self, node: Node, scope: Scope) -> Term:
        return TopGroupsTerm(self.count, self.groups, self.best)


@dataclass(frozen=True)
class TopK(TopGroups):
    """Each element is a group of its own."""

    name = "top_k"

    def term(self, node: Node, scope: Scope) -> Term:
        return TopKTerm(self.count)


def _mask(picks: NDArray[Any], width: int) -> NDArray[np.bool_]:
    return np.asarray((picks[..., None] == np.arange(width)).any(axis=-2))


@dataclass(frozen=True)
class Hashed(Chooser):
    name, leaf = "hashed", True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        lists = np.stack(run.weights(node)).reshape(run.model_lanes, *node.own_weight.shape)[:, inputs[0]]
        return (lists[..., None] == np.arange(node.width)).sum(axis=-2)

    def term(self, node: Node, scope: Scope) -> Term:
        return HashedTerm(node.inputs[0].op.name, scope.pack_weight(node), count=node.own_weight.shape[1])


@dataclass(frozen=True)
class TopKTerm(Term):
    count: int

    kind, template, sites = "top_k", _TEMPLATE, _SITES

    def text(self, arguments: Sequence[str]) -> str:
        return f"top_k({arguments[0]}, {self.count})"


@dataclass(frozen=True)
class TopGroupsTerm(Term):
    count: int
    groups: int
    best: int

    kind, template, sites = "top_groups", _TEMPLATE, _SITES

    def text(self, arguments: Sequence[str]) -> str:
        return f"top_groups({arguments[0]}, {self.count}/{self.groups}, {self.best})"


@dataclass(frozen=True)
class HashedTerm(Term):
    ids: str
    table: Packed
    count: int

    kind, template, sites = "hashed", _TEMPLATE, _SITES

    def text(self, arguments: Sequence[str]) -> str:
        return f"{self.table.name}[{self.ids}]"
