"""Mixtures of experts: choosing a few for each token, and mixing their results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kogen.dsl.graph import Choice, Node, ordered
from kogen.dsl.tensor import Expert, Ids, Parameter, Tensor, make, node_of, plain, positive, refuse, weight_of

MAX_EXPERTS, MAX_CHOSEN, MAX_GROUPS = 1024, 16, 32


def top_k(scores: Tensor, count: int) -> Tensor:
    """1 for the `count` highest scores, the first among equals, and 0 for the others. NaN for all if any is NaN."""
    source = _scores(scores, "top_k")
    if positive(count, "count") > min(source.width, MAX_CHOSEN):
        refuse(f"top_k takes up to {min(source.width, MAX_CHOSEN)} of these {source.width} scores, not {count}")
    return make("top_k", (source,), source.width, attribute=Choice(int(count), source.width))


def top_groups(scores: Tensor, groups: int, count: int, best: int = 1) -> Tensor:
    """As `top_k`, for all members of the `count` best of `groups` equal groups, each rated by its `best` highest."""
    source = _scores(scores, "top_groups")
    if positive(groups, "groups") > MAX_GROUPS or source.width % groups:
        refuse(f"{source.width} scores make up to {MAX_GROUPS} equal groups, and not {groups}")
    if positive(count, "count") > groups or positive(best, "best") > source.width // groups:
        refuse(f"cannot take {count} of {groups} groups by the best {best} of their {source.width // groups} scores")
    return make("top_groups", (source,), source.width, attribute=Choice(int(count), int(groups), int(best)))


def hashed(ids: Ids, table: Parameter, rows: int, count: int, experts: int) -> Tensor:
    """For each of `experts`, how often it is among the `count` numbers that a [rows, count] table lists for the id.

    Such a choice needs no value, so the experts' weights are on their way from the layer's start.
    """
    if not isinstance(ids, Ids):
        refuse(f"hashed takes the model's tokens or kg.positions(), not {ids!r}")
    if positive(experts, "experts") > MAX_EXPERTS or positive(count, "count") > min(experts, MAX_CHOSEN):
        refuse(f"a token takes up to {MAX_CHOSEN} of up to {MAX_EXPERTS} experts, not {count} of {experts}")
    weight = weight_of(plain(table, "hashed"), (positive(rows, "rows"), int(count)), "table")
    return make("hashed", (ids.node,), int(experts), attribute=replace(weight, bound=int(experts)))


def experts(body: Callable[[Expert], Tensor], chosen: Tensor, weights: Tensor) -> Tensor:
    """The sum of `weights[e] * body(e)` over the experts that are `chosen`, by `top_k` or `hashed`.

    Only their weights are read. `body` projects one tensor, works on the results element by element, and projects
    that, with or without a bias.
    """
    mask, shares = node_of(chosen, "experts"), _scores(weights, "experts")
    if mask.op not in ("top_k", "hashed") or shares.width != mask.width:
        refuse(f"experts takes a kg.top_k or a kg.hashed, and a weight for each, not {mask.op} and {shares.shape}")
    # A route has the numbers of a token's experts, lowest first, and then their weights.
    route = make(
        "route", (mask, shares), 2 * (mask.attribute.count if mask.op == "top_k" else mask.attribute.shape[1])
    ).node
    last, bias = _ending(node_of(body(Expert(route)), "experts"))
    hidden = last.inputs[0]
    inside = ordered([hidden], lambda node: node.op in ("linear", "vector"))
    sources = {node.inputs[0] for node in inside if node.op == "linear"}
    routes = {node.inputs[-1] for node in (*inside, last, *bias) if node.op in ("linear", "vector")}
    if routes != {route} or len(sources) != 1 or any(source.slots for source in sources):
        refuse("an expert projects one tensor, and then what it has made of the results, all with its own weights")

    weight = replace(make("expert_weight", (route,), 0).node, slots=hidden.slots)
    mixed = Tensor(replace(last, inputs=((Tensor(hidden) * Tensor(weight)).node, route), slots=0))
    return mixed + Tensor(replace(bias[0], slots=0)) if bias else mixed


def _ending(result: Node) -> tuple[Node, list[Node]]:
    """An expert's last projection, and its bias if it has one."""
    last, *bias = sorted(result.inputs, key=lambda node: node.op) if result.op == "add" else (result,)
    if last.op != "linear" or not last.inputs[0].slots or any(node.op != "vector" for node in bias):
        refuse("an expert must end in a kg.linear, with its own weights, of a tensor that it has made")
    return last, bias


def _scores(scores: Tensor, operator: str) -> Node:
    node = node_of(scores, operator)
    if node.heads or not 0 < node.width <= MAX_EXPERTS:
        refuse(f"{operator} takes one vector a token, for up to {MAX_EXPERTS} experts, not {node.shape}")
    return node
