"""Prefill's own lowering finds the weights and the caches wherever the decode schedule has put them."""

from dataclasses import replace
from pathlib import Path

import pytest
from schedules import schedule_of

from kogen.errors import ScheduleError
from kogen.ir.memory import part_bytes
from kogen.ir.scope import Scope
from kogen.schedule import planner
from kogen.schedule.prefill import plan_prefill

V4 = Path(__file__).parents[2] / "benchmarks/shapes/deepseek-v4-flash-8-layers.json"


def addresses(schedule):
    found = set()
    for packed in schedule.packed:
        for member, parts in enumerate(packed.copies):
            address = packed.base + member * packed.stride
            for index, part in enumerate(parts):
                found.add((part, address))
                address += part_bytes(parts, index, schedule.grid.lanes)
    return found


def first_tasks(schedule):
    return [task.name for task in schedule.plain(schedule).routines[1].tasks[:2]]


@pytest.mark.parametrize("model", ["deepseek-v2-lite", V4], ids=["v2", "v4"])
def test_every_matrix_lies_where_the_decode_kernel_has_it(model):
    schedule = schedule_of(model)
    assert addresses(schedule.plain(schedule)) == addresses(schedule)


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda q, k, v: [[v, q, k]], ["v_q_k", "attention"]),
        (lambda q, k, v: [[k], [q, v]], ["k_proj", "q_v"]),
    ],
)
def test_products_share_a_task_only_as_their_matrices_lie(monkeypatch, change, names):
    def fuse(*given, real=planner.fuse):
        return [own for cuts in real(*given) for own in (change(*cuts) if len(cuts) == 3 else [cuts])]

    monkeypatch.setattr(planner, "fuse", fuse)
    schedule = schedule_of("qwen3-0.6b")
    assert first_tasks(schedule) == names and addresses(schedule.plain(schedule)) == addresses(schedule)


def test_a_matrix_that_the_decode_kernel_lacks_is_an_error():
    schedule = schedule_of("qwen3-0.6b")
    packed = tuple(one for one in schedule.packed if one.name != "o_proj")
    with pytest.raises(ScheduleError, match="keeps o_proj in a form that prefill cannot read"):
        plan_prefill(replace(schedule, packed=packed))


def test_a_cache_that_is_placed_twice_is_an_error(monkeypatch):
    monkeypatch.setattr(Scope, "once", lambda self, take: take())
    with pytest.raises(ScheduleError, match="would not find the cache"):
        plan_prefill(schedule_of("qwen3-0.6b"))
