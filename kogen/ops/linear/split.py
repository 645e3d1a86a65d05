"""Cuts a fused projection. It is no operator of its own, because the cut moves into the weights."""

from __future__ import annotations

from dataclasses import replace

from kogen.ir.graph import Node
from kogen.ir.weights import Pattern, Weight
from kogen.ops.core.tensor import Tensor, flat, positive, refuse
from kogen.ops.core.vectors import Vector
from kogen.ops.linear.op import Linear


def split(x: Tensor, *widths: int, repeats: int = 1) -> tuple[Tensor, ...]:
    """Cut the result of a fused projection into consecutive parts of these widths.

    If the parts take turns, `repeats` times, each result has all of its turns: `split(x, 1, 1, repeats=n)`.
    """
    source = flat(x, "split")
    sizes = [positive(width, "a part's width") for width in widths]
    if sum(sizes) * positive(repeats, "repeats") != source.width:
        refuse(f"split into {sizes}, which makes {sum(sizes) * repeats}, but the tensor's width is {source.width}")
    return tuple(Tensor(_part(source, Pattern(sum(sizes), sum(sizes[:n]), size), {})) for n, size in enumerate(sizes))


def _part(node: Node, part: Pattern, done: dict[Node, Node]) -> Node:
    if not node.width:
        return node
    if node not in done:
        width = node.width // part.period * part.run
        if node.op.elementwise:
            done[node] = replace(node, width=width, inputs=tuple(_part(x, part, done) for x in node.inputs))
        elif isinstance(node.op, Linear | Vector) and node.groups == 1:
            done[node] = replace(node, width=width, weight=_rows(node.own_weight, part, node.width))
        else:
            refuse(f"split takes the result of kg.linear, or element-wise work on it; this comes from {node.op.name}")
    return done[node]


def _rows(weight: Weight, part: Pattern, width: int) -> Weight:
    """Columns of a projection's result are rows of its weights."""
    if part.period == width:
        return replace(weight, start=weight.start + part.first, stop=weight.start + part.first + part.run)
    if weight.rows != weight.all_rows or weight.pattern or weight.turned:
        refuse("a split with repeats takes a whole projection, not a part of one")
    return replace(weight, stop=width // part.period * part.run, pattern=part)
