"""Sorts a graph's layers into classes that differ only in their weights, so that each class is compiled once.

Code costs compile time and instruction cache, so two more kinds of layer are drawn into a class where that changes no
result: those that only lack its sends, and, if there would be many classes, those with another attention window.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from kogen.dsl.graph import Attention, Graph, Node, Region, Weight

_FEW_CLASSES = 2  # Up to here, each is worth a window that the compiler knows.


@dataclass(frozen=True)
class RegionClass:
    """`region` stands for all of `members`, which index `Graph.regions`. The mappings have each member's own."""

    name: str
    region: Region
    members: tuple[int, ...]
    weights: dict[Node, tuple[Weight, ...]]
    windows: dict[Node, tuple[int | None, ...]]
    settings: dict[Node, list[Any]]


def align_sends(graph: Graph) -> Graph:
    """A layer also sends what an earlier one like it does, though nobody will read it."""
    sends: dict[Hashable, dict[int, int]] = {}
    layers = []
    for layer in graph.layers:
        nodes, own = layer.nodes, _sends(layer)
        earlier = sends.get(key := _operators(layer, windows=False), {})
        sends[key] = chosen = earlier if own.items() <= earlier.items() else own
        layers.append(replace(layer, sent=tuple((port, nodes[place]) for port, place in chosen.items())))
    return replace(graph, layers=tuple(layers))


def classify(graph: Graph) -> list[RegionClass]:
    """The prologue, the classes of layer in order of first use, and the epilogue."""
    if len(alike := _alike(graph, windows=True)) > _FEW_CLASSES:
        alike = _alike(graph, windows=False)
    names = ["layer"] if len(alike) == 1 else [f"layer{number}" for number in range(len(alike))]
    groups = [("prologue", [0]), *zip(names, alike, strict=True), ("epilogue", [len(graph.layers) + 1])]
    classes = []
    for name, members in groups:
        twins = {
            nodes[0]: [node.attribute for node in nodes]
            for nodes in zip(*(graph.regions[n].nodes for n in members), strict=True)
        }
        weights = {node: tuple(found) for node, found in twins.items() if isinstance(node.attribute, Weight)}
        windows = {node: tuple(one.window for one in found) for node, found in twins.items() if node.op == "attention"}
        classes.append(RegionClass(name, graph.regions[members[0]], tuple(members), weights, windows, twins))
    return classes


def _alike(graph: Graph, windows: bool) -> list[list[int]]:
    alike: dict[Hashable, list[int]] = {}
    for index, layer in enumerate(graph.layers, start=1):
        alike.setdefault((_operators(layer, windows), *_sends(layer).items()), []).append(index)
    return list(alike.values())


def _sends(region: Region) -> dict[int, int]:
    """For each port, the place of its node."""
    nodes = region.nodes if region.sent else []
    return {port: nodes.index(node) for port, node in region.sent}


def _operators(region: Region, windows: bool) -> Hashable:
    number = {node: index for index, node in enumerate(region.nodes)}

    def attribute(node: Node) -> Hashable:
        found = node.attribute
        if type(found) is Attention and not windows:
            return replace(found, window=None)
        return (
            (found.rows, found.shape, found.transposed, found.experts, found.encoding)
            if isinstance(found, Weight)
            else found
        )

    return tuple(
        (n.op, tuple(number[x] for x in n.inputs), n.width, n.heads, n.slots, n.groups, attribute(n)) for n in number
    )
