"""Decides which of a model's 16-bit matrices `--weights lossless` compresses.

Any matrix can be held exactly, so the decision affects only speed and memory. It is made once for all matrices that
play one part in the layers, such as every layer's gate and up. So layers that were alike stay so, and tasks keep their
matrices and their order of summation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from kogen.checkpoint.weights import WeightFiles
from kogen.encodings.lossless import LOSSLESS, WIDEST_FRAGMENT, compress
from kogen.ir.geometry import TILE_ROWS, ceil_div
from kogen.ir.graph import Graph, Node
from kogen.ir.weights import Weight
from kogen.models.quantising import note_16_bit

# A smaller layer arrives while the kernel waits for its exchanges, so decoding costs time and saves none.
_FEWEST_LAYER_WEIGHTS = 32_000_000
_ROUTED_FACTOR = 3  # Experts cannot be streamed before their route is known, so such a layer waits far longer.
_FEWEST_TASK_WEIGHTS = 1_000_000  # The same holds for a small task, such as a router, in a layer of any size.
_SAMPLED_TILES = 128
# A warp waits for the corrections of a piece that overflows, for about as long as the bytes of ten pieces save.
_MOST_OVERFLOWING = 1 / 32


def choose_lossless(graph: Graph, files: WeightFiles | None, fp16: bool) -> Graph:
    """For one GPU. Without `files`, the weights are taken to be ordinary ones."""
    chosen: set[Node] = set()
    left_16_bit: dict[str, list[Weight]] = defaultdict(list)
    for nodes in alike_products(graph):
        weights = [node.own_weight for node in nodes]
        if why := _obstacle(weights, files, fp16):
            left_16_bit[why] += weights
        else:
            chosen.update(nodes)
    for why, weights in left_16_bit.items():
        note_16_bit(weights, why)
    compressed = graph.with_weights(
        lambda node: replace(node.own_weight, encoding=LOSSLESS) if node in chosen else node.own_weight
    )
    return where_it_pays(compressed, gpus=1)


def where_it_pays(graph: Graph, gpus: int, note: bool = True) -> Graph:
    """The graph without its lossless matrices, if so many GPUs would each read too few of them to gain."""
    compressed = [weight for weight in graph.weights if weight.encoding == LOSSLESS]
    if not compressed:
        return graph
    read = sum(_read_weights(node) for layer in graph.layers for node in layer.nodes if _is_compressed(node))
    read //= gpus * len(graph.layers)
    fewest = _FEWEST_LAYER_WEIGHTS * (_ROUTED_FACTOR if any(weight.experts for weight in graph.weights) else 1)
    if read >= fewest:
        return graph
    if note:
        why = f"a GPU would read {read:,} lossless weights a layer, and below {fewest:,} that is no faster"
        note_16_bit(compressed, why)
    return uncompressed(graph)


def uncompressed(graph: Graph, chosen: Callable[[Weight], bool] = lambda weight: True) -> Graph:
    """The graph with the `chosen` of its lossless matrices in 16 bits."""

    def change(node: Node) -> Weight:
        weight = node.own_weight
        return replace(weight, encoding=None) if _is_compressed(node) and chosen(weight) else weight

    return graph.with_weights(change)


def _is_compressed(node: Node) -> bool:
    return node.weight is not None and node.weight.encoding == LOSSLESS


def _read_weights(node: Node) -> int:
    """Of a product, for one token."""
    weight = node.own_weight
    return weight.rows * weight.columns * (node.choices or node.inputs[0].choices or 1) * (weight.model_lanes or 1)


def alike_products(graph: Graph) -> list[list[Node]]:
    """The 16-bit products that share an input in a layer, together with their like in the other layers."""
    tables = {node.weight.names for node in graph.nodes if node.weight and not node.op.kind.streams_weights}
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for layer in graph.layers:
        by_input: dict[Hashable, list[Node]] = defaultdict(list)
        for node in layer.nodes:
            if node.op.kind.streams_weights and not node.own_weight.encoding:
                by_input[node.inputs].append(node)
        for nodes in by_input.values():
            weights, read = [node.own_weight for node in nodes], sum(map(_read_weights, nodes))
            if read >= _FEWEST_TASK_WEIGHTS and tables.isdisjoint(weight.names for weight in weights):
                alike[tuple((weight.rows, weight.shape, weight.experts) for weight in weights)] += nodes
    return list(alike.values())


def _obstacle(weights: Sequence[Weight], files: WeightFiles | None, fp16: bool) -> str | None:
    if fp16:
        return "they are fp16, and the lossless form holds only bf16"
    if not all(LOSSLESS.gains_on(weight.all_columns) for weight in weights):
        return "with their number of columns, the lossless form would save too little"
    if files and _overflowing_share(weights, files) > _MOST_OVERFLOWING:
        return "they have so many zeros or outliers that the lossless form would be slower"
    return None


def _overflowing_share(weights: Sequence[Weight], files: WeightFiles) -> float:
    """Of the pieces in a sample of tiles, which is the same at every load."""
    random, overflowing, pieces = np.random.default_rng(0), 0, 0
    for number in np.resize(random.permutation(len(weights)), _SAMPLED_TILES).tolist():
        weight = weights[number]
        expert, lane, tile = map(
            int, random.integers([weight.experts or 1, weight.model_lanes or 1, ceil_div(weight.rows, TILE_ROWS)])
        )
        rows = files.read(replace(weight, expert=expert).on(lane).piece(tile * TILE_ROWS, TILE_ROWS))
        found = compress(rows, WIDEST_FRAGMENT)
        overflowing, pieces = overflowing + len(found.overflow), pieces + found.pieces.size
    return overflowing / pieces
