"""A block of tokens, and its attention over a cached context and itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.errors import ModelError, ScheduleError
from kogen.ir.graph import MAX_COUNT, Graph, Node, TokenBlock, ordered
from kogen.ir.library import Library
from kogen.ir.meaning import Interpreter
from kogen.ir.schedule import Grid, Routine, Schedule
from kogen.ir.scope import Cut, Scope
from kogen.ir.state import Paging, State
from kogen.ir.task import Task, TaskCode, View, field_values
from kogen.ops.attention.op import Attention, fitting_heads
from kogen.ops.attention.task import AttentionTask
from kogen.ops.block_attention.context import CONTEXT, ContextTask, StoreContext, context_tasks
from kogen.ops.core.recording import Recording, recording
from kogen.ops.core.tensor import Ids, Tensor, make, natural, positive, refuse
from kogen.ops.heads.attending import attend
from kogen.ops.heads.op import scale_of
from kogen.ops.recalled.op import drafting

_CACHE = Library(69, "ops/block_attention/cache.j2")


def block(tokens: Ids, size: int, mask_token: int, first_drafts: bool = False) -> Ids:
    """Makes a drafter run `size` rows at once: the request's last token, and then `mask_token`s.

    Each mask's row drafts the token at its own position. With `first_drafts`, every row drafts the token after it.
    """
    record, _ = drafting("block")
    if record.regions or record.block or not isinstance(tokens, Ids):
        refuse("kg.block takes a drafter's tokens, once and before kg.layers")
    record.block = TokenBlock(positive(size, "size"), natural(mask_token, "mask_token"), bool(first_drafts))
    if not record.block.drafts:
        refuse("a block of one row has no mask, so it drafts nothing without first_drafts")
    return tokens


def block_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: tuple[Tensor, Tensor],
    window: int | None = None,
    scale: float | None = None,
    *,
    causal: bool = False,
    anchored: bool = False,
) -> Tensor:
    """Grouped-query attention of a block's rows over all of the block, and over the positions before it.

    Those have the keys and values of `context`, which come from `kg.recalled` alone and are cached. If `causal`, a row
    sees no later one. With a `window`, it sees only what is fewer than that many positions away from itself. If the
    window is `anchored`, every row's starts where the first row's does, and has all of the block.
    """
    record = recording.get(None)
    if record is None or not record.block or not record.regions or record.last:
        refuse("block_attention belongs inside kg.layers, in a drafter that has called kg.block")
    query, key, value = fitting_heads(q, k, v, "block_attention")
    if not isinstance(context, Sequence) or len(context) != 2:
        refuse(f"context takes a pair of the keys and the values, not {context!r}")
    _, *cached = fitting_heads(q, *context, "block_attention's context")
    if cached[0].shape != key.shape:
        refuse(f"the context's keys are {cached[0].shape}, but the block's are {key.shape}")
    if any(node.op.given in ("tokens", "residual") for node in ordered(cached)):
        refuse("the context is cached for earlier positions, so it cannot depend on the block's tokens or residual")
    if len(record.context) != len(record.regions) - 1:
        refuse("each layer of a block's drafter has one block_attention")
    width = query.heads * query.width
    store = make(StoreContext(len(record.context), query.heads // key.heads), tuple(cached), width).node
    if record.context and _heads_of(store) != _heads_of(record.context[0]):
        refuse("block_attention must have the same heads in every layer")
    record.context.append(store)
    seen = None if window is None else positive(window, "window")
    op = BlockAttention(seen, scale_of(scale, query.width), causal=bool(causal), anchored=bool(anchored and seen))
    return make(op, (query, key, value), width)


def check_block(graph: Graph, record: Recording) -> None:
    """What can be known of a block's drafter only once it is traced."""
    assert graph.block is not None
    prologue, rows = graph.prologue, graph.table_rows("tokens") or 0
    if len(prologue.context) < len(graph.layers):
        raise ModelError(f"{graph.layers[-1].result.where}: each layer of a block's drafter has one block_attention")
    for node in record.fed_back:
        raise ModelError(f"{node.where}: a block's drafter makes all drafts in one pass, so nothing is fed back")
    of_context = set(ordered(prologue.context))
    for node in ordered([prologue.result]):
        if node in of_context or node.op.given == "recalled":
            raise ModelError(
                f"{node.where}: the model has not passed a block's positions, so what is recalled reaches the block "
                "only as the context of block_attention"
            )
    if graph.block.mask_token >= rows:
        raise ModelError(
            f"{prologue.result.where}: the mask token is {graph.block.mask_token}, but the table has {rows} rows"
        )


def _heads_of(store: Node) -> tuple[int, str]:
    return store.width, store.inputs[0].shape


@dataclass(frozen=True)
class BlockAttention(Attention):
    """Its inputs are the block's own queries, keys and values. The prologue has stored the context's."""

    causal: bool = False
    anchored: bool = False

    name = "block_attention"

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        """The sequence is the context and then the block. Only the block's rows have a result."""
        q, anchor = inputs[0], run.anchor
        k, v = (
            np.concatenate([cached[:, :anchor], own[:, anchor:]], axis=1)
            for cached, own in zip(run.shared[CONTEXT].popleft(), inputs[1:], strict=True)
        )
        seen, joined = self.seen_by_block(anchor, q.shape[1]), np.zeros_like(q)
        for lane, head in np.ndindex(q.shape[0], q.shape[2]):
            scores, values = self._scores(q[lane], k[lane], head), v[lane, :, head * v.shape[2] // q.shape[2]]
            joined[lane, anchor:, head] = attend(scores[anchor:], seen, values, None)
        return joined.reshape(run.shape(node))

    def seen_by_block(self, anchor: int, count: int) -> NDArray[np.bool_]:
        """For each row from `anchor` on, which of `count` positions it sees."""
        rows, positions, window = np.arange(anchor, count)[:, None], np.arange(count), self.window or MAX_COUNT
        near = positions > anchor - window if self.anchored else np.abs(rows - positions) < window
        return np.asarray(near & (positions <= (rows if self.causal else np.full_like(rows, count))))

    def paging(self, layer_bytes: int, windows: Sequence[int | None], scope: Scope) -> Paging:
        """That of all layers' context, whatever their class."""
        stores = context_tasks(scope)
        return replace(stores[0].paging, windowed=(False,) * len(stores))

    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        plain, stores = super().lower(cuts, scope), context_tasks(scope)
        assert isinstance(plain, AttentionTask)
        if any((store.heads, store.kv_heads) != (plain.heads, plain.kv_heads) for store in stores):
            raise ScheduleError(
                f"{cuts[0].node.where}: the ranks share the block's heads otherwise than the context's; make the keys "
                "and values of both in the same way"
            )
        same = field_values(plain)
        same["short_window"] = False  # The block's later rows lengthen every row's positions.
        return BlockAttentionTask(**same, causal=self.causal, anchored=self.anchored)


@dataclass(frozen=True)
class BlockAttentionTask(AttentionTask):
    """It stores nothing. Its `paging` has a table for each layer of the drafter."""

    causal: bool
    anchored: bool

    @property
    def states(self) -> Sequence[State]:
        return ()

    def with_cache_stream(self, schedule: Schedule) -> Task:
        return self

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        yield from super().faults(routine, schedule)
        stores = [task for task in schedule.models[-1].routines[0].tasks if isinstance(task, ContextTask)]
        written = [(x.paging.offset, x.units, x.kv_heads, x.head_dim) for x in stores]
        first, step = self.paging.offset, self.paging.layer_bytes
        read = [(first + step * n, self.units, self.kv_heads, self.head_dim) for n in range(schedule.models[-1].layers)]
        if written != read:
            yield "it reads a context that no task stores there"

    @property
    def window_facts(self) -> str:
        anchored = " anchored=yes" if self.anchored else ""
        return f"{super().window_facts}{anchored} block={'causal' if self.causal else 'whole'}"

    @property
    def features(self) -> View:
        return super().features | {"token_blocks": True}

    def code(self, name: str, grid: Grid) -> TaskCode:
        own = super().code(name, grid)
        return own._replace(view=own.view | {"in_block": True}, libraries=[*own.libraries, _CACHE])

    def prefill_obstacles(self) -> Iterable[str]:
        return ()  # A pass ends in the prologue.
