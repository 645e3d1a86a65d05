"""The scheduler's entry point."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Literal

from kogen.errors import ScheduleError
from kogen.ir.geometry import (
    EXCHANGE_BUFFERS,
    MAX_BATCH_VOCABULARY,
    QUAD,
    TILE_ROWS,
    ceil_div,
    round_up,
    tile_bytes,
)
from kogen.ir.graph import Graph
from kogen.ir.knobs import Knobs
from kogen.ir.memory import DeviceMemory
from kogen.ir.op import Kind
from kogen.ir.schedule import Batch, Ranks, Routine, Schedule
from kogen.ir.scope import Context, Cut, RegionClass, arrivals
from kogen.schedule.check.kernel import check
from kogen.schedule.cost import costs_for
from kogen.schedule.listing import listing
from kogen.schedule.passes.all_reduces import fuse_all_reduces, gathered_sums
from kogen.schedule.passes.arrangement import arrange
from kogen.schedule.passes.cache_stream import stream_caches
from kogen.schedule.passes.classes import align_sends, classify
from kogen.schedule.passes.drafters import fit_drafter, lag_of, lendable, require_only_context
from kogen.schedule.passes.early_stages import hold_stages_early
from kogen.schedule.passes.fusion import fuse
from kogen.schedule.passes.head_filter import choose_filter
from kogen.schedule.passes.links import plan_links
from kogen.schedule.passes.lowering import lower_region
from kogen.schedule.passes.pacing import slow_spare_copies
from kogen.schedule.passes.placement import place
from kogen.schedule.passes.plain import lower_plainly
from kogen.schedule.passes.resources import choose_grid, operand_stages, size_buffers
from kogen.schedule.passes.sharding import shard_for
from kogen.schedule.passes.stream import choose_strategy, plan_stream, ring_bytes, wants_long_places
from kogen.schedule.passes.task_knobs import require_heeded, require_tasks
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
    if batch:
        return _plan(graph, target, weight_type, knobs, batch, draft, ranks)
    return choose_filter(lambda own: _plan(graph, target, weight_type, own, batch, draft, ranks), knobs)


def _plan(
    graph: Graph,
    target: Target,
    weight_type: Literal["bf16", "fp16"],
    knobs: Knobs,
    batch: Batch | None,
    draft: Graph | None,
    ranks: Ranks | None,
) -> Schedule:
    if knobs.of_tasks:
        unsteered = _plan(graph, target, weight_type, replace(knobs, of_tasks=()), batch, draft, ranks)
        require_tasks(knobs, unsteered)
        # The default delay follows what all tasks hold, and one task's knob must not change the others.
        knobs = replace(knobs, poll_delay_cycles=unsteered.stream.poll_delay_cycles)
    ranks = ranks or Ranks(graph.model_lanes, graph.model_lanes, target.latency.exchange_ns * (graph.model_lanes > 1))
    draft = draft and fit_drafter(draft, graph, batch)
    graph = align_sends(shard_for(graph, ranks, target))
    draft = draft and align_sends(shard_for(draft, ranks, target))
    if batch:
        knobs = replace(knobs, rows=batch.rows)
    lanes, fused = target.compute.lanes, _fuse(graph, knobs)
    drafted = _fuse(draft, knobs) if draft else []
    work = [_work(cuts, len(kind.members), lanes) for kind, tasks in fused for cuts in tasks]
    products = [x for _, tasks in (*fused, *drafted) for cuts in tasks for cut in cuts for x in cut.products]
    strategy = choose_strategy(target, knobs)
    pacing = [*_pacing_tiles(graph, fused), *(_pacing_tiles(draft, drafted) if draft else ())]
    pacing_tiles, routed = min(pacing, default=None), any(product.choices for product in products)
    grid = choose_grid(work, target, strategy, knobs, ranks.hosted, pacing_tiles, routed)
    encodings = {product.own_weight.encoding for product in products}
    grid = replace(grid, encodings=tuple(sorted(filter(None, encodings), key=str)))
    grid = replace(grid, long_places=wants_long_places(strategy, grid, target))
    placement = place(grid, target, ranks.hosted)
    memory, count = DeviceMemory(lanes, placement), sum(len(tasks) for _, tasks in (*fused, *drafted))
    recall = memory.recall(graph.recalled, graph.prologue.result.width) if graph.recalled else None
    same_tensors = bool(batch and batch.drafter == "mtp")
    contexts: list[Context] = []

    def lower(model: Graph, regions: _Fused, knobs: Knobs) -> tuple[Routine, ...]:
        prefix, first_region = ("", 0) if regions is fused else ("draft_", len(graph.regions))
        links = plan_links(model, grid.rows, memory, prefix, first_region, gathered_sums(regions))
        width = regions[0][0].region.result.width
        words = grid.rows * round_up(width, QUAD)
        writers = arrivals(width, grid) if knobs.exchange == "counter" else 0
        residual = memory.exchange(f"{prefix}residual", words, "f24+tag8", True, writers)
        # Before its 1/rms, a norm's result can overflow fp16. bf16 has the range of fp32.
        defer_scales = weight_type == "bf16"
        longest = operand_stages(width, grid, target)
        context = Context(
            grid=grid,
            placement=placement,
            operand_stages=longest,
            memory=memory,
            residual=residual,
            defer_scales=defer_scales,
            knobs=knobs,
            prefix=prefix,
            links=links,
            recall=recall,
            fed_back_region=len(model.layers) if model.feeds_back else None,
            tasks=count,
            target=target,
            costs=costs_for(target),
            ranks=ranks,
        )
        contexts.append(context)
        return tuple(lower_region(kind, tasks, context) for kind, tasks in regions)

    unfiltered = replace(knobs, head_filter="none")  # An int8 copy of a head serves one row.
    routines = lower(graph, fused, unfiltered if batch else knobs)
    drafting = replace(unfiltered if draft and draft.block else knobs, attention_splits=None, of_tasks=())
    memory.begin_drafter(same_tensors)
    drafts = lower(draft, drafted, drafting) if draft else ()
    token_map = memory.pack("token_map", (((draft.token_map,),),)) if draft and draft.token_map else None
    if ranks.count > 1:
        memory.link("shortlist", grid.consumers * QUAD, EXCHANGE_BUFFERS, "b32+tag32")
        memory.link("rank_vote", ranks.count * grid.warps * _VOTE_QUADS * QUAD, EXCHANGE_BUFFERS, "b32+tag32")
    else:
        memory.exchange("shortlist", grid.consumers * QUAD, "b32+tag32", True)
    memory.exchange("vote", grid.warps * grid.blocks * _VOTE_QUADS * QUAD, "b32+tag32", True)
    buffers = size_buffers([task for routine in (*routines, *drafts) for task in routine.tasks], grid, batch)
    stamps = round_up(4 * sum(link.buffers for link in memory.links), 16) * ranks.emulated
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
        packed=tuple(memory.lent.values()),
        exchanges=tuple(memory.exchanges),
        rope_tables=tuple(memory.rope_tables.values()),
        vocabulary=graph.vocabulary,
        weight_bytes=memory.weight_bytes,
        exchange_bytes=memory.exchange_bytes,
        copied_bytes=memory.copied_bytes,
        cache=memory.cache,
        trace_floats=memory.trace_floats,
        embedded=graph.table_rows("tokens") or 0,
        printer=listing,
        batch=batch,
        ranks=ranks,
        links=tuple(memory.links),
        inbox_bytes=memory.inbox_bytes,
        recurrent_bytes=memory.recurrent_bytes,
        recall=recall,
        plain=partial(lower_plainly, graph, contexts[0], ()),
    )
    if draft:
        second = replace(
            schedule,
            routines=drafts,
            packed=tuple(memory.packed.values()),
            vocabulary=draft.vocabulary,
            embedded=draft.table_rows("tokens") or 0,
            lag=lag_of(draft),
            token_map=token_map,
            block=draft.block,
            plain=partial(lower_plainly, draft, contexts[1], lendable(schedule.packed, same_tensors)),
        )
        require_only_context(second)
        schedule = replace(schedule, draft=second)
    if batch and schedule.vocabulary > MAX_BATCH_VOCABULARY:
        raise ScheduleError(
            f"the vocabulary has {schedule.vocabulary:,} tokens; with a batch or drafts the limit is "
            f"{MAX_BATCH_VOCABULARY:,}"
        )
    schedule = hold_stages_early(stream_caches(arrange(schedule, knobs)), knobs)
    schedule = slow_spare_copies(schedule, knobs)
    require_heeded(knobs, schedule)
    check(schedule)
    return schedule


def _pacing_tiles(graph: Graph, regions: _Fused) -> list[int]:
    """The tiles of each task in which every block must have one.

    With a tile that is summed over experts, a block cannot come to the next route before its producers are done with
    this one. Where tasks read only parts of their inputs, a tile of the residual shows that a block left the layer.
    """
    widths = []
    for node, kind in ((node, one) for one, _ in regions[1:-1] for node in one.region.nodes):
        if node.op.kind is Kind.PRODUCT and node.inputs[0].choices:
            widths.append(node.width)
        if node.op.reads_parts(node) and kind.repeats_in(graph):
            widths.append(kind.region.result.width)
    return [ceil_div(width, TILE_ROWS) for width in widths]


def _work(cuts: list[Cut], layers: int, lanes: int) -> tuple[int, int]:
    """The tiles that blocks share, and the bytes that one of them streams for a token."""
    tiles = sum(ceil_div(cut.node.width, TILE_ROWS) * (cut.node.choices or 1) for cut in cuts)
    sources = ((product.own_weight, product.inputs[0].choices) for product in cuts[0].products)
    return tiles, layers * sum(tile_bytes(w.columns, lanes, w.encoding) * (choices or 1) for w, choices in sources)


def _fuse(graph: Graph, knobs: Knobs) -> _Fused:
    merges = knobs.projections == "merged"
    fused = []
    for kind in classify(graph):
        tasks = fuse(kind.region, kind.repeats_in(graph), merges)
        joins = kind.region in graph.layers and knobs.all_reduce == "fused"
        fused.append((kind, fuse_all_reduces(tasks, kind.region) if joins else tasks))
    return fused
