"""Turns a graph into the one that each rank runs.

Nodes that are joined element by element share an *axis*. An axis that starts at projections and ends in others (a
layer's heads, its MLP's columns) is dealt to the ranks: the first projections take a share of their rows, the others a
share of their columns, and a sum over the ranks follows. The logits' axis needs no sum. Every rank computes the rest.
Each expert is dealt as an MLP is, so every rank reads as much whatever the routing.

A model's lanes are ranks already, so only what they have in common is dealt.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kogen.dsl.graph import GATHERS, GROUP_COLUMNS, REDUCTIONS, Graph, LaneSum, Latent, Node, Region, Share, Weight
from kogen.errors import ModelError, ScheduleError
from kogen.schedule.geometry import ceil_div, round_up

_WHOLE = ("lane_sum", "embedding", "carry", "route", "select", *GATHERS)  # Every rank has all of these.
_STARTS = ("linear", "lane_sum", "lane_concat", "embedding", "carry", "vector", "select", *GATHERS)


def shard(graph: Graph, ranks: int) -> Graph:
    if graph.lanes not in (1, ranks):
        raise ScheduleError(f"a model of {graph.lanes} lanes cannot run beside one of {ranks} ranks")
    if ranks == 1:
        return graph
    copies: dict[Node, Node] = {}
    regions = []
    for region in graph.regions:
        varying = _varying(region) if graph.lanes > 1 else set()
        last = region is graph.epilogue
        if last and region.result in varying:
            raise ModelError(f"{region.result.where}: each lane has its own logits; join them with `sum` or `concat`")
        regions.append(_rewrite(region, _deal(region, ranks, varying, last), copies))
    return Graph(regions[0], tuple(regions[1:-1]), regions[-1], ranks, graph.vocabulary, graph.recalled)


def _varying(region: Region) -> set[Node]:
    """The nodes whose value may differ between lanes."""
    found: set[Node] = set()
    for node in region.nodes:
        if node.op == "lane_sum":
            varies = not node.attribute.own
        else:
            own = isinstance(node.attribute, Weight) and node.attribute.varies
            varies = node.op != "lane_concat" and (own or node.op == "carry" or not found.isdisjoint(node.inputs))
        found |= {node} if varies else set()
    return found


def _on_axis(node: Node) -> tuple[Node, ...]:
    """The inputs that share its axis."""
    if isinstance(node.attribute, Latent):
        inputs = node.attribute.sort(node.inputs)
        return inputs.queries + inputs.sinks
    return node.inputs if node.op not in _STARTS or node.groups > 1 else ()


def _axes(region: Region) -> list[list[Node]]:
    """In the order of their first projections. A number for a whole row, unlike one for each head, has no axis."""
    nodes = [node for node in region.nodes if node.width or node.heads]
    axis = {node: [node] for node in nodes}
    for node in nodes:
        for source in _on_axis(node):
            if source in axis and axis[source] is not axis[node]:
                axis[source] += (joined := axis[node])
                axis.update(dict.fromkeys(joined, axis[source]))
    firsts = (node for node in nodes if node.op in ("linear", "lane_concat"))
    return list({id(axis[node]): axis[node] for node in firsts}.values())


def _deal(region: Region, ranks: int, varying: set[Node], last: bool) -> dict[Node, Share]:
    """The share of each node that is dealt, in heads if it has them and else in elements."""
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in region.nodes:
        for source in node.inputs:
            users[source].append(node)
    whole = {node for _, node in region.sent} | (set() if last else {region.result})
    shares: dict[Node, Share] = {}

    def dealable(node: Node, axis: list[Node]) -> bool:
        if node in varying or node in whole or node.op in _WHOLE:
            return False
        if node.op == "linear" and node.groups == 1 and (node.inputs[0] in shares or node.inputs[0] in axis):
            return False
        for user in users[node]:
            if user.op == "linear" and (user in shares or user in varying):
                return False
            if user.op == "lane_concat" or (user.op in REDUCTIONS and not user.heads):
                return False
            if user.op in ("attention", "select", *GATHERS) and node not in _on_axis(user):
                return False
        return True

    def precedence(axis: list[Node]) -> tuple[bool, bool]:
        return not any(node.op == "lane_concat" for node in axis), region.result not in axis

    for axis in sorted(_axes(region), key=precedence):
        joins = [node for node in axis if node.op == "lane_concat"]
        headed = any(node.heads for node in axis)
        grouped = any(node.groups > 1 or isinstance(node.attribute, Latent) for node in axis)
        if grouped and not joins:
            shares |= _group_shares(axis, ranks) if all(dealable(node, axis) for node in axis) else {}
        elif all(dealable(node, axis) for node in axis) and not (joins and (headed or grouped)):
            narrow = (user.attribute.encoding for node in axis for user in users[node] if user.op == "linear")
            unit = 1 if joins else max((GROUP_COLUMNS[encoding] for encoding in narrow if encoding), default=1)
            shares |= _head_shares(axis, ranks) if headed else dict.fromkeys(axis, _even(axis[0].width, ranks, unit))
        elif joins:
            raise ModelError(
                f"{joins[0].where}: the result of `concat` may feed only element-wise work and kg.linear with what all "
                "lanes share, or be the logits"
            )
    return shares


def _even(count: int, ranks: int, unit: int = 1) -> Share:
    size = round_up(ceil_div(count, ranks), unit)
    return Share(size, tuple((min(rank * size, count), min((rank + 1) * size, count)) for rank in range(ranks)))


def _group_shares(axis: list[Node], ranks: int) -> dict[Node, Share]:
    """No share cuts through a head or a group."""
    counts = (node.heads or node.groups for node in axis if node.heads or node.groups > 1)
    units = _even(count := math.gcd(*counts), ranks)

    def share(node: Node) -> Share:
        unit = (node.heads or node.width) // count
        return Share(unit * units.size, tuple((unit * start, unit * stop) for start, stop in units.spans))

    return {node: share(node) for node in axis}


def _head_shares(axis: list[Node], ranks: int) -> dict[Node, Share]:
    """Whole KV heads go with their query heads. If there are too few, several ranks keep one and part its queries."""
    shapes = {(n.inputs[0].heads, n.inputs[1].heads, n.inputs[0].width) for n in axis if n.op == "attention"}
    if len(shapes) != 1:
        return {}
    heads, kv_heads, head_dim = shapes.pop()
    group, sharers = heads // kv_heads, max(1, ranks // kv_heads)
    keys, part = _even(kv_heads, ranks // sharers), _even(group, sharers)

    def spans() -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        for rank in range(ranks):
            first, end = keys.spans[rank // sharers] if rank // sharers < len(keys.spans) else (kv_heads, kv_heads)
            start, stop = part.spans[rank % sharers]
            yield (first, end), (first * group + start, max(first * group + start, (end - 1) * group + stop))

    def share(node: Node) -> Share:
        unit, side = 1 if node.heads else head_dim, (node.heads or node.width // head_dim) == heads
        own = tuple((unit * pair[side][0], unit * pair[side][1]) for pair in spans())
        return Share(unit * keys.size * (part.size if side else 1), own)

    return {node: share(node) for node in axis}


def _with_columns(weight: Weight, share: Share) -> Weight:
    """A matrix is widened if its shares cut through a group of its columns."""
    starts = (start for start, stop in share.spans if start < stop)
    whole = weight.encoding and all(start % GROUP_COLUMNS[weight.encoding] == 0 for start in starts)
    return replace(weight, column_share=share, encoding=weight.encoding if whole else None)


def _rewrite(region: Region, shares: Mapping[Node, Share], copies: dict[Node, Node]) -> Region:
    """`copies` has the new node for each old one, of earlier regions too."""
    ports = dict(region.sent)
    added: dict[int, Node] = {}
    for node in region.nodes:
        new, share = replace(node, inputs=tuple(copies[source] for source in node.inputs)), shares.get(node)
        if node.op == "lane_concat":
            new = new.inputs[0]
        elif node.op == "lane_sum":
            new = replace(new, attribute=replace(node.attribute, source=copies[node.attribute.source]))
        elif share and node.op == "sinks":
            new = replace(new, heads=share.size, attribute=replace(node.attribute, row_share=share))
        elif share and node.heads:
            new = replace(new, heads=share.size)
        elif share and isinstance(node.attribute, Weight):
            new = replace(new, width=share.size, attribute=replace(node.attribute, row_share=share))
        elif share:
            new = replace(new, width=share.size)
        elif node.op == "linear" and (columns := shares.get(node.inputs[0])):
            port = max((*ports, *added), default=-1) + 1
            added[port] = part = replace(new, attribute=_with_columns(node.attribute, columns))
            new = Node("lane_sum", (part,), node.width, attribute=LaneSum(port, 0, True, part), where=node.where)
        copies[node] = new
    sent = (*((port, copies[node]) for port, node in region.sent), *added.items())
    result = copies[region.result]
    if result.op == "carry":  # The logits are the lanes' carries, end to end.
        result = Node("mul", (result, Node("constant", (), 0, attribute=1.0)), result.width, where=result.where)
    return Region(region.carry and copies[region.carry], result, sent)
