"""The order of a layer's tasks and their blocks: what the scheduler chooses, and what the checker refuses."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from branching import arrange_at_random, branching
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from plans import machines
from schedules import changed

import kogen
from kogen.checkpoint.config import Config
from kogen.dsl.tracing import trace
from kogen.io.documents import Document
from kogen.ir.knobs import Knobs
from kogen.ir.schedule import Ranks
from kogen.ir.task import awaited
from kogen.models.source import open_model
from kogen.ops.projection.task import Projection
from kogen.pages.tables import task_table
from kogen.schedule.check.kernel import check
from kogen.schedule.cost import TYPICAL_POSITION, predict
from kogen.schedule.planner import plan
from kogen.target.loading import load_target
from kogen.target.schema import Target

SHAPE = Path(__file__).parents[2] / "benchmarks" / "shapes" / "deepseek-v4-flash-8-layers.json"
IN_LINE = {"task_order": "written", "task_blocks": "all"}


@cache
def planned(model=SHAPE, tp=8, **knobs):
    graph, ranks = open_model(model, None, weights=False).graph, Ranks(tp, 1, 3000.0, emulated=True) if tp > 1 else None
    return plan(graph, load_target("h200"), "bf16", Knobs(head_filter="none", **knobs), ranks=ranks)


def names(schedule):
    return [task.name for _, task in schedule.tasks()]


def moved(schedule):
    return [task for _, task in schedule.tasks() if task.own_blocks]


def test_the_passes_shorten_the_critical_path_and_each_has_its_knob():
    line, ordered, arranged = planned(**IN_LINE), planned(task_blocks="all"), planned()
    line_us, ordered_us, arranged_us = (
        predict(one, TYPICAL_POSITION).us_per_token for one in (line, ordered, arranged)
    )
    assert arranged_us < ordered_us < line_us
    assert moved(arranged) and not moved(ordered) and names(ordered) != names(line)
    assert names(planned(task_order="written")) == names(line)
    assert arranged.packed == line.packed and arranged.shared == line.shared
    blocks = moved(arranged)[0].own_blocks
    assert f"on_blocks={blocks[0]}-{blocks[-1]}" in str(arranged)


def test_a_task_beside_others_is_not_on_the_critical_path():
    beside = [task for task in predict(planned(), TYPICAL_POSITION).tasks if task.beside_us]
    assert beside and not any(sum(task.us.values()) for task in beside)
    assert not any(task.beside_us for task in predict(planned(**IN_LINE), TYPICAL_POSITION).tasks)


def test_a_chain_stays_as_it_is():
    assert planned("qwen3-0.6b", 1) == planned("qwen3-0.6b", 1, **IN_LINE)


def test_projections_can_be_kept_apart():
    merged, apart = (planned("qwen3-0.6b", 1, projections=how) for how in ("merged", "apart"))
    assert len(names(apart)) == len(names(merged)) + 2 and "k_proj" in names(apart)


@settings(max_examples=15)
@given(st.integers(0, 10**6), machines(most_blocks=40), st.sampled_from([1, 1, 2]), st.data())
def test_random_graphs_pass_the_checker_in_any_arrangement(seed, machine, tp, data):
    target, knobs = machine
    knobs = {name: value for name, value in knobs.items() if name != "blocks"}
    knobs["projections"] = data.draw(st.sampled_from(["merged", "apart"]))
    graph = trace(branching(seed), Config(Document("random", {}, kogen.CheckpointError)))
    with pytest.MonkeyPatch.context() as patch:
        if data.draw(st.booleans()):
            arrange_at_random(patch, seed)
        try:
            schedule = plan(graph, Target.model_validate(target), "bf16", Knobs(**knobs), ranks=Ranks(tp, 1, 1000.0))
        except kogen.ScheduleError as error:
            assert str(error).startswith("a block needs")
            reject()
    assert predict(schedule, 50).share <= 1


def first(wanted, schedule=None):
    return next(task for _, task in (schedule or planned()).tasks() if wanted(task))


def put_on(blocks, wanted, *model, **knobs):
    schedule = planned(*model, **knobs)
    return changed(schedule, first(wanted, schedule), own_blocks=blocks)


def before_its_input():
    schedule, task = planned(), moved(planned())[-1]
    routine = next(routine for routine in schedule.routines if task in routine.tasks)
    assert any(value.role == "local" for value in awaited(task))
    return changed(schedule, routine, tasks=(task, *(other for other in routine.tasks if other is not task)))


HALF = range(32, 64)
DENSE = ("qwen3-0.6b", 1)
MUTANTS = {
    "blocks beyond the grid": (lambda: put_on(range(100, 200), lambda task: task.own_blocks), "not a range of"),
    "no blocks": (lambda: put_on(range(7, 7), lambda task: task.own_blocks), "not a range of"),
    "a route in some blocks": (lambda: put_on(HALF, lambda task: task.router), "would miss a route"),
    "experts in some blocks": (
        lambda: put_on(HALF, lambda task: task.stream and task.stream.mixes),
        "would miss a route",
    ),
    "attention moved": (lambda: put_on(HALF, lambda task: task.name == "attention"), "no tiles to share"),
    "a result from some blocks": (
        lambda: put_on(HALF, lambda task: task.values[0].role == "residual_out"),
        "can fall behind",
    ),
    "a sender moved": (lambda: put_on(HALF, lambda task: task.values[0].link), "its blocks do not own"),
    "an owner moved": (lambda: put_on(HALF, lambda task: task.name == "o_proj", *DENSE), "an owner's copy is written"),
    "a count of all blocks": (
        lambda: put_on(HALF, lambda task: task.name == "gate_up", *DENSE, exchange="counter"),
        "128 arrivals, but there are 32",
    ),
    "a moved task before its input": (before_its_input, "a cycle of waits"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_rejected(name):
    mutate, message = MUTANTS[name]
    with pytest.raises(kogen.ScheduleError, match=message):
        check(mutate())


def test_weights_that_go_to_other_blocks_are_refused(monkeypatch):
    schedule, stream = put_on(HALF, lambda task: task.name == "gate_up", *DENSE), Projection.stream.fget
    check(schedule)
    monkeypatch.setattr(
        Projection, "stream", property(lambda task: stream(task) and replace(stream(task), blocks=None))
    )
    with pytest.raises(kogen.ScheduleError, match="streamed to other blocks"):
        check(schedule)


def test_the_table_of_tasks_keeps_those_beside_out_of_its_sums():
    prediction = predict(planned(), TYPICAL_POSITION)
    table = task_table("", prediction.tasks)
    rows = [dict(zip(table.header, row.cells, strict=True)) for row in table.rows]
    beside = [row for row in rows if row["beside"] != "-"]
    assert [row["task"] for row in beside] == [task.task for task in prediction.tasks if task.beside_us]
    assert {row["once"] for row in beside} == {"-"} and rows[-1]["a token"] == f"{prediction.us_per_token:,.1f}"
