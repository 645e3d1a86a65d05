"""The scheduler's entry point."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from kogen.dsl.graph import GATHERS, Graph, Latent
from kogen.errors import ScheduleError
from kogen.schedule.checker import check
from kogen.schedule.classes import RegionClass, align_sends, classify
from kogen.schedule.fusion import Cut, fuse
from kogen.schedule.geometry import (
    ELEMENT_BYTES,
    LANE_BYTES,
    MAX_BATCH_VOCABULARY,
    MAX_ROWS,
    QUAD,
    SLOTS,
    TILE_ROWS,
    ceil_div,
    round_up,
    tile_bytes,
)
from kogen.schedule.knobs import Knobs
from kogen.schedule.links import plan_links
from kogen.schedule.lowering import Lowering
from kogen.schedule.memory import DeviceMemory
from kogen.schedule.placement import place
from kogen.schedule.program import Batch, Ranks, Routine, Schedule
from kogen.schedule.resources import choose_grid, operand_stages, size_buffers
from kogen.schedule.scope import Context, arrivals
from kogen.schedule.sharding import shard
from kogen.schedule.stream import choose_strategy, plan_stream, ring_bytes
from kogen.schedule.values import Packed
from kogen.target.schema import Target

_VOTE_QUADS = 2
_Fused = list[tuple[RegionClass, list[list[Cut]]]]


def plan(
    graph: Graph,
    target: Target,
    weight_type: Literal["bf16", "fp16"],
    knobs: Knobs,
    batch: Batch | None = None,
    draft: Graph | None = None,
    ranks: Ranks | None = None,
) -> Schedule:
    """`graph`'s weights, cache and sums are the same with any `batch` and `draft` as with none."""
    ranks = ranks or Ranks(graph.lanes, graph.lanes, target.latency.exchange_ns * (graph.lanes > 1))
    graph, draft = align_sends(shard(graph, ranks.count)), draft and align_sends(shard(draft, ranks.count))
    if batch:
        knobs = replace(knobs, rows=min(MAX_ROWS, batch.seats * (1 + batch.drafts)))
    lanes, fused = target.compute.lanes, _fuse(graph)
    drafted = _fuse(draft) if draft else []
    work = [_work(cuts, len(kind.members), lanes) for kind, tasks in fused for cuts in tasks]
    linears = [cut.linears[0] for _, tasks in (*fused, *drafted) for cuts in tasks for cut in cuts if cut.linears]
    strategy = choose_strategy(target, knobs)
    pacing_tiles, routed = _pacing_tiles([*fused[1:-1], *drafted[1:-1]]), any(linear.slots for linear in linears)
    grid = choose_grid(work, target, strategy, knobs, ranks.hosted, pacing_tiles, routed)
    grid = replace(grid, encodings=tuple(sorted({linear.attribute.encoding for linear in linears} - {None})))
    placement = place(grid, target, ranks.hosted)
    memory, count = DeviceMemory(lanes, placement), sum(len(tasks) for _, tasks in (*fused, *drafted))
    recall_bytes = round_up(graph.prologue.result.width * ELEMENT_BYTES, LANE_BYTES)
    recall = memory.history(1, recall_bytes) if graph.recalled else None

    def lower(model: Graph, regions: _Fused, knobs: Knobs) -> tuple[tuple[Routine, ...], tuple[Packed, ...]]:
        prefix, first_region = ("", 0) if regions is fused else ("draft_", len(graph.regions))
        links = plan_links(model, grid.rows, memory, prefix, first_region)
        width = regions[0][0].region.result.width
        words = grid.rows * round_up(width, QUAD)
        carry = memory.exchange(f"{prefix}carry", words, "f24+tag8", True, arrivals(width, grid, knobs))
        # Before its 1/rms, a norm's result can overflow fp16. bf16 has the range of fp32.
        defer_scales = weight_type == "bf16"
        longest = operand_stages(width, grid, target)
        context = Context(grid, placement, longest, memory, carry, defer_scales, knobs, prefix, links, recall, count)
        last = len(model.layers) if model.recalled else None
        lowered = tuple(Lowering(kind, tasks, context, last in kind.members).routine() for kind, tasks in regions)
        return lowered, memory.take_packed(same_tensors=model.recalled)

    routines, packed = lower(graph, fused, knobs)
    drafts, drafts_packed = lower(draft, drafted, replace(knobs, attention_splits=None)) if draft else ((), ())
    if ranks.count > 1:
        memory.link("shortlist", grid.consumers * QUAD, SLOTS, "b32+tag32")
        memory.link("rank_vote", ranks.count * grid.warps * _VOTE_QUADS * QUAD, SLOTS, "b32+tag32")
    else:
        memory.exchange("shortlist", grid.consumers * QUAD, "b32+tag32", True)
    memory.exchange("vote", grid.warps * grid.blocks * _VOTE_QUADS * QUAD, "b32+tag32", True)
    buffers = size_buffers([task for routine in (*routines, *drafts) for task in routine.tasks], grid, batch)
    stamps = round_up(4 * sum(link.slots for link in memory.links), 16) * ranks.emulated
    buffers = replace(buffers, total_bytes=buffers.total_bytes + stamps)
    stream = plan_stream(strategy, routines[1:-1], buffers.total_bytes, grid, target, knobs, ranks.hosted)
    schedule = Schedule(
        target=target,
        weight_type=weight_type,
        grid=grid,
        stream=stream,
        placement=placement,
        shared=replace(buffers, total_bytes=buffers.total_bytes + ring_bytes(stream.ring_stages, grid)),
        routines=routines,
        packed=packed,
        exchanges=tuple(memory.exchanges),
        rope_tables=tuple(memory.rope_tables.values()),
        vocabulary=graph.vocabulary,
        weight_bytes=memory.weight_bytes,
        exchange_bytes=memory.exchange_bytes,
        copied_bytes=memory.copied_bytes,
        cache_bytes_per_page=memory.cache_bytes_per_page,
        trace_floats=memory.trace_floats,
        batch=batch,
        ranks=ranks,
        links=tuple(memory.links),
        inbox_bytes=memory.inbox_bytes,
    )
    if draft:
        second = replace(schedule, routines=drafts, packed=drafts_packed, vocabulary=draft.vocabulary)
        schedule = replace(schedule, draft=second)
    if batch and schedule.vocabulary > MAX_BATCH_VOCABULARY:
        raise ScheduleError(
            f"the vocabulary has {schedule.vocabulary:,} tokens; with a batch or drafts the limit is "
            f"{MAX_BATCH_VOCABULARY:,}"
        )
    check(schedule)
    return schedule


def _pacing_tiles(layers: _Fused) -> int | None:
    """The fewest tiles of a task in which every block must have one.

    With a tile that is summed over experts, a block cannot come to the next route before its feeders are done with
    this one. Where tasks read only parts of their inputs, a tile of the carry shows that a block has left the layer.
    """
    widths = []
    for node, carry in ((node, kind.region.result) for kind, _ in layers for node in kind.region.nodes):
        if node.op == "linear" and node.inputs[0].slots:
            widths.append(node.width)
        if node.op in GATHERS or node.groups > 1 or isinstance(node.attribute, Latent):
            widths.append(carry.width)
    return min((ceil_div(width, TILE_ROWS) for width in widths), default=None)


def _work(cuts: list[Cut], layers: int, lanes: int) -> tuple[int, int]:
    """The tiles that blocks share, and the bytes that one of them streams for a token."""
    tiles = sum(ceil_div(cut.node.width, TILE_ROWS) * (cut.node.slots or 1) for cut in cuts)
    sources = ((linear.attribute, linear.inputs[0].slots) for linear in cuts[0].linears)
    return tiles, layers * sum(tile_bytes(w.columns, lanes, w.encoding) * (slots or 1) for w, slots in sources)


def _fuse(graph: Graph) -> _Fused:
    return [(kind, fuse(kind.region, repeated=kind.region in graph.layers)) for kind in classify(graph)]
