"""Knobs that steer one task."""

from dataclasses import replace
from functools import cache

import pytest
from builds import invoke

import kogen
from kogen.compiler.pipeline import find_model
from kogen.compiler.scheduling import plan_batch, plan_single
from kogen.compiler.spec import BuildSpec
from kogen.compiler.tuned_file import TunedFor, Winner, shapes_of, write_winner
from kogen.render.kernel import render_kernel
from kogen.review.project import read_project
from kogen.schedule.check.kernel import check
from kogen.schedule.cost import predict

LLAMA, MOE = "llama-3.2-1b", "deepseek-v2-lite"


@cache
def opened(name):
    return find_model(BuildSpec(name), weights=False).describe()


def planned(knobs, name=LLAMA, tuned=False):
    return plan_single(BuildSpec.of(name, target="h200", knobs=knobs, tuned=tuned), opened(name))


def knobs_of(schedule):
    return {(r.name, task.name, knob): value for r, task in schedule.tasks() for knob, value in task.knobs.items()}


@pytest.mark.parametrize(
    ("task", "knob", "value", "code"),
    [
        ("down_proj", "held_stages", 1, "kHeld = 1;"),
        ("gate_up", "poll_delay_cycles", 3000, "pause_since<3000>(began);"),
        ("o_proj", "exchange", "counter", "  arrive(b, "),
        ("attention", "attention_splits", 7, "kSplits = 7"),
        ("attention", "attention_sharers", 5, "kSharers = 5"),
        ("attention", "attention_slices", 2, "kSlices = 2"),
    ],
)
def test_a_knob_changes_its_task_and_no_other(task, knob, value, code):
    plain, steered = planned({}).schedule, planned({f"{task}.{knob}": value})
    assert knobs_of(steered.schedule) == knobs_of(plain) | {("layer", task, knob): value} != knobs_of(plain)
    assert steered.schedule.stream == plain.stream
    assert f"settings knobs {knob}={value}" in str(steered.schedule)
    source = render_kernel(steered.schedule, "cuda", steered.command)
    assert f"--set {task}.{knob}={value}" in source.splitlines()[0]
    assert source.count(code) == 1 + render_kernel(plain, "cuda", "").count(code)


def test_the_cost_model_counts_a_tasks_own_delay():
    plain, slow = (predict(planned(knobs).schedule, 128) for knobs in ({}, {"o_proj.poll_delay_cycles": 100_000}))
    assert slow.us_per_token > plain.us_per_token + 500


def test_the_more_exact_name_wins():
    knobs = {"layer.down_proj.held_stages": 2, "down_proj.held_stages": 1, "held_stages": 0}
    held = {key[1]: value for key, value in knobs_of(planned(knobs).schedule).items() if key[2] == "held_stages"}
    assert held == {"q_k_v": 0, "o_proj": 0, "gate_up": 0, "down_proj": 2, "head": 0}
    tasks = knobs_of(planned({"exchange": "counter", "o_proj.exchange": "tags"}).schedule)
    assert (tasks["layer", "o_proj", "exchange"], tasks["layer", "gate_up", "exchange"]) == ("tags", "counter")


def test_a_routines_name_chooses_among_namesakes():
    first = planned({}, MOE).schedule.routines[1].name
    found = knobs_of(planned({f"{first}.attention.attention_splits": 3}, MOE).schedule)
    splits = [value for key, value in found.items() if key[2] == "attention_splits"]
    assert splits[0] == 3 and len(splits) == 2 and splits[1] != 3


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("down_prj.held_stages", 1, "no task 'down_prj' .known: .*q_k_v, attention, o_proj.*did you mean '?down_proj"),
        ("epilogue.down_proj.held_stages", 1, "no task 'epilogue.down_proj' .known: .*layer.down_proj"),
        ("down_proj.warps", 4, "warps is one setting for the whole kernel.*its own held_stages, poll_delay_cycles"),
        ("down_proj.held", 1, "unknown knob 'down_proj.held' .known: held_stages"),
        ("down_proj.held_stages", 13, "down_proj.held_stages must be an integer from 0 to 12"),
        ("attention.held_stages", 1, "does not apply to layer.attention, which takes attention_splits.*q_k_v, o_proj"),
        ("down_proj.exchange", "counter", "does not apply to layer.down_proj.*residual.*here that is o_proj, gate_up"),
        ("o_proj.held_stages", 12, "nearest value that layer.o_proj can take is 4"),
        (".held_stages", 1, "expected KNOB, TASK.KNOB or ROUTINE.TASK.KNOB"),
        ("a.b.c.held_stages", 1, "expected KNOB, TASK.KNOB or ROUTINE.TASK.KNOB"),
        ("down_proj", {"held_stages": 1}, "one key, such as down_proj.held_stages"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(name, value, message):
    with pytest.raises(kogen.ScheduleError, match=message):
        planned({name: value})


def test_the_checker_refuses_a_delay_that_nothing_would_take():
    schedule = planned({}).schedule
    prologue, *others = schedule.routines
    prologue = replace(prologue, tasks=(replace(prologue.tasks[0], poll_delay_cycles=5),))
    with pytest.raises(kogen.ScheduleError, match="no first poll to delay"):
        check(replace(schedule, routines=(prologue, *others)))


def test_a_tuned_file_steers_tasks_under_the_users_own_knobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    knobs = {"down_proj.held_stages": 1, "attention.attention_splits": 7}
    subject = TunedFor(shapes=shapes_of(opened(LLAMA).graph), weight_type="bf16", sms=132, position=128)
    winner = Winner(format=1, model=LLAMA, target="h200", tuned_for=subject, knobs=knobs)
    write_winner(tmp_path / "tuned" / f"{LLAMA}-h200.yaml", winner)
    single, key = planned({}, tuned=True), ("layer", "down_proj", "held_stages")
    assert knobs_of(single.schedule)[key] == 1 and "down_proj.held_stages=1" in single.command
    assert knobs_of(planned({"held_stages": 2}, tuned=True).schedule)[key] == 2
    # The splits decide the order of sums, which a batch must not change.
    batch = plan_batch(BuildSpec.of(LLAMA, target="h200", batch=2), opened(LLAMA), None, single)
    assert batch.schedule.knob("attention_splits") == 7


def test_the_project_file_and_the_command_line_take_it(tmp_path):
    file = tmp_path / "kogen.yaml"
    file.write_text(f"format: 1\nbuilds:\n- model: {LLAMA}\n  target: h200\n  knobs: {{down_proj.held-stages: 1}}\n")
    assert read_project(file).jobs[0].spec.knobs == {"down_proj.held_stages": 1}
    result = invoke("plan", LLAMA, "--target", "h200", "--set", "o_proj.held_stages=12")
    assert result.exit_code and "o_proj.held_stages=12: the nearest value" in result.output
