"""When the host tries drafts again, and what `kogen plan` says of a round. The kernel's part is in test_speculation."""

import json
from pathlib import Path

import pytest
from builds import invoke

from kogen.bench.rounds import whole_rounds
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.engine.drafting import Drafting, plan_drafting
from kogen.engine.jobs import Job
from kogen.models.shapes import SHAPES
from kogen.runtime.batch import Made
from kogen.runtime.launcher import DraftRecord, Sampling
from kogen.schedule.rounds import RoundCosts

BENCHMARKS = Path(__file__).parents[2] / "benchmarks" / "shapes"
SMALL = {"num_hidden_layers": 2, "vocab_size": 4096}
STEPS = (1.2, 1.22, 1.24, 1.26)


def drafting(plain_us=300.0, draft=0.1):
    return Drafting(3, RoundCosts(plain_us, STEPS, draft, draft), relaunch_us=700.0)


def failed(policy, job=None):
    job = job or Job([0, 1, 2], 10_000, Sampling(), ())
    policy.begin(job, 3)
    policy.note(job, DraftRecord(-0.1, 4.0, 4.0))
    policy.give_up(job)
    return job


def pause(policy, job, text=None, prefills=True):
    """The tokens until the next try. By default no token comes twice."""
    start = len(job.tokens)
    while job.paused_at is not None and len(job.tokens) < start + 2000:
        job.extend([Made(text(len(job.tokens)) if text else len(job.tokens))])
        policy.reconsider(job, len(job.tokens) - start, prefills)
    return len(job.tokens) - start


@pytest.mark.parametrize("plain_us", [270.0, 500.0, 3000.0])
def test_a_try_that_fails_is_a_small_part_of_the_pause_before_it(plain_us):
    policy = drafting(plain_us)
    job = failed(policy)
    tokens = pause(policy, job)
    policy.begin(job, 0)
    lost = job.draft_record.credit + 3 * 700 / plain_us  # Out, the drafter's prefill, and in again.
    assert 0.015 < lost / tokens < 0.025 and job.draft_record.misses == 0


def test_a_drafter_that_is_too_dear_to_catch_up_is_not_tried_again():
    policy = drafting(draft=0.5)
    assert pause(policy, failed(policy), prefills=False) == 2000
    assert pause(policy, failed(policy), prefills=True) < 1000


def test_a_repeat_brings_lookup_back_at_once_but_only_once_in_vain():
    policy = drafting(draft=0.0)
    job = failed(policy)
    assert pause(policy, job) == 2000
    job = failed(policy)
    assert pause(policy, job, lambda n: n % 5) == 8 and job.draft_record.credit > 0
    assert pause(policy, failed(policy, job), lambda n: n % 5) > 200
    job.extend([Made(n % 5, accepted=1) for n in range(len(job.tokens), len(job.tokens) + 16)])
    assert pause(policy, failed(policy, job), lambda n: n % 5) == 1


def test_a_repeat_does_not_make_a_failed_drafter_catch_up():
    job = failed(policy := drafting())
    assert pause(policy, job, lambda n: n % 5) == 8
    policy.begin(job, 1000)
    assert job.draft_record.misses == 4 and job.draft_record.credit < 3


def test_only_a_drafter_that_was_right_leaves_credit_to_the_next_request():
    def credit_after(record):
        policy, first, second = drafting(), *(Job([0], 9, Sampling(), ()) for _ in range(2))
        policy.note(first, record)
        policy.begin(second, 0)
        return second.draft_record.credit

    assert credit_after(DraftRecord(8.0, 20.0, 6.0)) == 8 > 2 * credit_after(DraftRecord(8.0, 3.0, 3.0))


def test_a_short_reply_passes_on_what_is_left_of_the_credit():
    policy = drafting()
    for record in (DraftRecord(8.0, 20.0, 6.0), DraftRecord(7.0, 1.0, 1.0)):
        policy.note(Job([0], 9, Sampling(), ()), record)
    policy.begin(job := Job([0], 9, Sampling(), ()), 0)
    assert job.draft_record.credit == 7


def test_after_two_failures_a_pause_goes_on_through_short_requests():
    policy, first = drafting(), Job([0], 9, Sampling(), ())
    failed(policy)
    policy.admit(first)
    assert first.paused_at is None
    whole = pause(policy, failed(policy))
    failed(policy)
    for waited in range(20, 2000, 20):  # noqa: B007
        policy.admit(job := Job([0], 10_000, Sampling(), ()))
        assert job.paused_at is not None
        job.extend([Made(n) for n in range(1, 21)])
        policy.reconsider(job, 20, True)
        if job.paused_at is None:
            break
    assert 0.9 * whole < waited <= whole + 20
    policy.note(job, DraftRecord(8.0, 20.0, 6.0))
    policy.admit(job := Job([0], 9, Sampling(), ()))
    assert job.paused_at is None


@pytest.fixture
def shape(tmp_path):
    def write(name, **changes):
        (tmp_path / f"{name}.json").write_text(json.dumps({**SHAPES[name], **SMALL, **changes}))
        return tmp_path / f"{name}.json"

    return write


def test_a_row_is_dear_with_experts(shape):
    def row_cost(name):
        plain, batched = (
            render(BuildSpec.of(shape(name), target="h200", **options)).schedule
            for options in ({}, {"speculate": "lookup", "draft_tokens": 3})
        )
        steps = plan_drafting(plain, batched).costs.steps
        return (steps[3] - steps[0]) / 3

    assert 0 <= row_cost("llama-3.1-8b") < 0.05 and row_cost("qwen3-30b-a3b") > 0.25


def test_right_drafts_pay_even_if_the_plain_step_is_predicted_to_be_the_slower(shape):
    model = shape("llama-3.2-1b", hidden_size=256, intermediate_size=256)
    plain, batched = (
        render(BuildSpec.of(model, target="h200", **options)).schedule
        for options in ({"knobs": {"poll_delay_cycles": 100_000}}, {"draft": model})
    )
    costs = plan_drafting(plain, batched).costs
    assert costs.steps[0] == 1 and costs.steps[3] + 3 * costs.draft < 4


def predicted(*words):
    return json.loads(invoke("plan", "--target", "h200", *words, "--json").stdout)["predicted"]


def test_plan_gives_a_round_in_steps_of_the_model_without_a_drafter(shape):
    model, drafter = (
        shape("llama-3.2-1b", num_hidden_layers=7, vocab_size=128_256),
        BENCHMARKS / "llama-3.2-1b-eagle3.json",
    )
    found = predicted(model, "--draft", drafter, "--acceptance-length", 2.8, "--tokens", 1)["draft_step"]
    assert [(one["count"], one["rows"]) for one in found["passes"]] == [(1, 3), (2, 1), (1, 4)]
    assert found["us_per_step"] == pytest.approx(sum(one["us"] for one in found["passes"]))
    assert found["plain_us"] == pytest.approx(predicted(model, "--tokens", 1)["us_per_token"])
    assert found["projected"]["tokens_per_s"] == pytest.approx(2.8e6 / found["us_per_step"])


def test_plan_gives_a_batch_and_lookup_and_projects_nothing_unasked(shape):
    words = (shape("llama-3.2-1b"), "--batch", 4, "--speculate", "lookup", "--position", 8000)
    found, text = predicted(*words), invoke("plan", "--target", "h200", *words).stdout
    assert found["us_per_token"] < found["batch"]["us_per_step"] < 4 * found["us_per_token"]
    assert [one["rows"] for one in found["draft_step"]["passes"]] == [8] and found["draft_step"]["projected"] is None
    assert "for 4 requests" in text and "plain steps" in text and "projected" not in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--acceptance-length", 2), "add --speculate or --draft"),
        (("--speculate", "lookup", "--acceptance-length", 9), "from 1 to 8, not 9"),
        (("--speculate", "lookup", "--acceptance-length", 0.7), "from 1 to 8, not 0.7"),
        (("--speculate", "lookup", "--acceptance-length", "nan"), "from 1 to 8, not nan"),
        (("--batch", 2, "--scaling"), "--scaling compares plain steps"),
    ],
)
def test_plan_refuses(words, message):
    result = invoke("plan", "llama-3.2-1b", *words)
    assert result.exit_code == 1 and message in result.stderr


def test_a_timed_reply_has_only_whole_rounds():
    assert [whole_rounds(tokens, 7, 3) for tokens in (1, 8, 11, 12, 128)] == [8, 8, 8, 12, 128]
