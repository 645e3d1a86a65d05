"""Decides which projections have split-K, into how many slices, and whether these take an all-reduce from the link.

The choice decides the order of sums. So it is made for one row and for all of the card's SMs, whatever the kernel has.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kogen.ir.formula import Formula, Site, Term, terms_of
from kogen.ir.geometry import MAX_ROWS, TILE_ROWS, ceil_div
from kogen.ir.graph import Node, ordered
from kogen.ir.knobs import MAX_SLICES
from kogen.ir.op import Kind
from kogen.ir.scope import Cut, Scope
from kogen.ir.task import field_values
from kogen.ir.terms import AllReduced, Received
from kogen.ops.projection.split import SlicedSum, SplitProjection, adding_cycles, row_words, slice_cycles, teams
from kogen.ops.projection.sweep import Sweep
from kogen.ops.projection.task import Projection
from kogen.ops.projection.terms import Dot, Reduction

_KEPT_SHARE = 12  # The results of the most rows may take one part in so many of a block's shared memory.
_LEAST_SLICE_FRAGMENTS = 4  # What one warp multiplies at once.
_SLICES_OF_A_LANE = 8  # To add fewer saves less than a shuffle costs.
_ROWS_TOGETHER = 4  # More would only lengthen the code.
# Within this part of a task's own cost, more slices are better, since they leave fewer blocks polling.
_NEAR_BEST = 0.1
_HELD_STAGES = 6  # About as many as a projection takes from the ring before its input comes.


class Split(NamedTuple):
    slices: int
    sweep: Sweep


def choose_split(
    cuts: Sequence[Cut],
    sweeps: Sequence[Sweep],
    outputs: Sequence[Formula],
    operand: Node | None,
    reductions: Mapping[Node, Reduction],
    scope: Scope,
) -> Split | None:
    """For the projection of the `cuts`, of which nothing is stored yet."""
    grid, wanted = scope.grid, scope.context.knobs.split_k
    if scope.context.plain or wanted == 1 or not operand or not _can_split(cuts, sweeps, outputs, scope):
        return None
    (sweep,), tiles = sweeps, sum(ceil_div(cut.node.width, TILE_ROWS) for cut in cuts) * len(cuts[0].products)
    most = wanted or min(MAX_SLICES, sweep.width // (_LEAST_SLICE_FRAGMENTS * grid.lanes))
    counts = [n for n in range(2, most + 1) if sweep.width % (n * grid.lanes) == 0 and n >= sweep.stages]
    node_of = {reduction: node for node, reduction in reductions.items()}
    roots = [*(node_of[reduction].inputs[0] for reduction in sweep.reductions), operand]
    anew = [replace(sweep, formula=formula) for formula in _from_the_link(roots, cuts, scope)]
    if wanted:
        return Split(counts[-1], [sweep, *anew][-1]) if counts else None
    if _has_company(cuts, scope):
        return None

    costs, blocks, target = scope.context.costs, scope.context.most_blocks, scope.context.target
    exchange = target.latency.exchange_ns * target.compute.clock_mhz / 1e3

    def cycles(split: Split) -> float:
        """From when the input is published until a block has the result, without the exchange that both forms have."""
        sums = len(split.sweep.formula.find(AllReduced))
        loads = len(split.sweep.formula.find(Received)) + scope.context.ranks.count * sums
        sliced = ceil_div(tiles * split.slices, blocks) * slice_cycles(sweep.width // split.slices, loads, grid, costs)
        added = adding_cycles(row_words(tiles * split.slices, split.slices, len(sweep.reductions), 1), grid, costs)
        return sliced + added - exchange * bool(sums)

    stages = ceil_div(tiles, blocks) * sweep.stages
    whole = costs.task_cycles + costs.poll_cycles * sweep.stages * len(sweep.formula.find(Received))
    whole += costs.product_cycles * min(stages, _HELD_STAGES) + costs.stage_cycles * max(0, stages - _HELD_STAGES)
    # It takes every block, where the whole projection leaves most to other tasks.
    splits = (Split(n, one) for one in (sweep, *anew) for n in counts)
    gaining = [split for split in splits if cycles(split) + costs.task_cycles < whole]
    near = (split for split in gaining if cycles(split) <= min(map(cycles, gaining)) + _NEAR_BEST * costs.task_cycles)
    return max(near, key=lambda split: split.slices, default=None)


def _has_company(cuts: Sequence[Cut], scope: Scope) -> bool:
    """Whether a projection of its input, such as a shared expert's, is as wide and also leaves most blocks idle.

    Side by side with that one, the whole projection costs nothing.
    """
    own = [product for cut in cuts for product in cut.products]
    products = (node for node in scope.kind.region.nodes if node.op.kind is Kind.PRODUCT and node not in own)
    widths = (node.width for node in products if node.inputs == own[0].inputs and not node.own_weight.experts)
    return any(sum(cut.node.width for cut in cuts) <= n <= scope.context.most_blocks // 2 * TILE_ROWS for n in widths)


def with_split(task: Projection, split: Split, scope: Scope) -> SplitProjection:
    grid, target, slices = scope.grid, scope.context.target, split.slices
    fitting = (n for n in (1, 2, 4) if task.tiles * TILE_ROWS * n <= grid.consumers)
    sharers = min(fitting, key=lambda n: max(_SLICES_OF_A_LANE, ceil_div(slices, n)))
    words = grid.rows * row_words(task.tiles * task.matrices * slices, slices, len(split.sweep.reductions), sharers)
    # A poll that leaves before the other blocks' sums have arrived only delays the one that would find them.
    delay = round(target.latency.store_to_load_ns * target.compute.clock_mhz / 1e3)
    same = field_values(task)
    # Each row's all-reduce is a wait of its own.
    most = 1 if split.sweep.formula.find(AllReduced) else _ROWS_TOGETHER
    rows = min(most, ceil_div(grid.rows, teams(split.sweep.width // slices, grid)))
    same |= {"sweeps": (replace(split.sweep, poll_rows=rows),), "group_tiles": 1, "held_stages": 1}
    partials = scope.partials_exchange(task.name, words)
    return SplitProjection(**same, slices=slices, partials=partials, sharers=sharers, sum_delay_cycles=delay)


def _can_split(cuts: Sequence[Cut], sweeps: Sequence[Sweep], outputs: Sequence[Formula], scope: Scope) -> bool:
    context, region, product = scope.context, scope.kind.region, cuts[0].products[0]
    if product.own_weight.encoding or product.own_weight.experts or product.groups > 1 or len(sweeps) > 1:
        return False
    if any(cut.node is region.result or cut.sent or cut.node in context.links for cut in cuts):
        return False
    elements = TILE_ROWS * sum(ceil_div(cut.node.width, TILE_ROWS) for cut in cuts)
    sums = elements * len(cuts[0].products)
    if elements > scope.grid.consumers or 4 * MAX_ROWS * sums * _KEPT_SHARE > context.block_shared_bytes:
        return False
    finishing = (term for term in terms_of(outputs) if not isinstance(term, Dot | Reduction))
    return (
        _all_blocks_keep_pace(scope)
        and all(reduction.rule == "sum" for reduction in sweeps[0].reductions)
        and all(map(_fits_anywhere, sweeps[0].formula.terms))
        and all(_fits_anywhere(term) and not term.awaited for term in finishing)
    )


def _fits_anywhere(term: Term) -> bool:
    return set(Site) <= set(term.sites) and not term.states


def _all_blocks_keep_pace(scope: Scope) -> bool:
    """Every block reads the partial sums, so each must have a part of the region's result, or vote after it."""
    region = scope.kind.region
    if scope.kind.name in ("prologue", "epilogue"):
        return scope.kind.name == "epilogue"
    limits_blocks = any(node.op.routes or node.op.reads_parts(node) for node in region.nodes)
    return limits_blocks or ceil_div(region.result.width, TILE_ROWS) >= scope.context.most_blocks


def _from_the_link(roots: Sequence[Node], cuts: Sequence[Cut], scope: Scope) -> Iterator[Formula]:
    """The formula of the `roots`, if it can compute the map of an all-reduce anew in place of waiting for it."""
    products = {product for cut in cuts for product in cut.products}
    # Some task must still wait for the map, and an earlier one with split-K may have computed it anew too.
    splits = products | {node for node, value in scope.values.items() if value.in_blocks is not None}
    needed_elsewhere = set(ordered([scope.kind.region.result], splits.__contains__))
    stored = [node for node in ordered(roots, scope.values.__contains__) if node in scope.values]
    for node in stored if scope.context.knobs.all_reduce == "fused" else ():
        cone = [node] if node.op.leaf else [*scope.cone(node.inputs), node]
        sums = [one for one in cone if one.message and not one.message.optional]
        rest = (one.op.kind is Kind.POINTWISE and not one.op.stored for one in cone if one not in sums)
        if not (sums and all(rest) and node in needed_elsewhere):
            continue
        builder = scope.builder()
        for one in sums:
            assert one.message is not None
            link = scope.context.links[one.message.source]
            builder.bind(one, builder.step(SlicedSum(link, one.width, one.message.delay, one.message.own)))
        if node not in sums:
            builder.bind(node, builder.step(node.op.term(node, scope), *map(builder.add, node.inputs)))
        formula = builder.finish(roots)
        fits = all(isinstance(term, SlicedSum) or _fits_anywhere(term) for term in formula.terms)
        if fits and all(term.value.exchange for term in formula.find(Received)):
            yield formula
