"""The operator, and how it lays its task over the blocks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogen.errors import ScheduleError
from kogen.ir.geometry import round_up
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import COMPRESSION, Array, Onset, Op
from kogen.ir.schedule import Grid
from kogen.ir.scope import Cut, Scope
from kogen.ir.task import Task
from kogen.ops.core.tensor import Parameter, Tensor, headed, make, node_of, positive, refuse
from kogen.ops.heads.attending import MOST_SHARERS, Attending, attend, partials_exchange, unit_shape
from kogen.ops.heads.cache_rows import CACHE_SPAN, cache_rows, whole_groups
from kogen.ops.heads.formulas import head_formula
from kogen.ops.heads.op import Sinks, scale_of, sinks_of
from kogen.ops.heads.sharing import Origin, find_origin, find_provider
from kogen.ops.indexer.op import Indexer
from kogen.ops.latent_attention.task import LatentAttentionTask
from kogen.ops.rope.op import rotated, table_of
from kogen.ops.rope.settings import Rope

MAX_ENTRY = 1024
TensorParts = Tensor | Sequence[Tensor]

_MOST_SPLITS = 64  # Each leaves a part of every head, and more would take longer to merge than they save.


def latent_attention(
    q: TensorParts,
    entry: TensorParts,
    scale: float | None = None,
    window: int | None = None,
    sinks: Parameter | None = None,
    summary: TensorParts | None = None,
    every: int | None = None,
    chosen: Tensor | str | None = None,
    unturn: Rope | None = None,
) -> Tensor:
    """Causal attention with one `entry` a token, which is every head's key. Its first part is also the value.

    Each part is split into heads: one for an entry or a summary. A token also sees the `summary` of the last of
    `every` tokens, for each such group that is whole, or only those `chosen` by `kg.select`. Without a summary,
    `chosen` picks single tokens, and a token sees those alone. It may be the name under which an earlier layer shared
    its choice. `unturn` takes the token's own rotation off the result, for values that were rotated as keys. The rest
    is as in `kg.attention`.
    """
    queries, entries, compressed = _parts(q), _parts(entry), () if summary is None else _parts(summary)
    widths, count = [part.width for part in queries], queries[0].heads
    for parts, wanted in ((queries, count), (entries, 1), (compressed or entries, 1)):
        if [(part.heads, part.width) for part in parts] != [(wanted, width) for width in widths]:
            shapes = " and ".join(part.shape for part in parts)
            refuse(f"latent_attention needs {wanted} head(s) of {widths} elements here, not {shapes}")
    if sum(widths) > MAX_ENTRY:
        refuse(f"an entry has up to {MAX_ENTRY} elements, not {sum(widths)}")
    if (summary is None) != (every is None):
        refuse("a summary and `every` go together")
    selection = () if chosen is None or isinstance(chosen, str) else (node_of(chosen, "latent_attention"),)
    origin, choosers = None, [node.op for node in selection]
    if isinstance(chosen, str):
        origin, shared, _ = find_origin(chosen, Indexer, "kg.select")
        choosers.append(shared)
    if any(not isinstance(op, Indexer) or op.every != (every or 1) for op in choosers):
        refuse("`chosen` takes the result of a kg.select with the same `every`, or with 1 if there is no summary")
    if choosers and window is not None and summary is None:
        refuse("without a summary, a token sees the `chosen` tokens alone, so it has no window")
    if unturn is not None and not _can_unturn(unturn, widths[0]):
        refuse(f"`unturn` takes a kg.Rope of adjacent pairs within the value's {widths[0]} elements, not {unturn!r}")
    seen, step = (None if n is None else positive(n, name) for n, name in ((window, "window"), (every, "every")))
    op = LatentAttention(seen, scale_of(scale, sum(widths)), len(widths), step or 0, unturn, origin)
    inputs = (*queries, *entries, *compressed, *selection, *sinks_of(sinks, count))
    return make(op, inputs, count * widths[0])


def _can_unturn(rope: object, width: int) -> bool:
    return isinstance(rope, Rope) and rope.pairs == "adjacent" and not rope.first and not rope.misfit(width)


def _parts(x: TensorParts) -> tuple[Node, ...]:
    return tuple(headed(part, "latent_attention") for part in (x if isinstance(x, Sequence) and x else [x]))


class LatentInputs(NamedTuple):
    queries: tuple[Node, ...]
    entries: tuple[Node, ...]  # What a token adds to the MLA cache.
    compressed: tuple[Node, ...]  # What a group of tokens adds to the compressed KV.
    chosen: tuple[Node, ...]
    sinks: tuple[Node, ...]


@dataclass(frozen=True)
class LatentAttention(Attending):
    """All heads share one vector a token, of `parts`, and one compressed vector for `every` tokens.

    With an `origin`, it takes the choice of that layer's indexer.
    """

    parts: int = 1
    every: int = 0
    unturn: Rope | None = None
    origin: Origin | None = None

    def sort(self, inputs: tuple[Node, ...]) -> LatentInputs:
        queries, entries, compressed = (inputs[n * self.parts : (n + 1) * self.parts] for n in range(3))
        chosen, sinks = (tuple(node for node in inputs if isinstance(node.op, kind)) for kind in (Indexer, Sinks))
        return LatentInputs(queries, entries, compressed if self.every else (), chosen, sinks)

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        lanes = [dict(zip(node.inputs, lane, strict=True)) for lane in zip(*inputs, strict=True)]
        shared = run.shared[self.origin.name] if self.origin else [None] * len(lanes)
        return np.stack([self._attend_in_lane(node, *own) for own in zip(lanes, shared, strict=True)])

    def _attend_in_lane(self, node: Node, given: Mapping[Node, Array], shared: Array | None) -> Array:
        q, entries, compressed, chosen, sinks = (
            np.concatenate([given[part] for part in parts], axis=-1) if parts else None
            for parts in self.sort(node.inputs)
        )
        assert q is not None and entries is not None
        count, keys = len(q), entries[:, 0]
        seen, chosen = self.visible(count), chosen if shared is None else shared
        if compressed is None and chosen is not None:
            seen &= _listed(chosen, count)
        if compressed is not None:
            groups = whole_groups(count, self.every)
            if chosen is not None:
                groups &= _listed(chosen, groups.shape[1])
            seen, keys = np.hstack([seen, groups]), np.vstack([keys, compressed[self.every - 1 :: self.every, 0]])
        values = keys[:, : node.inputs[0].width]
        heads = (
            attend(q[:, head] @ keys.T * self.scale, seen, values, None if sinks is None else sinks[:, head])
            for head in range(q.shape[1])
        )
        joined = np.stack(list(heads), axis=1)
        return (rotated(self.unturn, joined, -1) if self.unturn else joined).reshape(count, -1)

    def onsets(self, node: Node) -> Iterable[Onset]:
        yield from super().onsets(node)
        if self.every:
            yield Onset(COMPRESSION, self.every)

    @property
    def short_context(self) -> int | None:
        return self.unturn.short_context if self.unturn else None

    def common_form(self) -> Op:
        return replace(self, origin=self.origin and Origin(self.origin.name))

    def axis_inputs(self, node: Node) -> Sequence[Node]:
        inputs = self.sort(node.inputs)
        return inputs.queries + inputs.sinks

    def reads_parts(self, node: Node) -> bool:
        return True

    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        node = cuts[0].node
        inputs = self.sort(node.inputs)
        heads, widths = inputs.queries[0].heads, tuple(part.width for part in inputs.queries)
        sources = tuple(head_formula(part, scope) for part in (*inputs.queries, *inputs.entries, *inputs.compressed))
        chosen = scope.values[inputs.chosen[0]] if inputs.chosen else None
        ops = (twin.op for twin in scope.kind.twins[node])
        origins = [op.origin for op in ops if isinstance(op, LatentAttention) and op.origin]
        provider = find_provider(node, origins, scope) if origins else None
        chosen = provider.task.values[0] if provider else chosen
        units, unit_heads = unit_shape(heads, 1)
        name = scope.task_names.new("attention")
        splits = _split(units, bool(self.every or self.window), scope.grid, scope.knobs_of(name).attention_splits)
        partials = partials_exchange(units, unit_heads * round_up(widths[0], CACHE_SPAN) // 2, splits, scope)
        return LatentAttentionTask(
            name=name,
            heads=heads,
            widths=widths,
            window=self.window,
            scale=self.scale,
            sources=sources,
            value=scope.store(node, "attended"),
            splits=splits,
            partials=partials,
            cache=cache_rows(sum(widths), scope, windows=[self.window] * scope.layers),
            compressed=cache_rows(sum(widths), scope, self.every) if self.every else None,
            chosen=chosen,
            unturn=table_of(self.unturn, widths[0], scope) if self.unturn else None,
            sinks=scope.pack("sinks", [inputs.sinks]) if inputs.sinks else None,
            provider=provider,
        )


def _listed(chosen: Array, count: int) -> NDArray[np.bool_]:
    """For each token, which of `count` are in its list. The extra column takes the list's -1."""
    mask = np.zeros((len(chosen), count + 1), np.bool_)
    np.put_along_axis(mask, np.minimum(chosen.astype(np.int64), count), True, axis=1)
    return mask[:, :count]


def _split(units: int, short: bool, grid: Grid, wanted: int | None) -> int:
    """The blocks that share what a unit sees. All units read the same cache, so no L2 is any unit's own.

    A list that a window or compression keeps `short` leaves more blocks to other tasks.
    """
    room = max(1, grid.blocks // units)
    if wanted and wanted > room:
        raise ScheduleError(
            f"attention_splits is {wanted}, but {grid.blocks} blocks give each of {units} groups of heads at most "
            f"{room}; lower attention_splits, or raise blocks (the simulator has 8 without --sim-full-grid)"
        )
    return wanted or min(room, MOST_SHARERS if short else _MOST_SPLITS)
