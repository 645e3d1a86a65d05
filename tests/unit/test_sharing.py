"""What layers share by name, and the options of attention and RoPE: their refusals, and the checker's rules."""

from dataclasses import replace

import pytest

import kogen
import kogen.dsl as kg
from kogen.dsl.tracing import trace
from kogen.ir.knobs import Knobs
from kogen.schedule.check.kernel import check
from kogen.schedule.planner import plan
from kogen.schedule.prefill import plan_prefill
from kogen.target.loading import load_target


def schedule_of(*attends, dim=16, target="h200"):
    """Each layer's function takes eight query heads and one KV head."""

    def forward(tokens, w, c):
        def block(x, i):
            q, k = (kg.heads(kg.linear(x, w[i][name], count * dim), dim) for name, count in (("q", 8), ("k", 1)))
            return x + kg.linear(attends[i](q, k), w[i].o, 64)

        return kg.linear(kg.layers(block, kg.embedding(tokens, w.table, 32, 64), len(attends)), w.head, 32)

    return plan(trace(forward, None), load_target(target), "bf16", Knobs())


def own(**options):
    return lambda q, k: kg.attention(q, k, k, **options)


def shared(q, k):
    return kg.shared_attention(q, "kv")


def test_layers_that_share_a_cache_add_none():
    alone, sharing = schedule_of(own()), schedule_of(own(shared_as="kv"), shared, shared)
    assert sharing.cache == alone.cache
    assert plan_prefill(sharing).last_region == 1
    assert plan_prefill(schedule_of(own(shared_as="kv"), shared, own())).last_region == 3


@pytest.mark.parametrize(
    ("attends", "message"),
    [
        ([shared], "must be in an earlier layer"),
        ([lambda q, k: own(shared_as="kv")(q, k) + shared(q, k)], "must be in an earlier layer"),
        ([own(shared_as="kv"), lambda q, k: shared(k, k)], "queries like those of layer 0"),
        ([own(shared_as="kv"), shared, own(shared_as="kv", scale=2.0), shared], "must be alike"),
        ([own(shared_as="kv"), lambda q, k: kg.latent_attention(q, k, chosen="kv")], "the latest kg.select"),
        ([own(shared_as="*/")], "a name of letters"),
        ([own(window=4, chunk=4)], "a window or a chunk"),
        ([own(soft_cap=0)], "soft_cap must be"),
        ([lambda q, k: own()(kg.rope(q, kg.Rope(first=18)), k)], "the first 18 of 16"),
        ([lambda q, k: own()(kg.rope(kg.rope(q, kg.Rope(first=4)), kg.Rope()), k)], "parts of two lengths"),
        ([lambda q, k: kg.Rope(first=3)], "only in whole pairs"),
        ([lambda q, k: kg.Rope(scaling="longrope")], "short_factors"),
        ([lambda q, k: kg.Rope(proportion=0.5)], "only for proportional"),
    ],
)
def test_misuse_is_refused(attends, message):
    with pytest.raises(kogen.KogenError, match=message):
        schedule_of(*attends)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda task: replace(task, splits=task.splits - 1), "keys that another wrote"),
        (lambda task: replace(task, provider=replace(task.provider, members=(0,))), "may have been rewritten"),
        (lambda task: replace(task, provider=replace(task.provider, regions=(1,))), "written by no task"),
    ],
)
def test_the_checker_refuses_a_reader_that_is_out_of_step(mutate, message):
    schedule = schedule_of(own(shared_as="kv"), own(shared_as="kv"), shared)
    prologue, writer, reader, epilogue = schedule.routines
    tasks = tuple(mutate(task) if task.name == "attention" else task for task in reader.tasks)
    with pytest.raises(kogen.KogenError, match=message):
        check(replace(schedule, routines=(prologue, writer, replace(reader, tasks=tasks), epilogue)))


@pytest.mark.parametrize("target", ["h200", "mi300x"])
def test_large_heads_are_cached_once(target):
    assert "split units=1 " in str(schedule_of(own(), dim=512, target=target))
