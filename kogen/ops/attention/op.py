"""The operator, and how it lays its task over the blocks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.errors import ScheduleError
from kogen.ir.geometry import ELEMENT_BYTES, PAGE_TOKENS, SET_ROWS, TILE_ROWS, ceil_div, round_up
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import TANH_BENDS, Array, Bound, Op
from kogen.ir.schedule import Grid, Placement
from kogen.ir.scope import Context, Cut, Scope
from kogen.ir.state import Paging
from kogen.ir.task import Task
from kogen.ops.attention.shares import most_spans, turn_spans, unit_pairs
from kogen.ops.attention.task import AttentionTask, attention_bytes
from kogen.ops.core.tensor import Parameter, Tensor, headed, make, positive, refuse
from kogen.ops.heads.attending import MOST_SHARERS, Attending, attend, partials_exchange, unit_shape
from kogen.ops.heads.formulas import head_formula
from kogen.ops.heads.op import scale_of, sinks_of
from kogen.ops.heads.sharing import provide, share

_VALUE_SLICES = 4
_MOST_TURNS_AHEAD = 4


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None = None,
    scale: float | None = None,
    sinks: Parameter | None = None,
    *,
    chunk: int | None = None,
    soft_cap: float | None = None,
    shared_as: str | None = None,
) -> Tensor:
    """Causal grouped-query attention, with the heads joined again.

    A token sees itself and the `window - 1` tokens before it, or all of them. `scale` defaults to 1/sqrt(head size).
    `sinks` has a score for each query head, which takes its share of the softmax and has no value.

    With a `chunk`, positions are cut into chunks of that length, and a token sees only its own. A `soft_cap` turns each
    score into `soft_cap * tanh(score / soft_cap)`. Later layers may name `shared_as` in `shared_attention`.
    """
    query, key, value = fitting_heads(q, k, v, "attention")
    if chunk is not None and window is not None:
        refuse("attention takes a window or a chunk, not both")
    if soft_cap is not None and not (isinstance(soft_cap, Real) and 1e-9 < float(soft_cap) < 1e30):
        refuse(f"soft_cap must be a number from 1e-9 to 1e30, not {soft_cap!r}")
    if shared_as is not None and sinks is not None:
        refuse("attention with sinks cannot be shared")
    seen, name = (window, "window") if chunk is None else (chunk, "chunk")
    seen, cap = None if seen is None else positive(seen, name), None if soft_cap is None else float(soft_cap)
    op = Attention(seen, scale_of(scale, query.width), chunk is not None, cap, shared_as)
    inputs = (query, key, value, *sinks_of(sinks, query.heads))
    return share(make(op, inputs, query.heads * query.width), shared_as)


def fitting_heads(q: Tensor, k: Tensor, v: Tensor, operator: str) -> tuple[Node, Node, Node]:
    query, key, value = (headed(x, operator) for x in (q, k, v))
    if key.shape != value.shape or query.width != key.width or query.heads % key.heads:
        refuse(
            f"{operator} of q {query.shape}, k {key.shape} and v {value.shape}: head sizes must be equal, "
            "k and v need the same heads, and q a multiple of them"
        )
    return query, key, value


@dataclass(frozen=True)
class Attention(Attending):
    """Its inputs are the queries, the keys, the values and perhaps the sinks. If `chunked`, the window is a chunk."""

    chunked: bool = False
    soft_cap: float | None = None
    shared_as: str | None = None

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        if self.shared_as:
            run.shared[self.shared_as] = lambda queries: self._attend([queries, *inputs[1:]])
        return self._attend(inputs)

    def _attend(self, inputs: Sequence[Array]) -> Array:
        return np.stack([self._attend_in_lane(*lane) for lane in zip(*inputs, strict=True)])

    def _attend_in_lane(self, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
        count, heads, _ = q.shape
        seen, joined = self.visible(count), np.empty_like(q)
        for head in range(heads):
            shared, sink = head // (heads // k.shape[1]), None if sinks is None else sinks[:, head]
            scores = self._scores(q, k, head)
            scores = self.soft_cap * np.tanh(scores / self.soft_cap) if self.soft_cap else scores
            joined[:, head] = attend(scores, seen, v[:, shared], sink)
        return joined.reshape(count, -1)

    def _scores(self, q: Array, k: Array, head: int) -> Array:
        return q[:, head] @ k[:, head // (q.shape[1] // k.shape[1])].T * self.scale

    def visible(self, count: int) -> NDArray[np.bool_]:
        if not (self.chunked and self.window):
            return super().visible(count)
        chunks = np.arange(count) // self.window
        return np.asarray(np.tril(chunks[:, None] == chunks))

    def bounds(self, node: Node, values: Mapping[Node, Array]) -> Iterable[Bound]:
        if cap := self.soft_cap:
            q, k = (values[source][0] for source in node.inputs[:2])
            scores = (self._scores(q, k, head)[self.visible(len(q))] for head in range(q.shape[1]))
            yield Bound(cap, any(np.abs(own).max() > TANH_BENDS * cap for own in scores))

    def common_form(self) -> Op:
        return replace(self, window=None)

    def paging(self, layer_bytes: int, windows: Sequence[int | None], scope: Scope) -> Paging:
        return scope.paging(layer_bytes, windows)

    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        node, grid, context = cuts[0].node, scope.grid, scope.context
        heads, kv_heads, head_dim = self.head_shape(node)
        sources, sinks = tuple(head_formula(source, scope) for source in node.inputs[:3]), node.inputs[3:]
        units, unit_heads = unit_shape(heads, kv_heads)
        knobs = scope.knobs_of(name := scope.task_names.new("attention"))
        units_per_l2, splits = _split(units, grid, context.placement, knobs.attention_splits)
        windows = tuple(twin.op.window for twin in scope.kind.twins[node] if isinstance(twin.op, Attention))
        window = min(filter(None, windows), default=None)
        partials = (
            partials_exchange(units, unit_pairs(head_dim, unit_heads, grid), splits, scope) if splits > 1 else None
        )
        span_bytes = 2 * grid.lanes * round_up(head_dim, grid.lanes) * ELEMENT_BYTES
        task = AttentionTask(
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
            paging=self.paging(units * PAGE_TOKENS // grid.lanes * span_bytes, windows, scope),
            span_bytes=span_bytes,
            units_per_l2=units_per_l2,
            sharers=_sharers(splits, grid, knobs.attention_sharers),
            slices=_slice_values(head_dim, splits, grid, knobs.attention_slices),
            short_window=all(one and most_spans(one, grid) <= turn_spans(grid) for one in windows),
            turns_ahead=_turns_ahead(span_bytes, context),
            stage_spans=0,
            run_tokens=_run_tokens(head_dim, unit_heads, grid, context),
            windows=windows if len(set(windows)) > 1 else (),
            sinks=scope.pack("sinks", [sinks]) if sinks else None,
            chunked=self.chunked,
            soft_cap=self.soft_cap,
            shares_kv=bool(self.shared_as),
        )
        return provide(task, self.shared_as, scope)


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


def _slice_values(head_dim: int, splits: int, grid: Grid, wanted: int | None) -> int:
    """With several rows, spare blocks go to other rows, and a key that is rolled back must have had one writer."""
    return 1 if grid.rows > 1 else min(wanted or _VALUE_SLICES, splits, ceil_div(head_dim, TILE_ROWS))


def _sharers(splits: int, grid: Grid, wanted: int | None) -> int:
    """More of them read their spans sooner, but take longer to merge."""
    return wanted or (MOST_SHARERS if grid.rows == 1 else max(1, min(MOST_SHARERS, splits // grid.rows)))


def _turns_ahead(span_bytes: int, context: Context) -> int:
    """The turns on their way get half of what L2 can be counted on to hold."""
    turn_bytes = context.grid.blocks // context.placement.l2s * turn_spans(context.grid) * span_bytes
    l2 = context.target.l2
    return max(1, min(_MOST_TURNS_AHEAD, round(l2.bytes / l2.partitions / 2 / turn_bytes)))


def _run_tokens(head_dim: int, unit_heads: int, grid: Grid, context: Context) -> int:
    """A matrix instruction has rows for the query heads of several tokens. They get the room that a projection may."""
    counts = range(1, min(grid.rows, TILE_ROWS // unit_heads) + 1)
    room = context.operand_stages * grid.operand_stage_bytes if grid.rows <= SET_ROWS else context.relay_bytes
    return max(n for n in counts if n == 1 or attention_bytes(head_dim, unit_heads, n, grid) <= room)
