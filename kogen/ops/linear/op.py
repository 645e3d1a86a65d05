"""A product with a matrix of weights. Its task is a projection."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Array, Kind
from kogen.ir.weights import Pattern, Share, Weight
from kogen.ops.core.functions import vector
from kogen.ops.core.tensor import Parameter, Tensor, flat, make, natural, plain, positive, refuse, route_of, weight_of
from kogen.ops.lanes.gathering import all_gather
from kogen.ops.lanes.op import all_reduce
from kogen.ops.projection.lowering import Fused
from kogen.ops.reorder.op import reorder

GROUP_STEP = 8  # No tile of any target then lies in two groups.


def linear(x: Tensor, weight: Parameter, width: int, bias: Parameter | None = None, transposed: bool = False) -> Tensor:
    """`x @ weight.T + bias`. The weight is stored [width, x.width], or [x.width, width] if `transposed`."""
    source = flat(x, "linear")
    width = positive(width, "width")
    shape = (source.width, width) if transposed else (width, source.width)
    matrix = weight_of(weight, shape, "matrix", bool(transposed))
    product = make(Linear(), (source, *route_of(weight)), width, weight=matrix)
    return product if bias is None else product + vector(bias, like=product)


def grouped_linear(
    x: Tensor, weight: Parameter, width: int, groups: int, transposed: bool = False, rows: tuple[int, int] | None = None
) -> Tensor:
    """Each of `groups` equal parts of `x` has a matrix of its own, and makes one part of the result.

    The matrices are stored one below the other, each [outputs, inputs], or [inputs, outputs] if `transposed`. With
    `rows=(first, period)`, a group has `period` stored rows, and its matrix starts at row `first` of them.
    """
    source, width, groups = flat(x, "grouped_linear"), positive(width, "width"), positive(groups, "groups")
    if source.width % (groups * GROUP_STEP) or width % (groups * GROUP_STEP):
        refuse(
            f"{groups} groups must each have a multiple of {GROUP_STEP} of {source.width} inputs and {width} outputs"
        )
    run, columns = (source.width // groups, width // groups)[:: 1 if transposed else -1]
    first, period = (natural(number, "each of rows") for number in rows or (0, run))
    if first + run > period:
        refuse(f"a group's {period} stored rows have no {run} from row {first} on")
    matrix = weight_of(plain(weight, "grouped_linear"), (groups * period, columns), "matrix")
    pattern = Pattern(period, first, run) if run < period else None
    matrix = replace(matrix, stop=width, pattern=pattern, turned=groups * bool(transposed))
    return make(Linear(), (source,), width, weight=matrix)


@dataclass(frozen=True)
class Linear(Fused):
    name, kind, principal = "linear", Kind.PRODUCT, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        if not node.own_weight.experts:
            lanes = zip(inputs[0], run.weights(node), strict=True)
            return np.stack([_project(x, run.round(matrix), node.groups) for x, matrix in lanes])
        x, route = inputs
        each = np.empty((*route.shape[:2], route.shape[2] // 2, node.width), np.float32)
        for (lane, tokens, choices), matrix in run.expert_weights(node, route):
            own = x[lane, tokens, choices] if node.inputs[0].choices else x[lane, tokens]
            each[lane, tokens, choices] = own @ matrix.T
        return each if node.choices else each.sum(axis=2)

    def input_by_group(self, node: Node, groups: str) -> Node:
        return reorder(node.inputs[0], groups, node.where)

    def axis_inputs(self, node: Node) -> Sequence[Node]:
        return node.inputs if node.groups > 1 else ()

    def reads_parts(self, node: Node) -> bool:
        return node.groups > 1

    def shard(self, node: Node, share: Share | None, input_share: Share | None, port: int) -> Node:
        """With a share of its input, a rank takes those columns of the matrix, and an all-reduce follows."""
        if share or not input_share:
            return super().shard(node, share, input_share, port)
        return all_reduce(replace(node, weight=_with_columns(node.own_weight, input_share)), port)

    def shard_and_gather(self, node: Node, share: Share, port: int) -> Node:
        return all_gather(self.shard(node, share, None, port), share, port)

    def stored_inputs(self, node: Node) -> Sequence[Node]:
        return node.inputs[:1] if node.groups > 1 else ()

    def swept_inputs(self, node: Node) -> Sequence[Node]:
        return () if node.groups > 1 else node.inputs[:1]


def _project(x: Array, matrix: Array, groups: int) -> Array:
    parts = zip(np.split(x, groups, axis=-1), np.split(matrix, groups), strict=True)
    return np.concatenate([part @ rows.T for part, rows in parts], axis=-1)


def _with_columns(weight: Weight, share: Share) -> Weight:
    """A matrix goes back to 16 bits if its shares cut through a group of its columns."""
    whole = weight.encoding and not weight.by_group and weight.encoding.holds_shards(share.spans, share.size)
    return replace(weight, column_share=share, encoding=weight.encoding if whole else None, by_group=False)
