"""What both kinds of attention have in common."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.errors import ModelError
from kogen.ir.geometry import QUAD, TILE_ROWS, ceil_div
from kogen.ir.graph import Node
from kogen.ir.library import Library
from kogen.ir.op import WINDOW, Array, HeadShape, Onset, Surroundings
from kogen.ir.schedule import Grid
from kogen.ir.scope import Scope
from kogen.ir.values import Exchange, Packed
from kogen.ops.core.elementwise import times_one
from kogen.ops.heads.formulas import HEADS
from kogen.ops.heads.op import OnHeads

LONGEST_WINDOW = 1 << 30
MOST_SHARERS = 32  # Each block hears from all the others, which takes longer than more of them would save.
MERGING = (Library(60, "ops/heads/merging.j2"), Library(61, "ops/heads/parts.j2"))


@dataclass(frozen=True)
class Attending(OnHeads):
    """Causal attention over the last `window` tokens, or all of them."""

    window: int | None
    scale: float

    name, principal = "attention", True

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        return around.outside_layers(node, "attention")

    def onsets(self, node: Node) -> Iterable[Onset]:
        return [Onset(WINDOW, self.window)] if self.window else []

    def head_shape(self, node: Node) -> HeadShape:
        first, second = node.inputs[:2]
        return HeadShape(first.heads, second.heads, first.width)

    def with_owner(self, node: Node) -> Node:
        return times_one(node)

    def visible(self, count: int) -> NDArray[np.bool_]:
        """For each of `count` tokens, the tokens that it sees."""
        age = np.arange(count)[:, None] - np.arange(count)
        return (age >= 0) & (age < (self.window or count))


def attend(scores: NDArray[Any], seen: NDArray[np.bool_], values: Array, sink: Array | None) -> Array:
    scores = np.where(seen, scores, -np.inf)
    scores = scores if sink is None else np.hstack([scores, sink])
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(weights[:, : len(values)] / weights.sum(axis=1, keepdims=True) @ values)


def unit_shape(heads: int, kv_heads: int) -> tuple[int, int]:
    """The number of attention units, and the most query heads in one."""
    per_kv_head = ceil_div(heads // kv_heads, TILE_ROWS)
    return kv_heads * per_kv_head, ceil_div(heads // kv_heads, per_kv_head)


def partials_exchange(units: int, pairs: int, splits: int, scope: Scope) -> Exchange:
    """Where the blocks of a unit leave their parts: `pairs` of sums, and each head's peak and mass."""
    return scope.private_exchange("partials", scope.grid.rows * units * splits * (pairs + TILE_ROWS) * QUAD)


def part_faults(partials: Exchange | None, units: int, splits: int, pairs: int, grid: Grid) -> Iterable[str]:
    if partials is None or partials.words // QUAD // splits < grid.rows * units * (pairs + TILE_ROWS):
        yield "its partial results have too little room"


def sink_libraries(sinks: Packed | None) -> list[Library]:
    """If any attention of a kernel has sinks, `kernel.sinks` says so, and the others get one that weighs nothing."""
    libraries = [replace(HEADS, values={"sinks": bool(sinks)})]
    return [*libraries, Library(51, "ops/heads/sinks.j2")] if sinks else libraries
