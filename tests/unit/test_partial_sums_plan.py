"""Split-K and fused all-reduces: what is planned, and what the checker rejects."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cache

import pytest
from schedules import changed, swapped

import kogen
import kogen.dsl as kg
from kogen.compiler.parallelism import Parallelism
from kogen.compiler.pipeline import find_model
from kogen.compiler.scheduling import plan_single
from kogen.compiler.spec import BuildSpec
from kogen.dsl.tracing import trace
from kogen.ir.formula import find_terms
from kogen.ir.knobs import Knobs
from kogen.ir.terms import AllReduced
from kogen.models.source import open_model
from kogen.resources import TEMPLATES
from kogen.schedule.check.kernel import check
from kogen.schedule.cost import predict
from kogen.schedule.planner import plan
from kogen.schedule.prefill import plan_prefill
from kogen.target.loading import load_target
from kogen.tune.comparison import same_sums

SHAPES = TEMPLATES.parent / "benchmarks/shapes"
STREAMS = str(SHAPES / "deepseek-v4-flash-8-layers.json")
ROUTED, LANES = "qwen3-30b-a3b", "laneformer-2b"


@cache
def graph_of(model):
    return open_model(model, None, weights=False).graph


@cache
def planned(model, tp=8, **knobs):
    graph, target = graph_of(model), load_target("h200")
    ranks = Parallelism(tp).ranks(graph.model_lanes, target)
    return plan(graph, target, "bf16", Knobs(head_filter="none", **knobs), ranks=ranks)


def splits(schedule):
    """For each task with split-K, its slices and what they compute."""
    return {
        task.name: (task.slices, task.equations())
        for _, task in schedule.tasks()
        if hasattr(task, "slices") and task.stream
    }


def task_of(schedule, name):
    return next(task for _, task in schedule.tasks() if task.name == name)


def test_only_matrices_of_few_rows_are_split():
    assert {"hc_attn_fn", "hc_ffn_fn", "hc_head_fn"} <= set(splits(planned(STREAMS)))
    assert set(splits(planned(ROUTED))) == {"gate"}
    assert not splits(planned("llama-3.2-1b", 1)) and not splits(planned("llama-3.2-1b"))


def test_a_router_takes_its_all_reduce_from_the_link():
    assert "all_ranks(o_proj)" in splits(planned(ROUTED))["gate"][1][0]
    assert "all_ranks" not in splits(planned(ROUTED, all_reduce="apart", split_k=8))["gate"][1][0]


def test_one_of_two_splits_waits_for_a_map_that_nothing_else_reads():
    def forward(tokens, w, c):
        def block(x, i):
            y = kg.linear(kg.silu(kg.linear(x, w[i].up, 4096)), w[i].down, 4096)
            few = (kg.linear(kg.rms_norm(y, w[i][n].norm, 1e-6), w[i][n].few, 16) for n in range(2))
            return x + kg.linear(kg.concat(*few), w[i].out, 4096)

        return kg.linear(kg.layers(block, kg.embedding(tokens, w.table, 64, 4096), 2), w.head, 64)

    target = load_target("h200")
    schedule = plan(trace(forward, None), target, "bf16", Knobs(), ranks=Parallelism(8).ranks(1, target))
    assert sorted("all_ranks" in equations[0] for _, equations in splits(schedule).values()) == [False, True]


def test_the_order_of_sums_depends_on_neither_rows_nor_blocks():
    assert splits(planned(ROUTED)) == splits(planned(ROUTED, rows=16, blocks=40, held_stages=0))


def test_the_tuner_knows_that_the_link_changes_the_bits_of_equal_slices():
    fused = planned(ROUTED)
    apart = planned(ROUTED, all_reduce="apart", split_k=splits(fused)["gate"][0])
    assert {name: slices for name, (slices, _) in splits(apart).items()} == {"gate": splits(fused)["gate"][0]}
    assert not same_sums(apart, fused, 0) and same_sums(planned(ROUTED, rows=2, operand="polled"), fused, 0)


def test_lossless_weights_keep_the_splits_of_bf16(tmp_path):
    """Its router is compressed together with the shared expert, which has the same input."""
    config = json.loads((SHAPES / "qwen3.5-35b-a3b.json").read_text())
    sizes = {"hidden_size": 8192, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
    config |= sizes | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    specs = (BuildSpec.of(path, target="h200", weights=weights) for weights in (None, "lossless"))
    plain, lossless = (plan_single(spec, find_model(spec, weights=False).describe()).schedule for spec in specs)
    assert splits(plain) and splits(lossless) == splits(plain)
    assert lossless.weight_bytes < 0.9 * plain.weight_bytes


@pytest.mark.parametrize(
    ("model", "off"), [(ROUTED, {"split_k": 1}), (STREAMS, {"split_k": 1}), (LANES, {"all_reduce": "apart"})]
)
def test_each_pass_is_predicted_to_gain_and_takes_no_memory_for_weights(model, off):
    fused, plain = planned(model), planned(model, **off)
    assert predict(fused, 1024).us_per_token < predict(plain, 1024).us_per_token
    assert fused.weight_bytes == plain.weight_bytes and not splits(plain)


def test_shared_and_routed_experts_are_added_before_they_are_sent():
    for routine in planned(STREAMS).routines[1:-1]:
        assert sum(bool(value.link) for task in routine.tasks for value in task.values) == 1


@pytest.mark.parametrize("model", [ROUTED, LANES])
def test_prefill_follows_neither_pass(model):
    assert str(plan_prefill(planned(model))) == str(plan_prefill(planned(model, split_k=1, all_reduce="apart")))


def test_layers_before_a_delayed_sum_share_the_code_of_the_others():
    assert [routine.name for routine in planned(LANES).routines] == ["prologue", "layer", "epilogue"]


def test_a_map_stages_only_short_vectors_of_exchanges():
    assert [value.name for value in planned(STREAMS).routines[1].tasks[-1].staged] == ["sinkhorn"]
    assert not task_of(planned(STREAMS), "map").staged


def gate(**changes):
    return changed(planned(ROUTED), task_of(planned(ROUTED), "gate"), **changes)


def part_of_gate(part, **changes):
    return changed(planned(ROUTED), part(task_of(planned(ROUTED), "gate")), **changes)


def before_the_map():
    layer = planned(ROUTED).routines[1]
    first, second = (task_of(planned(ROUTED), name) for name in ("sum_o_proj", "gate"))
    tasks = tuple({first: second, second: first}.get(task, task) for task in layer.tasks)
    return changed(planned(ROUTED), layer, tasks=tasks)


def gathered(change):
    (term,) = find_terms(planned(STREAMS).routines[1].tasks[-1].formulas, AllReduced)
    return swapped(*change(term), planned(STREAMS))


MUTANTS = {
    "uneven slices": (lambda: gate(slices=7), "not every column is multiplied once"),
    "slices of two stages": (lambda: gate(slices=1), "not every column is multiplied once"),
    "too few partial sums": (lambda: part_of_gate(lambda x: x.partials, words=1024), "overlap the next buffer of"),
    "too many lanes for an element": (lambda: gate(sharers=4), "some are never added"),
    "no room for the operand": (lambda: changed(gate(), gate().shared, workspace_bytes=512), "partial sums overlap"),
    "a maximum in parts": (lambda: part_of_gate(lambda x: x.operand.reductions[0], rule="max"), "do not add up"),
    "a result over an owner's copy": (lambda: part_of_gate(lambda x: x.values[0], in_blocks=0), "owner's copies: "),
    "a result with no place": (lambda: part_of_gate(lambda x: x.values[0], in_blocks=None), "never published"),
    "a whole projection's result in blocks": (
        lambda: changed(planned(ROUTED), task_of(planned(ROUTED), "q_k_v").values[0], in_blocks=0),
        "no exchange brings it all there",
    ),
    "too many rows at once": (lambda: part_of_gate(lambda x: x.operand, poll_rows=9), "too few rows"),
    "no room to stage": (lambda: changed(planned(STREAMS), planned(STREAMS).shared, dot_tiles=0), "that it stages"),
    "slices before the owners": (before_the_map, "before their owners"),
    "a gathered sum with an owner's buffers": (
        lambda: gathered(lambda term: (term.link, replace(term.link, buffers=2))),
        "with 2 buffers, one is reused",
    ),
    "a gather past the message": (
        lambda: gathered(lambda term: (term, replace(term, take=replace(term.take, first=8)))),
        "which no rank sends",
    ),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_the_checker_rejects(name):
    mutant, message = MUTANTS[name]
    with pytest.raises(kogen.ScheduleError, match=message):
        check(mutant())
