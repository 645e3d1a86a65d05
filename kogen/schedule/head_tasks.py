"""Schedules the tasks that work on heads: attention of both kinds, and selection."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from kogen.dsl.graph import Latent, Node
from kogen.errors import ScheduleError
from kogen.schedule.formula import Formula
from kogen.schedule.geometry import (
    ELEMENT_BYTES,
    LATENT_SPAN,
    MAX_ROWS,
    QUAD,
    TALLY_BINS,
    TALLY_ROUNDS,
    page_bytes,
    round_up,
)
from kogen.schedule.placement import count_scorers, run_tokens, slice_values, split_attention, split_latent
from kogen.schedule.scope import Scope
from kogen.schedule.tasks import Attention, LatentAttention, Select, unit_shape


def attention(scope: Scope, node: Node) -> Attention:
    query, key = node.inputs[:2]
    formulas = tuple(_head_formula(scope, source) for source in node.inputs[:3])
    units, unit_heads = unit_shape(query.heads, key.heads)
    context = scope.context
    units_per_l2, splits = split_attention(units, scope.grid, context.placement, context.knobs.attention_splits)
    windows = scope.kind.windows[node]
    window = min(filter(None, windows), default=None)
    slices = slice_values(query.width, splits, window, scope.grid, context.knobs.attention_slices)
    partials = None
    if splits > 1:
        words = scope.grid.rows * units * splits * unit_heads * query.width * QUAD
        partials = scope.memory.exchange(scope.exchange_name("partials"), words, "b32+tag32", broadcast=False)
    value = scope.values[node] = scope.store(node, "attended")
    page = page_bytes(query.width, scope.grid.lanes)
    offset = scope.memory.cache(len(scope.kind.members) * units * page)
    shape = (query.heads, key.heads, query.width, window, node.attribute.scale)
    name = scope.task_names.new("attention")
    run = run_tokens(query.width, unit_heads, scope.grid, context.operand_stages)
    task = Attention(name, *shape, formulas, value, splits, partials, offset, page, units_per_l2, slices, run)
    if sinks := node.inputs[3:]:
        task = replace(task, sinks=scope.pack("sinks", [sinks]))
    return replace(task, windows=windows) if len(set(windows)) > 1 else task


def latent_attention(scope: Scope, node: Node) -> LatentAttention:
    settings: Latent = node.attribute
    inputs, context = settings.sort(node.inputs), scope.context
    heads, widths = inputs.queries[0].heads, tuple(part.width for part in inputs.queries)
    formulas = tuple(map(partial(_head_formula, scope), (*inputs.queries, *inputs.entries, *inputs.summaries)))
    chosen = scope.values[inputs.chosen[0]] if inputs.chosen else None
    bounded = settings.window and (chosen or not settings.every)
    most_seen = (settings.window or 0) + (chosen.width if chosen else 0) if bounded else None
    units, unit_heads = unit_shape(heads, 1)
    splits, partials = split_latent(units, most_seen, scope.grid, context.knobs.attention_splits), None
    if splits > 1:
        words = scope.grid.rows * units * splits * unit_heads * widths[0] * QUAD
        partials = scope.memory.exchange(scope.exchange_name("partials"), words, "b32+tag32", broadcast=False)
    value = scope.values[node] = scope.store(node, "attended")
    row_bytes = round_up(sum(widths), LATENT_SPAN) * ELEMENT_BYTES
    return LatentAttention(
        scope.task_names.new("attention"),
        *(heads, widths, settings.window, settings.scale, formulas, value, splits, partials),
        entries=scope.history(row_bytes),
        summaries=scope.history(row_bytes, settings.every) if settings.every else None,
        chosen=chosen,
        unturn=settings.unturn and scope.memory.rope_table(settings.unturn, widths[0]),
        sinks=scope.pack("sinks", [inputs.sinks]) if inputs.sinks else None,
    )


def select(scope: Scope, node: Node) -> Select:
    query, every, scorers = node.inputs[0], node.attribute.every, count_scorers(scope.grid)
    formulas = tuple(map(partial(_head_formula, scope), node.inputs))
    value = scope.values[node] = scope.store(node, "chosen")
    words = scope.grid.rows * TALLY_ROUNDS * scorers * TALLY_BINS * 2
    tallies = scope.memory.exchange(scope.exchange_name("tallies"), words, "b32+tag32", broadcast=False)
    keys = scope.history(round_up(query.width, LATENT_SPAN) * ELEMENT_BYTES, every)
    scores = scope.memory.history(1, 4 * MAX_ROWS, every)
    name = scope.task_names.new("select")
    return Select(name, query.heads, query.width, formulas, value, scorers, tallies, keys, scores)


def _head_formula(scope: Scope, root: Node) -> Formula:
    formula = scope.builder({}).finish([root])
    if len({rope.pairs for rope in formula.attributes("rope")}) > 1:
        raise ScheduleError(f"{root.where}: one tensor is rotated both in halves and in adjacent pairs; choose one")
    terms = (
        replace(term, attribute=scope.memory.rope_table(term.attribute, root.width)) if term.op == "rope" else term
        for term in formula.terms
    )
    return replace(formula, terms=tuple(terms))
