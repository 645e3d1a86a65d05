"""Exchanges between ranks: what is planned, and what the checker rejects."""

from __future__ import annotations

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from schedules import changed, swapped

import kogen
import kogen.dsl as kg
from kogen.compiler.parallelism import Parallelism
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.dsl.tracing import trace
from kogen.encodings.lossless import LOSSLESS
from kogen.ir.clock import message_ns
from kogen.ir.knobs import Knobs
from kogen.ir.terms import AllReduced
from kogen.schedule.check.kernel import check
from kogen.schedule.cost import predict
from kogen.schedule.planner import plan
from kogen.schedule.prefill import plan_prefill
from kogen.target.loading import load_target


def planned(model, target="h200", **options):
    return render(BuildSpec(model, load_target(target), parallel=Parallelism(**options))).schedule


TP, DTP = planned("llama-3.1-8b", tp=8), planned("laneformer-2b", tp=8)
OUT, SUM = TP.routines[1].tasks[2:4]
(NOW,), (LATE,) = (task.formulas[-1].find(AllReduced) for task in (SUM, DTP.routines[1].tasks[2]))


def reordered():
    tasks = TP.routines[1].tasks
    return changed(TP, TP.routines[1], tasks=(*tasks[:2], SUM, OUT, *tasks[4:]))


MUTANTS = {
    "one buffer": (lambda: changed(TP, NOW.link, buffers=1), "reused while a peer may still read it"),
    "five buffers for a delay of two": (lambda: changed(DTP, LATE.link, buffers=5), "with 5 buffers"),
    "a dropped send": (lambda: changed(TP, OUT.values[0], link=None), "never sends"),
    "a delay before the first layer": (lambda: changed(DTP, LATE, optional=False), "what region 0 never sends"),
    "a sum before its send": (reordered, "before it sends it: a cycle of waits"),
    "two sends on one link": (lambda: swapped(TP.links[1], TP.links[0], TP), "writes it twice"),
    "links overlap": (lambda: changed(TP, TP.links[1], offset=8), "inbox: o_proj overlaps down_proj"),
    "an inbox too short": (lambda: replace(TP, inbox_bytes=TP.inbox_bytes - 4), "rank_vote overlaps the end"),
    "too few words": (lambda: changed(TP, NOW.link, words=4096), "overlap the next one's"),
    "tags that repeat": (lambda: changed(TP, NOW.link, period=2), "tags may repeat"),
    "a sum of another width": (lambda: changed(TP, NOW, width=8), "its blocks do not own"),
    "one buffer for votes": (lambda: changed(TP, TP.links[-1], buffers=1), "two rounds of sampling"),
    "a rank without a launch": (lambda: changed(TP, TP.ranks, hosted=3), "never run"),
    "ranks that are not resident": (lambda: changed(TP, TP.ranks, hosted=2), "only 132 can be resident"),
    "logits without a rank": (lambda: replace(TP, vocabulary=TP.vocabulary + 1), "some logits have no rank"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_rejected(name):
    mutate, message = MUTANTS[name]
    with pytest.raises(kogen.ScheduleError, match=message):
        check(mutate())


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=14))
def test_any_pattern_of_delays_gets_enough_buffers_and_no_more(pattern):
    def forward(tokens, w, _):
        lanes, outputs = kg.Lanes(4), []

        def layer(x, index):
            heads = kg.heads(kg.linear(x, lanes.own(w[index].a), 8), 8)
            outputs.append(own := kg.linear(kg.attention(heads, heads, heads), lanes.own(w[index].b), 16))
            delay, sums = pattern[index]
            return x + own + lanes.sum(outputs[-1 - min(delay, index)]) if sums else x + own

        x = kg.layers(layer, kg.embedding(tokens, w.table, 8, 16), len(pattern))
        return kg.linear(lanes.sum(x), w.head, 8)

    schedule = plan(trace(forward, None), load_target("h200"), "bf16", Knobs())
    plan_prefill(schedule)
    for link in (link for link in schedule.links if link.period and link.buffers > 1):
        with pytest.raises(kogen.ScheduleError, match="reused while a peer"):
            check(changed(schedule, link, buffers=link.buffers - 1))


def test_a_rank_has_its_share_of_the_weights_and_the_whole_embedding():
    table = 2 * 128256 * 4096
    assert TP.weight_bytes - table == pytest.approx((planned("llama-3.1-8b").weight_bytes - table) / 8, rel=1e-3)
    assert TP.cache.page_bytes == planned("llama-3.1-8b").cache.page_bytes / 8


@pytest.mark.parametrize(("rows", "gathered"), [(1024, False), (4096, True)])
def test_a_matrix_that_every_rank_needs_whole_is_gathered_where_that_pays(rows, gathered):
    def forward(tokens, w, c):
        def block(x, i):
            low = kg.rms_norm(kg.linear(x, w[i].low, rows), None, 1e-6)
            return x + kg.linear(kg.silu(kg.linear(low, w[i].up, 512)), w[i].down, 4096)

        return kg.linear(kg.layers(block, kg.embedding(tokens, w.table, 64, 4096), 2), w.head, 64)

    graph, target = trace(forward, None), load_target("h200")
    ranks = Parallelism(8).ranks(1, target)
    schedule = plan(graph, target, "bf16", Knobs(), ranks=ranks)
    assert ("place(" in str(schedule)) == gathered
    assert (schedule.bytes_per_token(0) < 2 * 2 * 4096 * rows) == gathered
    lossless = graph.with_weights(lambda x: replace(x.weight, encoding=LOSSLESS if x.weight.label == "low" else None))
    assert ("place(" in str(plan(lossless, target, "bf16", Knobs(), ranks=ranks))) == gathered


def test_the_schedule_shows_what_the_stream_hides():
    assert "reduce wo delay=2 own=no" in str(DTP) and "exposed_ns=0" in str(DTP)
    exposed = [int(ns) for ns in re.findall(r"exposed_ns=(\d+)", str(TP))]
    hidden = predict(TP, 192).us_per_token - predict(TP, 192, sums="delayed").us_per_token
    assert min(exposed) > 1000 and 32 * sum(exposed) / 1e3 == pytest.approx(hidden, rel=0.01)


def test_a_slower_link_is_predicted_to_cost_tp_each_sum_and_dtp_only_the_vote():
    def us(model, link_us):
        return predict(planned(model, tp=8, emulated_link_us=link_us), 192).us_per_token

    assert us("llama-3.1-8b", 21) - us("llama-3.1-8b", 20) == pytest.approx(2 * 32 + 1)
    assert us("laneformer-2b", 4) - us("laneformer-2b", 3) == pytest.approx(1, abs=0.5)


def test_an_emulated_link_is_predicted_to_charge_for_bytes_as_the_real_one_does():
    real, emulated = (planned("llama-3.1-8b", tp=8, emulated_link_us=us) for us in (None, 3))
    assert message_ns(4096, emulated) == pytest.approx(3000 + 7 * 4 * 4096 / 450)
    assert predict(emulated, 192, rows=1).us_per_token == predict(real, 192, rows=1).us_per_token


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 3}, "1, 2, 4 or 8, not 3"),
        ({"tp": True}, "not True"),
        ({"tp": 2, "shared_gpu": "no"}, "True or False"),
        ({"shared_gpu": True}, "give --tp 2, 4 or 8"),
        ({"emulated_link_us": 3}, "give --tp above 1"),
        ({"tp": 2, "emulated_link_us": float("nan")}, "from 0 to 1000 us"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(kogen.KogenError, match=message):
        Parallelism(**options)


def test_too_few_links_lanes_or_bytes_are_refused():
    target = load_target("mi300x")
    with pytest.raises(kogen.ScheduleError, match="links to 3 peers"):
        Parallelism(8).ranks(1, target.model_copy(update={"link": target.link.model_copy(update={"peers": 3})}))
    with pytest.raises(kogen.ScheduleError, match="6 lanes cannot be sharded evenly over 4"):
        Parallelism(4).ranks(6, target)
    with pytest.raises(kogen.ScheduleError, match=r"take 141\.1 GB, but h100 has .* more GPUs with --tp"):
        planned("llama-3.1-70b", "h100")
