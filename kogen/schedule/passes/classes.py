"""Sorts a graph's layers into classes that differ only in their weights, so that each class is compiled once.

Code costs compile time and instruction cache, so two more kinds of layer are drawn into a class where that changes no
result: those that only lack its sends, and, if there would be many classes, those whose operators have a common form,
such as attention with another window.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from kogen.ir.graph import Graph, Node, Region
from kogen.ir.scope import RegionClass

# Up to here, each is worth settings that the compiler knows. Layers with experts have too much code for that.
_FEW_CLASSES = 2


def align_sends(graph: Graph) -> Graph:
    """A layer also sends what an earlier one like it does, though nobody will read it."""
    sends: dict[Hashable, dict[int, int]] = {}
    layers = []
    for layer in graph.layers:
        nodes, own = layer.nodes, _sends(layer)
        earlier = sends.get(key := _operators(layer, common_form=True), {})
        sends[key] = chosen = earlier if own.items() <= earlier.items() else own
        layers.append(replace(layer, sent=tuple((port, nodes[place]) for port, place in chosen.items())))
    return replace(graph, layers=tuple(layers))


def classify(graph: Graph) -> list[RegionClass]:
    """The prologue, the classes of layer in order of first use, and the epilogue."""
    if len(alike := _alike(graph, common_form=False)) > (1 if graph.routes else _FEW_CLASSES):
        alike = _alike(graph, common_form=True)
    names = ["layer"] if len(alike) == 1 else [f"layer{number}" for number in range(len(alike))]
    groups = [("prologue", [0]), *zip(names, alike, strict=True), ("epilogue", [len(graph.layers) + 1])]
    classes = []
    for name, members in groups:
        twins = {nodes[0]: nodes for nodes in zip(*(graph.regions[n].nodes for n in members), strict=True)}
        classes.append(RegionClass(name, graph.regions[members[0]], tuple(members), twins))
    return classes


def _alike(graph: Graph, common_form: bool) -> list[list[int]]:
    alike: dict[Hashable, list[int]] = {}
    for index, layer in enumerate(graph.layers, start=1):
        alike.setdefault((_operators(layer, common_form), *_sends(layer).items()), []).append(index)
    return list(alike.values())


def _sends(region: Region) -> dict[int, int]:
    """For each port, the place of its node."""
    nodes = region.nodes if region.sent else []
    return {port: nodes.index(node) for port, node in region.sent}


def _operators(region: Region, common_form: bool) -> Hashable:
    number = {node: index for index, node in enumerate(region.nodes)}

    def key(node: Node) -> Hashable:
        op, inputs = node.op.common_form() if common_form else node.op, tuple(number[x] for x in node.inputs)
        weight = node.weight
        form = weight and (weight.rows, weight.shape, weight.transposed, weight.experts, weight.encoding)
        return op, inputs, node.width, node.heads, node.choices, node.groups, form, node.message

    return tuple(map(key, number))
