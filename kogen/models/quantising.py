"""Decides which of a model's matrices are quantised on the device. Any other is loaded in 16 bits."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from kogen.checkpoint.merged import Merged
from kogen.checkpoint.names import text_spellings
from kogen.checkpoint.quantisation import Quantisation
from kogen.checkpoint.stored import Form, Stored
from kogen.checkpoint.weights import WeightFiles
from kogen.encodings import AT_LOAD, QUANTISERS
from kogen.errors import RequestError
from kogen.ir.encoding import ScaledEncoding
from kogen.ir.graph import Graph, Node, nearest_matrices
from kogen.ir.weights import Weight

_CHOICES = " or ".join(QUANTISERS)
_ADAPTED = f"an adapter changes them; --weights {_CHOICES} would quantise the merged matrices"
_log = logging.getLogger("kogen")


def check_request(weights: object) -> None:
    if weights not in (None, *AT_LOAD):
        choices = " or ".join(AT_LOAD)
        raise RequestError(f"weights must be {choices}, not {weights!r}; leave it out to run them as they are stored")


def describe(model: str, weights: str | None) -> str:
    return f"{model} in {weights}" if weights else model


def choose_encodings(
    graph: Graph,
    stored: Quantisation | None,
    files: WeightFiles | None,
    at_load: ScaledEncoding | None,
    adapted: Callable[[Weight], bool],
) -> Graph:
    """The files say how each matrix is stored. Without them, the settings do, and `adapted` what an adapter changes.

    The 16-bit ones are quantised to the encoding `at_load`, if there is one.
    """
    nodes = graph.nodes
    tables = {node.weight.names for node in nodes if node.weight and not _is_product(node)}
    # Embeddings, the head and what rates or chooses lose most by rounding, and publishers leave them in 16 bits too.
    sensitive = nearest_matrices(source for node in nodes for source in node.op.sensitive_inputs(node))
    ordinary = {
        node.own_weight.names for layer in graph.layers for node in layer.nodes if _is_product(node)
    } - sensitive
    layer_inputs = {layer.residual for layer in graph.layers}
    left_16_bit: dict[str, list[Weight]] = defaultdict(list)
    block = stored.declared.block if stored else None
    group_tensors: dict[Weight, str] = {}

    def stored_forms(weight: Weight) -> set[Form | None]:
        """None stands for 16 bits. Experts may differ."""
        if files:
            each = files.each_stored(weight)
            if not at_load and any(isinstance(one, Merged) and one.base.encoding for one in each):
                left_16_bit[_ADAPTED].append(weight)
            return {_form_of(one) if isinstance(one, Stored) else None for one in each}
        if not stored:
            return {None}
        form = next(filter(None, map(stored.listed_form, text_spellings(weight.stored_names[0]))), None)
        if not form and weight.names in ordinary and not any(map(stored.skips, text_spellings(weight.names[0]))):
            form = stored.declared.experts if weight.experts else stored.declared.dense
        if form and adapted(weight):
            if not at_load:
                left_16_bit[_ADAPTED].append(weight)
            return {None}
        return {form}

    def change(node: Node) -> Weight:
        weight = node.own_weight
        if not _is_product(node) or weight.names in tables:
            return weight
        forms, quantiser = stored_forms(weight), None
        if at_load and weight.names in ordinary and forms == {None}:
            forms, quantiser = {Form(at_load, at_load.scale_columns(weight.all_columns))}, at_load.quantiser
        forms = {form and replace(form, encoding=form.encoding.for_block(block)) for form in forms}
        if why := _obstacle(node, forms, node.inputs[0] in layer_inputs):
            left_16_bit[why].append(weight)
            return weight
        if quantiser and files:
            files.quantisers[weight.names] = quantiser
        form = forms.pop()
        weight = replace(weight, encoding=form.encoding if form else None, by_group=bool(form and form.scattered))
        if form and form.scattered:
            group_tensors[weight] = f"{weight.names[0].removesuffix('.weight')}.{form.scattered}"
        return weight

    chosen = graph.with_weights(change)
    for why, weights in left_16_bit.items():
        note_16_bit(weights, why)
    return _with_inputs_reordered(chosen, group_tensors, files) if group_tensors else chosen


def _form_of(stored: Stored) -> Form | None:
    scattered = stored.scattered.name.rpartition(".")[2] if stored.scattered else ""
    return Form(stored.encoding, stored.block[1], scattered) if stored.encoding else None


def _with_inputs_reordered(graph: Graph, group_tensors: Mapping[Weight, str], files: WeightFiles | None) -> Graph:
    """The order comes from the input's statistics, so matrices of one input have the same, unless the files differ."""
    made: dict[tuple[Node, bytes], Node] = {}

    def change(node: Node, copy: Node) -> Node:
        if not node.weight or node.weight not in group_tensors:
            return copy
        own = node.op.input_by_group(copy, group_tensors[node.weight])
        order = files.read(own.own_weight).tobytes() if files else b""
        return replace(copy, inputs=(made.setdefault((copy.inputs[0], order), own),))

    return graph.with_nodes(change)


def _is_product(node: Node) -> bool:
    return node.op.kind.streams_weights


def _obstacle(node: Node, forms: set[Form | None], takes_layer_input: bool) -> str | None:
    """Why a matrix cannot be quantised on the device as it is in these forms."""
    weight = node.own_weight
    if len({form and form.encoding for form in forms}) > 1:
        return "their experts are not all stored alike"
    for form in filter(None, forms):
        encoding, columns = form.encoding, form.scale_columns or weight.all_columns
        if weight.turned:
            return "those of their rows that the model uses transposed"
        if weight.all_columns % encoding.column_multiple:
            return f"their columns are no multiple of {encoding.column_multiple}"
        if form.scattered and (weight.experts or node.groups > 1):
            return "with act-order (g_idx) each expert or head needs its own order of the input"
        if form.scattered and takes_layer_input:  # Some task must read all of that, and a reordering reads parts.
            return "they have act-order (g_idx), and no norm comes between them and the layer's input"
        if columns % encoding.group_columns and columns < weight.all_columns:
            return f"their scales serve {columns} columns, which is no multiple of {encoding.group_columns}"
    return None


def in_16_bits(graph: Graph) -> Graph:
    return graph.with_weights(lambda node: replace(node.own_weight, encoding=None))


def note_16_bit(weights: Iterable[Weight], why: str) -> None:
    if labels := dict.fromkeys(weight.label for weight in weights):
        _log.warning("the matrices %s take 16 bits on the device: %s", ", ".join(labels), why)
