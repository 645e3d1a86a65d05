"""Decides which of a model's matrices stay narrow on the device. Any other is widened as it is loaded."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from kogen.checkpoint.merged import Merged
from kogen.checkpoint.quantisation import Quantisation
from kogen.checkpoint.weights import WeightFiles
from kogen.errors import RequestError
from kogen.ir.graph import Graph, Node, ordered
from kogen.ir.weights import GROUP_COLUMNS, Encoding, Weight

QUANTISERS = ("fp8",)
_WHOLE_COLUMNS = GROUP_COLUMNS["mxfp4"]
_ADAPTED = "an adapter changes them; --weights fp8 would quantise the merged matrices"
_Form = tuple[Encoding | None, int]  # With the columns that share a scale.
_log = logging.getLogger("kogen")


def check_request(weights: object) -> None:
    if weights not in (None, *QUANTISERS):
        raise RequestError(f"weights must be fp8, not {weights!r}; leave it out to run them as they are stored")


def describe(model: str, weights: str | None) -> str:
    return f"{model} in {weights}" if weights else model


def narrow(
    graph: Graph,
    stored: Quantisation | None,
    files: WeightFiles | None,
    to_fp8: bool,
    adapted: Callable[[Weight], bool],
) -> Graph:
    """The files say how each matrix is stored. Without them, the settings do, and `adapted` what an adapter changes.

    `to_fp8` quantises the 16-bit ones.
    """
    nodes = graph.nodes
    tables = {node.weight.names for node in nodes if node.weight and not _is_product(node)}
    # Embeddings, the head and what rates or chooses lose most by rounding, and publishers leave them in 16 bits too.
    ratings = [source for node in nodes for source in node.op.sensitive_inputs(node)]
    touchy = {node.own_weight.names for node in ordered(ratings, _is_product) if _is_product(node)}
    ordinary = {node.own_weight.names for layer in graph.layers for node in layer.nodes if _is_product(node)} - touchy
    left_wide: dict[str, list[Weight]] = defaultdict(list)
    # A model has one kind of FP8, so that its matrices can share tasks. Blocks can hold a row's scale too.
    fp8: Encoding = "fp8_blocks" if stored and stored.block else "fp8"

    def forms(weight: Weight) -> set[_Form]:
        if files:
            each = files.each_stored(weight)
            if not to_fp8 and any(isinstance(one, Merged) and one.base.encoding for one in each):
                left_wide[_ADAPTED].append(weight)
            return {(one.encoding, one.block[1]) for one in each}
        if not stored or weight.names not in ordinary or stored.skips(weight.names[0]):
            return {(None, 1)}
        encoding = stored.experts if weight.experts else stored.dense
        if encoding and adapted(weight):
            if not to_fp8:
                left_wide[_ADAPTED].append(weight)
            return {(None, 1)}
        if encoding != "fp8":
            return {(encoding, GROUP_COLUMNS[encoding] if encoding else 1)}
        return {("fp8", stored.block[1] if stored.block else weight.all_columns)}

    def change(node: Node) -> Weight:
        weight = node.own_weight
        if not _is_product(node) or weight.names in tables:
            return weight
        found = forms(weight)
        quantised = to_fp8 and weight.names in ordinary and not any(encoding for encoding, _ in found)
        found = {("fp8", weight.all_columns)} if quantised else found
        found = {(fp8 if encoding == "fp8" else encoding, columns) for encoding, columns in found}
        if why := _obstacle(weight, found):
            left_wide[why].append(weight)
            return weight
        if quantised and files:
            files.quantised.add(weight.names)
        return replace(weight, encoding=found.pop()[0])

    narrowed = graph.with_weights(change)
    for why, weights in left_wide.items():
        note_wide(weights, why)
    return narrowed


def _is_product(node: Node) -> bool:
    return node.op.kind.streams_weights


def _obstacle(weight: Weight, forms: set[_Form]) -> str | None:
    """Why a matrix cannot be narrow on the device as it is in these forms."""
    if len({encoding for encoding, _ in forms}) > 1:
        return "their experts are not all stored alike"
    for encoding, columns in forms:
        if not encoding:
            continue
        if weight.turned:
            return "those of their rows that the model uses transposed"
        if weight.all_columns % _WHOLE_COLUMNS:
            return f"their columns are no multiple of {_WHOLE_COLUMNS}"
        if columns % GROUP_COLUMNS[encoding] and columns < weight.all_columns:
            return f"their scales serve {columns} columns, which is no multiple of {GROUP_COLUMNS[encoding]}"
    return None


def widen(graph: Graph) -> Graph:
    return graph.with_weights(lambda node: replace(node.own_weight, encoding=None))


def note_wide(weights: Iterable[Weight], why: str) -> None:
    if labels := dict.fromkeys(weight.label for weight in weights):
        _log.warning("the matrices %s take 16 bits on the device: %s", ", ".join(labels), why)
