"""The operator, and how it lays its task over the blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kogen.errors import ScheduleError
from kogen.ir.geometry import ELEMENT_BYTES, TILE_ROWS, ceil_div, round_up
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Array, Op
from kogen.ir.schedule import Grid, Placement
from kogen.ir.scope import Cut, Scope
from kogen.ir.task import Task
from kogen.ops.attention.task import AttentionTask, attention_bytes
from kogen.ops.core.tensor import Parameter, Tensor, headed, make, positive, refuse
from kogen.ops.heads.attending import Attending, attend, partials_exchange, unit_shape
from kogen.ops.heads.formulas import head_formula
from kogen.ops.heads.op import scale_of, sinks_of

_VALUE_SLICES = 4
_KEYS_OVER_HELD = 3


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None = None,
    scale: float | None = None,
    sinks: Parameter | None = None,
) -> Tensor:
    """Causal grouped-query attention, with the heads joined again.

    A token sees itself and the `window - 1` tokens before it, or all of them. `scale` defaults to 1/sqrt(head size).
    `sinks` has a score for each query head, which takes its share of the softmax and has no value.
    """
    query, key, value = (headed(x, "attention") for x in (q, k, v))
    if key.shape != value.shape or query.width != key.width or query.heads % key.heads:
        refuse(
            f"attention of q {query.shape}, k {key.shape} and v {value.shape}: head sizes must be equal, "
            "k and v need the same heads, and q a multiple of them"
        )
    op = Attention(None if window is None else positive(window, "window"), scale_of(scale, query.width))
    inputs = (query, key, value, *sinks_of(sinks, query.heads))
    return make(op, inputs, query.heads * query.width)


@dataclass(frozen=True)
class Attention(Attending):
    """Its inputs are the queries, the keys, the values and perhaps the sinks."""

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return np.stack([self._attend_in_lane(*lane) for lane in zip(*inputs, strict=True)])

    def _attend_in_lane(self, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
        count, heads, _ = q.shape
        seen, joined = self.visible(count), np.empty_like(q)
        for head in range(heads):
            shared, sink = head // (heads // k.shape[1]), None if sinks is None else sinks[:, head]
            joined[:, head] = attend(q[:, head] @ k[:, shared].T * self.scale, seen, v[:, shared], sink)
        return joined.reshape(count, -1)

    def common_form(self) -> Op:
        return replace(self, window=None)

    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        node, grid, context = cuts[0].node, scope.grid, scope.context
        heads, kv_heads, head_dim = self.head_shape(node)
        sources, sinks = tuple(head_formula(source, scope) for source in node.inputs[:3]), node.inputs[3:]
        units, unit_heads = unit_shape(heads, kv_heads)
        knobs = scope.knobs_of(name := scope.task_names.new("attention"))
        units_per_l2, splits = _split(units, grid, context.placement, knobs.attention_splits)
        windows = tuple(twin.op.window for twin in scope.kind.twins[node] if isinstance(twin.op, Attention))
        window = min(filter(None, windows), default=None)
        partials = partials_exchange(heads, kv_heads, head_dim, splits, scope)
        page_bytes = 2 * grid.lanes * round_up(head_dim, grid.lanes) * ELEMENT_BYTES
        return AttentionTask(
            name=name,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            window=window,
            scale=self.scale,
            sources=sources,
            value=scope.store(node, "attended"),
            splits=splits,
            partials=partials,
            layers=scope.layers,
            cache_offset=scope.memory.cache(scope.layers * units * page_bytes),
            page_bytes=page_bytes,
            units_per_l2=units_per_l2,
            slices=_slice_values(head_dim, splits, window, grid, knobs.attention_slices),
            run_tokens=_run_tokens(head_dim, unit_heads, grid, context.operand_stages),
            windows=windows if len(set(windows)) > 1 else (),
            sinks=scope.pack("sinks", [sinks]) if sinks else None,
        )


def _split(units: int, grid: Grid, placement: Placement, wanted: int | None) -> tuple[int, int]:
    """The units behind each L2, and the blocks that share each unit's positions."""
    units_per_l2, blocks = ceil_div(units, placement.l2s), grid.blocks // placement.l2s
    room = max(1, blocks // units_per_l2)
    if wanted and wanted > room:
        raise ScheduleError(
            f"attention_splits is {wanted}, but the {blocks} blocks of an L2 give each of its {units_per_l2} KV heads "
            f"at most {room}; lower attention_splits, or raise blocks (the simulator has 8 without --sim-full-grid)"
        )
    return units_per_l2, wanted or room


def _slice_values(head_dim: int, splits: int, window: int | None, grid: Grid, wanted: int | None) -> int:
    """A block can only help with a span whose keys it has written itself, which rules out a window that moves.

    With several rows, spare blocks go to other rows, and a key that is rolled back must have had one writer.
    """
    cramped = head_dim > _KEYS_OVER_HELD * grid.held_fragments * TILE_ROWS  # Slices take a few more registers.
    counts = range(1, min(wanted or (1 if cramped else _VALUE_SLICES), splits) + 1)
    return 1 if window or grid.rows > 1 else max(n for n in counts if n == 1 or head_dim % (n * TILE_ROWS) == 0)


def _run_tokens(head_dim: int, unit_heads: int, grid: Grid, operand_stages: int) -> int:
    """A matrix instruction has rows for the query heads of several tokens. They get the room that an operand may."""
    counts, room = range(1, min(grid.rows, TILE_ROWS // unit_heads) + 1), operand_stages * grid.operand_stage_bytes
    return max(n for n in counts if n == 1 or attention_bytes(head_dim, unit_heads, n, grid) <= room)
