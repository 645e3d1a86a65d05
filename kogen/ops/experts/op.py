"""The route of a token to its experts, and the mixture of their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kogen.errors import ModelError, ScheduleError
from kogen.ir.formula import Site, Term
from kogen.ir.graph import Node, ordered
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Choice, Kind, Op, Surroundings
from kogen.ir.scope import Cut, Scope
from kogen.ir.task import Task
from kogen.ops.core.elementwise import Elementwise
from kogen.ops.core.tensor import Expert, Tensor, make, node_of, refuse
from kogen.ops.core.vectors import Vector
from kogen.ops.embedding.op import Embedding
from kogen.ops.experts.choices import Hashed, TopK, scores_of
from kogen.ops.experts.task import RouteTask
from kogen.ops.linear.op import Linear
from kogen.ops.projection.lowering import Fused


def experts(body: Callable[[Expert], Tensor], chosen: Tensor, weights: Tensor) -> Tensor:
    """The sum of `weights[e] * body(e)` over the experts that are `chosen`, by `top_k` or `hashed`.

    Only their weights are read. `body` projects one tensor, works on the results element by element, and projects
    that, with or without a bias.
    """
    mask, shares = node_of(chosen, "experts"), scores_of(weights, "experts")
    if not isinstance(mask.op, TopK | Hashed) or shares.width != mask.width:
        refuse(f"experts takes a kg.top_k or a kg.hashed, and a weight for each, not {mask.op.name} and {shares.shape}")
    count = mask.op.count if isinstance(mask.op, TopK) else mask.own_weight.shape[1]
    route = make(Route(), (mask, shares), 2 * count).node
    last, bias = _ending(node_of(body(Expert(route)), "experts"))
    hidden = last.inputs[0]
    inside = ordered([hidden], lambda node: isinstance(node.op, Linear | Vector))
    sources = {node.inputs[0] for node in inside if isinstance(node.op, Linear)}
    routes = {node.inputs[-1:] for node in (*inside, last, *bias) if isinstance(node.op, Linear | Vector)}
    if routes != {(route,)} or len(sources) != 1 or any(source.choices for source in sources):
        refuse("an expert projects one tensor, and then what it has made of the results, all with its own weights")

    weight = replace(make(ExpertWeight(), (route,), 0).node, choices=hidden.choices)
    mixed = Tensor(replace(last, inputs=((Tensor(hidden) * Tensor(weight)).node, route), choices=0))
    return mixed + Tensor(replace(bias[0], choices=0)) if bias else mixed


def _ending(result: Node) -> tuple[Node, list[Node]]:
    """An expert's last projection, and its bias if it has one."""
    summands = result.inputs if result.op == Elementwise("add") else (result,)
    last, *bias = sorted(summands, key=lambda node: not isinstance(node.op, Linear))
    if not (isinstance(last.op, Linear) and last.inputs[0].choices and all(isinstance(x.op, Vector) for x in bias)):
        refuse("an expert must end in a kg.linear, with its own weights, of a tensor that it has made")
    return last, bias


@dataclass(frozen=True)
class Route(Op):
    """From a mask and each expert's weight: the numbers of the token's experts, lowest first, then their weights."""

    name, kind, routes, shardable, exact = "route", Kind.TASK, True, False, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        mask, weights = inputs
        chosen = np.argsort(mask == 0, axis=-1, kind="stable")[..., : node.width // 2]
        return np.concatenate([chosen, np.take_along_axis(mask * weights, chosen, axis=-1)], axis=-1)

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        if around.part != "layer":
            return ModelError(f"{node.where}: kg.experts belongs inside kg.layers")
        return None if node is around.routes[0] else ModelError(f"{node.where}: a layer has one kg.experts at most")

    def choice(self, node: Node) -> Choice | None:
        mask = node.inputs[0]
        return (
            Choice(mask, mask.width, lambda evaluate: evaluate(mask.inputs[0])) if isinstance(mask.op, TopK) else None
        )

    def sensitive_inputs(self, node: Node) -> Sequence[Node]:
        return node.inputs

    def swept_inputs(self, node: Node) -> Sequence[Node]:
        return (node,)

    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        node = cuts[0].node
        count, formula = node.inputs[0].width, scope.builder().finish(node.inputs)
        for source in ordered(node.inputs, scope.values.__contains__):
            if source.width not in (0, count) or isinstance(source.op, Embedding):
                raise ScheduleError(
                    f"{source.where}: scores and weights of {count} experts come from vectors of that width, which "
                    "projections or weights give"
                )
        if (picks := scope.grid.rows * node.width // 2) > scope.grid.consumers:
            raise ScheduleError(
                f"{scope.grid.rows} rows choose {picks} experts, and each needs one of a block's "
                f"{scope.grid.consumers} consumer threads; raise warps, or use fewer rows"
            )
        name, value = scope.task_names.new("route"), scope.store(node, "route")
        scope.router = RouteTask(name, experts=count, chosen=node.width // 2, value=value, formula=formula)
        return scope.router


@dataclass(frozen=True)
class ExpertWeight(Fused):
    """The weight that the route gives each of a token's experts."""

    name, leaf = "expert_weight", True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return inputs[0][..., node.choices :, None]

    def term(self, node: Node, scope: Scope) -> Term:
        return ExpertWeightTerm()


@dataclass(frozen=True)
class ExpertWeightTerm(Term):
    kind, template, sites = "expert_weight", "ops/experts/terms.j2", (Site.OUTPUT, Site.PREFILL_ROW)

    def text(self, arguments: Sequence[str]) -> str:
        return "weights[expert]"
