"""The operator. It is fused into the projection that makes its input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kogen.errors import ModelError
from kogen.ir.formula import Term
from kogen.ir.geometry import ALIGNMENT, FLOAT_BYTES, MAX_ROWS, round_up
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Array, Surroundings
from kogen.ir.scope import Scope
from kogen.ir.state import SnapshotPlace
from kogen.ir.weights import Share
from kogen.ops.convolution.term import ConvolutionTerm
from kogen.ops.core.tensor import Parameter, Tensor, flat, make, natural, plain, positive, refuse, weight_of
from kogen.ops.core.vectors import Vector
from kogen.ops.projection.lowering import Fused

MAX_TAPS = 8


def convolution(
    x: Tensor, filters: Parameter, taps: int, bias: Parameter | None = None, channels: tuple[int, int] | None = None
) -> Tensor:
    """Each element's weighted sum over the last `taps` tokens: a causal depthwise convolution.

    `filters` is stored as by `torch.nn.Conv1d`, [width, 1, taps], with the last tap for the token itself. With
    `channels=(first, count)`, the weights serve `count` elements, and `x` is the part of those from `first` on.
    """
    source = flat(x, "convolution")
    if not 2 <= positive(taps, "taps") <= MAX_TAPS:
        refuse(f"a convolution has from 2 to {MAX_TAPS} taps, not {taps}")
    first, count = (natural(number, "each of channels") for number in channels or (0, source.width))
    if first + source.width > count:
        refuse(f"the convolution's {count} channels have no {source.width} from channel {first} on")
    table = weight_of(plain(filters, "convolution"), (count, 1, int(taps)), "table")
    inputs = [source]
    if bias is not None:
        vector = weight_of(plain(bias, "convolution"), (count,), "bias").piece(first, source.width)
        inputs.append(make(Vector(), (), source.width, weight=vector).node)
    return make(Convolution(), tuple(inputs), source.width, weight=table.piece(first * taps, source.width * taps))


@dataclass(frozen=True)
class Convolution(Fused):
    """Its inputs are the tensor and perhaps the bias. It is stored, so exactly one thread convolves each element."""

    name, stored, principal = "convolution", True, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        filters = (table.astype(np.float32).reshape(node.width, -1) for table in run.weights(node))
        return np.stack([_convolve(*lane) for lane in zip(inputs[0], filters, strict=True)]) + sum(inputs[1:])

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        return around.outside_layers(node, self.name)

    def shard(self, node: Node, share: Share | None, input_share: Share | None, port: int) -> Node:
        if not share:
            return node
        taps = node.own_weight.shape[-1]
        elements = Share(taps * share.size, tuple((taps * start, taps * stop) for start, stop in share.spans))
        return replace(node, width=share.size, weight=replace(node.own_weight, row_share=elements))

    def term(self, node: Node, scope: Scope) -> Term:
        taps = node.own_weight.shape[-1]
        kept = MAX_ROWS + (1 + scope.snapshots) * (taps - 1)
        input_bytes = FLOAT_BYTES * node.width
        layer_bytes = round_up(kept * input_bytes, ALIGNMENT)
        place = SnapshotPlace(layer_bytes, (MAX_ROWS + taps - 1) * input_bytes, (taps - 1) * input_bytes)
        state = scope.recurrent("inputs ring f32", "block_of_column", layer_bytes, place)
        bias = scope.pack_weight(node.inputs[1]) if node.inputs[1:] else None
        return ConvolutionTerm(node.width, taps, scope.pack_weight(node), bias, state)


def _convolve(x: Array, filters: Array) -> Array:
    taps = filters.shape[1]
    padded = np.pad(x, ((taps - 1, 0), (0, 0)))
    return np.asarray(sum(padded[tap : tap + len(x)] * filters[:, tap] for tap in range(taps)))
