"""Routing in the DSL and in the schedule, without a compiler."""

from __future__ import annotations

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from schedules import at_its_line, changed

import kogen
import kogen.dsl as kg
from kogen.bench.choices import Follower, agreement
from kogen.dsl.tracing import trace
from kogen.ir.graph import Node
from kogen.ir.knobs import Knobs
from kogen.ir.meaning import Interpreter
from kogen.ir.schedule import Ranks
from kogen.models.source import open_model
from kogen.ops.core.inputs import Residual
from kogen.ops.experts.choices import TopGroups, TopK
from kogen.schedule.check.kernel import check
from kogen.schedule.planner import plan
from kogen.target.loading import load_target

NAN = float("nan")


@pytest.mark.parametrize(
    ("choice", "scores", "mask"),
    [
        (TopK(2, 4), [1, 3, -2, 2], [0, 1, 0, 1]),
        (TopK(2, 4), [5, 7, 5, 5], [1, 1, 0, 0]),
        (TopK(2, 4), [1, NAN, 3, 4], [NAN] * 4),
        (TopGroups(1, 2, best=1), [9, 0, 0, 5, 5, 0], [1, 1, 1, 0, 0, 0]),
        (TopGroups(1, 2, best=2), [9, 0, 0, 5, 5, 0], [0, 0, 0, 1, 1, 1]),
    ],
)
def test_the_meaning_of_a_choice(choice, scores, mask):
    source = Node(Residual(), (), len(scores))
    node = Node(choice, (source,), len(scores))
    found = Interpreter([0], None).evaluate(node, {source: np.array([[scores]], np.float32)})
    np.testing.assert_array_equal(found[0, 0], mask)


def test_only_a_gap_that_bf16_explains_is_a_near_tie():
    scores = np.array([[1, 0.5, 0], [1, 1.01, 0], [1, 1.03, 0]], np.float32)
    first = np.zeros((3, 1), np.int64)
    found = agreement(Follower([], [(scores, first)]), Follower([], [(scores + 0.01, first)]))
    assert (found.choices, found.near_ties, found.unexplained) == (3, 1, 1)


def compile_block(block):
    def forward(tokens, w, c):
        return kg.linear(kg.layers(lambda x, i: block(x, w), kg.embedding(tokens, w.e, 9, 12), 2), w.head, 9)

    return plan(trace(forward, None), load_target("h200"), "bf16", Knobs())


def mlp(x, own):
    return kg.linear(kg.relu(kg.linear(x, own.up, 8)), own.down, 12)


def chosen(x, w):
    """The last two arguments of kg.experts."""
    scores = kg.linear(x, w.router, 4)
    return kg.top_k(scores, 2), scores


MISTAKES = [
    (lambda x, w: kg.top_k(x, 13), "up to 12 of these 12 scores, not 13"),
    (lambda x, w: kg.top_k(kg.linear(x, w.a, 99), 17), "up to 16 of these"),
    (lambda x, w: kg.top_k(kg.linear(x, w.a, 1025), 1), "up to 1024 experts"),
    (lambda x, w: kg.top_k(kg.heads(x, 4), 1), "one vector a token"),
    (lambda x, w: kg.top_groups(x, 5, 1), "equal groups, and not 5"),
    (lambda x, w: kg.top_groups(x, 4, 2, best=4), "by the best 4 of their 3"),
    (lambda x, w: kg.hashed(x, w.table, 9, 2, 4), "takes the model's tokens"),
    (lambda x, w: kg.hashed(kg.positions(), w.table, 9, 5, 4), "not 5 of 4"),
    (lambda x, w: kg.experts(lambda e: mlp(x, w.all[e]), x > 0, x), "takes a kg.top_k or a kg.hashed"),
    (lambda x, w: kg.experts(lambda e: mlp(x, w.all[e]), chosen(x, w)[0], x), "a weight for each"),
    (lambda x, w: kg.experts(lambda e: kg.relu(mlp(x, w.all[e])), *chosen(x, w)), "must end in a kg.linear"),
    (lambda x, w: kg.experts(lambda e: mlp(x, w.shared), *chosen(x, w)), "must end in a kg.linear"),
    (lambda x, w: kg.experts(lambda e: mlp(kg.linear(x, w.a[e], 12), w.all[e]), *chosen(x, w)), "expert"),
]


@pytest.mark.parametrize(("block", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_the_error_points_at_the_line(block, message):
    with at_its_line(block, message):
        compile_block(block)


def test_a_layer_has_one_mixture():
    def block(x, w):
        x = x + kg.experts(lambda e: mlp(x, w.first[e]), *chosen(x, w.a))
        return x + kg.experts(lambda e: mlp(x, w.second[e]), *chosen(x, w.b))

    with pytest.raises(kogen.KogenError, match=f"^{re.escape(__file__)}:.*one kg.experts"):
        compile_block(block)


def test_a_shared_expert_streams_while_the_router_decides():
    schedule = compile_block(lambda x, w: mlp(x, w.shared) + kg.experts(lambda e: mlp(x, w.all[e]), *chosen(x, w)))
    check(schedule)
    tasks = schedule.routines[1].tasks
    streamed = [task.weights.first.names[0] if getattr(task, "weights", None) else task.name for task in tasks]
    assert streamed[:4] == ["router", "route", "shared.up", "all.*.up"]


@pytest.fixture(scope="module")
def graph(tiny):
    return open_model(tiny("gpt-oss"), None, weights=False, quantised="fp8").graph


def test_every_block_needs_a_tile_of_the_experts_output(graph):
    with pytest.raises(kogen.ScheduleError, match="blocks is 13, but each must write one of a layer's 12 last"):
        plan(graph, load_target("h200"), "bf16", Knobs(blocks=13))


def test_ranks_share_the_columns_of_every_expert(tiny):
    graph = open_model(tiny("mixtral"), None, weights=False).graph
    *_, first, last = (
        task
        for task in plan(graph, load_target("h200"), "bf16", Knobs(), ranks=Ranks(2)).routines[1].tasks
        if getattr(task, "route", None)
    )
    assert (first.weights.first.experts, first.weights.first.rows, last.weights.first.columns) == (5, 68, 68)


def second_route(route):
    return replace(route, name="again", value=replace(route.value, name="again"))


MUTANTS = {
    "a route that comes late": (lambda t: {t.route: t.gate_up, t.gate_up: t.route}, "a route that comes later"),
    "a route before its scores": (lambda t: {t.route: t.router, t.router: t.route}, "route: it waits for router"),
    "a dropped route": (lambda t: {t.route: ()}, "a route that comes later"),
    "a second route": (lambda t: {t.route: (t.route, second_route(t.route))}, "a second route overwrites"),
    "experts without a route": (lambda t: {t.gate_up: replace(t.gate_up, route=None)}, "does not choose among"),
    "dense weights with a route": (lambda t: {t.o_proj: replace(t.o_proj, route=t.route)}, "does not choose among"),
    "a route among too many": (
        lambda t: {t.gate_up: replace(t.gate_up, route=replace(t.route, experts=7))},
        "does not choose among",
    ),
    "experts held before the route": (lambda t: {t.gate_up: replace(t.gate_up, held_stages=1)}, "a cycle of waits"),
}


@pytest.fixture(scope="module", params=["h200", "mi300x"])
def sound(request, graph):
    schedule = plan(graph, load_target(request.param), "bf16", Knobs())
    check(schedule)
    return schedule


def named_tasks(schedule):
    return SimpleNamespace(**{task.name: task for task in schedule.routines[1].tasks})


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_of_the_tasks_is_rejected(sound, name):
    mutate, message = MUTANTS[name]
    first, layer, *rest = sound.routines
    instead = (mutate(named_tasks(sound)).get(task, task) for task in layer.tasks)
    tasks = tuple(task for found in instead for task in (found if isinstance(found, tuple) else [found]))
    with pytest.raises(kogen.ScheduleError, match=message):
        check(replace(sound, routines=(first, replace(layer, tasks=tasks), *rest)))


@pytest.mark.parametrize(
    ("find", "changes", "message"),
    [
        (lambda s, t: s.grid, {"blocks": 100}, "a block with no expert's tile"),
        (lambda s, t: s.grid, {"encodings": ()}, "quantised stages overlap"),
        (lambda s, t: t.gate_up.values[0].exchange, {"words": 160}, "gate_up overlaps the next buffer"),
        (lambda s, t: t.down_proj.weights.first, {"experts": 7}, "weights: .* overlaps"),
        (lambda s, t: t.gate_up.sweeps[-1], {"together": 999}, "operand overlaps"),
    ],
    ids=["an idle block", "16-bit places", "room for one expert", "an expert too many", "too many operands"],
)
def test_a_mutant_of_the_sizes_is_rejected(sound, find, changes, message):
    item = find(sound, named_tasks(sound))
    with pytest.raises(kogen.ScheduleError, match=message):
        check(changed(sound, item, **changes))


def test_layers_with_experts_share_one_loop_whatever_their_windows_and_a_block_has_one_group():
    schedule = plan(open_model("gpt-oss-20b", None, weights=False).graph, load_target("h200"), "bf16", Knobs())
    assert [routine.name for routine in schedule.routines] == ["prologue", "layer", "epilogue"]
    assert named_tasks(schedule).attention.windows == (128, None) * 12
    assert named_tasks(schedule).gate_up.group_tiles == 11


def test_quantised_weights_are_held_by_the_place():
    """4 tiles of 4 stages lie in 8 places. Weights with scales hold only the 4 that meet the operand's first span."""
    graphs = (open_model("llama-3.1-8b", None, weights=False, quantised=name).graph for name in ("fp8", "lossless"))
    scaled, schedule = (plan(graph, load_target("h200"), "bf16", Knobs(held_stages=12)) for graph in graphs)
    task = named_tasks(schedule).o_proj
    assert (named_tasks(scaled).o_proj.held_stages, task.held_stages) == (4, 8)
    with pytest.raises(kogen.ScheduleError, match="wait for ones that never come"):
        check(changed(schedule, task, held_stages=10))
    with pytest.raises(kogen.ScheduleError, match="part of a quantised tile"):
        check(changed(schedule, task, held_stages=7))


@pytest.mark.parametrize(
    ("copies", "ring", "in_turns"), [(1, 9, False), (2, 3, True), (4, 9, True), (3, 3, False), (5, 9, False)]
)
def test_producers_take_turns_if_each_copy_has_one(graph, copies, ring, in_turns):
    schedule = plan(graph, load_target("h200"), "bf16", Knobs(copies_in_flight=copies, ring_stages=ring))
    assert schedule.stream.in_turns == in_turns == (f"feeders={copies}" in str(schedule))
    if copies > 1 and not in_turns:
        with pytest.raises(kogen.ScheduleError, match="a turn has no producer warp, or a producer warp could miss"):
            check(changed(schedule, schedule.stream, in_turns=True))
