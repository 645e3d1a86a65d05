"""Which heads get a filter, what it is counted as, and what the checker makes of a wrong one."""

import json
from dataclasses import replace

import pytest
from builds import invoke, save_config
from schedules import changed, schedule_of

import kogen
from kogen.ir.formula import Constant, Formula, Infix, Step
from kogen.ir.knobs import Knobs
from kogen.ir.schedule import Batch
from kogen.models.source import open_model
from kogen.ops.projection.terms import Dot
from kogen.plan.fit import find_fit
from kogen.schedule.check.kernel import check
from kogen.schedule.planner import plan
from kogen.target.loading import load_target

GRAPH, H200 = open_model("qwen3-0.6b", None, weights=False).graph, load_target("h200")
ROWS, COLUMNS = 151_936, 1024
SOUND = plan(GRAPH, H200, "bf16", Knobs())
HEAD = SOUND.routines[-1].tasks[-1]


def test_it_is_on_where_it_pays(tmp_path):
    assert "filter int8" in str(SOUND) and schedule_of("llama-3.2-1b", "mi300x").head_filter
    assert not schedule_of(save_config(tmp_path / "tiny.json")).head_filter
    assert not schedule_of("llama-3.1-70b").head_filter  # Its head is 1.5% of it.
    assert not plan(GRAPH, H200, "bf16", Knobs(rows=2)).head_filter
    assert not plan(GRAPH, H200, "bf16", Knobs(head_filter="int8"), Batch(2)).head_filter


def test_a_filter_that_is_asked_for_and_cannot_be_had_is_an_error():
    with pytest.raises(kogen.ScheduleError, match="rows is 2; leave out head_filter"):
        plan(GRAPH, H200, "bf16", Knobs(rows=2, head_filter="int8"))


def test_a_step_reads_the_copy_in_place_of_the_head():
    full = plan(GRAPH, H200, "bf16", Knobs(head_filter="none"))
    assert not full.head_filter and full.weight_bytes == SOUND.weight_bytes
    assert full.bytes_per_token(9) - SOUND.bytes_per_token(9) == ROWS * (COLUMNS - 8)
    assert SOUND.bytes_per_token(9, filtered=False) == full.bytes_per_token(9)
    assert SOUND.bytes_per_token(9, requests=2) == full.bytes_per_token(9, requests=2)


def test_a_plan_does_without_a_copy_that_does_not_fit(tmp_path):
    fit = find_fit(SOUND, 512, 512, None, 1 << 40, 512)
    assert fit.filter_bytes == ROWS * (COLUMNS + 8)
    target, path = H200.with_memory(fit.needed_bytes + fit.filter_bytes - 1), tmp_path / "small.yaml"
    path.write_text(target.model_dump_json())
    words = ("plan", "qwen3-0.6b", "--target", path, "--context", 512, "--no-tuned")
    assert "which do not fit, so the full head runs" in invoke(*words).stdout
    assert (
        json.loads(invoke(*words, "--json").stdout)["bytes_per_token"]
        > SOUND.bytes_per_token(192, filtered=False) * 0.999
    )


def with_formula(*operations):
    """Each operation is a sign and two places. The product is in place 0, and a constant in place 1."""
    steps = (Step(Dot(0)), Step(Constant(3.0)), *(Step(Infix(sign), places) for sign, *places in operations))
    (output,) = HEAD.outputs
    return changed(SOUND, HEAD, outputs=(replace(output, formula=Formula(steps, (len(steps) - 1,))),))


def test_scales_and_biases_are_monotonic():
    check(with_formula(("/", 0, 1), ("-", 1, 2), ("*", 3, 1)))


MUTANTS = {
    "a square": (lambda: with_formula(("*", 0, 0)), "cannot bound"),
    "a reciprocal": (lambda: with_formula(("/", 1, 0)), "cannot bound"),
    "a division after a sum": (lambda: with_formula(("+", 0, 1), ("/", 2, 1)), "cannot bound"),
    "other weights": (lambda: changed(SOUND, HEAD.filter, base=128), "other weights"),
    "too large a group": (lambda: changed(SOUND, HEAD, group_pairs=HEAD.group_pairs + 1), "sums overlap"),
    "too many held": (lambda: changed(SOUND, HEAD, held_pairs=HEAD.group_pairs + 1), "never come"),
    "no room for bounds": (lambda: changed(SOUND, SOUND.shared, workspace_bytes=10_000), "bounds overlap"),
    "short tags": (lambda: changed(SOUND, HEAD.cuts, payload="f24+tag8"), "another step's cut"),
    "cuts in the vote": (lambda: changed(SOUND, HEAD, cuts=SOUND.exchanges[-1]), "2 writers"),
    "a batch": (lambda: replace(SOUND, batch=Batch(1)), "single request"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_the_checker_rejects(name):
    make, message = MUTANTS[name]
    with pytest.raises(kogen.ScheduleError, match=message):
        check(make())
