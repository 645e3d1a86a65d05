"""Decides which of a model's matrices stay narrow on the device. Any other is widened as it is loaded."""

from __future__ import annotations

from dataclasses import replace

from kogen.checkpoint.quantisation import Quantisation
from kogen.checkpoint.weights import WeightFiles
from kogen.dsl.graph import GROUP_COLUMNS, Encoding, Graph, Node, Weight, ordered
from kogen.errors import RequestError

_WHOLE_COLUMNS = GROUP_COLUMNS["mxfp4"]


def check_request(weights: object) -> None:
    if weights not in (None, "fp8"):
        raise RequestError(f"weights must be fp8, not {weights!r}; leave it out to run them as they are stored")


def narrow(graph: Graph, stored: Quantisation | None, files: WeightFiles | None, to_fp8: bool) -> Graph:
    """The files say how each matrix is stored; without them, the settings do. `to_fp8` quantises the wide ones."""
    nodes = [node for region in graph.regions for node in region.nodes]
    tables = {node.attribute.names for node in nodes if node.op == "embedding"}
    routers = (ordered(route.inputs, lambda node: node.op == "linear") for route in graph.routes)
    # Embeddings, the head and routers lose most by rounding, and publishers leave them wide too.
    touchy = {node.attribute.names for cone in routers for node in cone if node.op == "linear"}
    ordinary = {node.attribute.names for layer in graph.layers for node in layer.nodes if node.op == "linear"} - touchy

    def encoding(weight: Weight) -> Encoding | None:
        if files and (found := files.stored(weight)).encoding:
            whole = found.block[1] % GROUP_COLUMNS[found.encoding] == 0 or found.block[1] >= weight.all_columns
            return found.encoding if whole else None
        if weight.names not in ordinary:
            return None
        if stored and not files and not stored.skips(weight.names[0]) and (weight.experts or stored.encoding == "fp8"):
            return stored.encoding
        if to_fp8 and files:
            files.quantised.add(weight.names)
        return "fp8" if to_fp8 else None

    def change(node: Node) -> Weight:
        weight: Weight = node.attribute
        fit = node.op == "linear" and weight.names not in tables and weight.all_columns % _WHOLE_COLUMNS == 0
        return replace(weight, encoding=encoding(weight)) if fit and not weight.turned else weight

    return graph.with_weights(change)
