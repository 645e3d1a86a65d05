"""`run`, `verify` and `bench` with several tokens a pass. No time here is a GPU's."""

import json
from dataclasses import replace

import numpy as np
import pytest
from builds import invoke, with_fault

import kogen
from kogen.bench import speed
from kogen.cli import measuring
from kogen.compiler import pipeline
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.runtime.batch import ResidentBatch
from kogen.runtime.simulator import SimulatedDevice
from kogen.target.loading import load_target

MODEL = "qwen2-two-classes"
ALL = ["--batch", 2, "--speculate", "lookup", "--draft-tokens", 3, "--prefill", "--context", 96]


def test_run_reports_acceptance_and_the_same_tokens(tiny, device):
    words = ["run", tiny(MODEL), "5", "--ids", "--max-tokens", 8, "--device", device, "--json"]
    plain, drafted = invoke(*words), invoke(*words, "--draft", tiny(MODEL))
    figures = [json.loads(result.stdout) for result in (plain, drafted)]
    assert figures[0]["token_ids"] == figures[1]["token_ids"]
    assert [one["acceptance"] for one in figures] == [None, 1.0]
    assert "6 of 6 drafts accepted (100%)" in drafted.stderr and "drafts" not in plain.stderr


def test_verify_checks_every_kernel(tiny, device):
    result = invoke("verify", tiny(MODEL), *ALL, "--tokens", 12, "--device", device)
    assert result.exit_code == 0 and "after prefill" in result.stdout and "gives the same replies" in result.stdout


@pytest.mark.full
def test_verify_checks_drafts_even_with_a_full_batch(tiny, plant):
    plant(r"row.ahead > 0 && !accepted", "false", batch=True)
    result = invoke("verify", tiny(MODEL), "--batch", 8, "--speculate", "lookup", "--tokens", 16, "--device", "sim")
    assert result.exit_code == 1 and "OTHER replies" in result.stdout


@pytest.mark.full
def test_verify_fails_on_a_fault_in_either(tiny, plant, monkeypatch):
    plant(r"slot, b.position_of\(row\) \+ 1", r"\g<0> + 1", batch=True)
    sound, doubled_scores = pipeline.render_prefill, (r"soften\((Task::kScalesLate .*)\);", r"soften(2 * (\1));")
    monkeypatch.setattr(pipeline, "render_prefill", lambda *given: with_fault(sound(*given), *doubled_scores))
    result = invoke("verify", tiny(MODEL), *ALL, "--tokens", 16, "--device", "sim", "--json")
    figures = json.loads(result.stdout)
    assert result.exit_code == 1 and figures["same_replies"] is False and figures["first_difference"] is None
    assert figures["prefill"]["error"] > 1.5 * figures["prefill"]["bf16_error"]


def test_bench_times_each_kernel_in_whole_launches(tiny, monkeypatch):
    """On a clock that counts a millisecond for each reply."""
    launches, start = [], ResidentBatch.start

    def noted(self, orders, drafts):
        launches.append(([order.position for order in orders], drafts.most, drafts.pretended))
        start(self, orders, drafts)

    monkeypatch.setattr(ResidentBatch, "start", noted)
    monkeypatch.setattr(measuring, "require_gpu", lambda *_: None)
    monkeypatch.setattr(speed, "read_rate", lambda *_: 1e9)
    monkeypatch.setattr(speed, "_median_s", lambda run, _: (run(), run(), 1e-3)[-1])
    words = ["bench", tiny(MODEL), *ALL, "--position", 3, "--tokens", 4, "--prompt", 20, "--device", "sim"]
    figures = json.loads(invoke(*words, "--json").stdout)
    assert launches[1:] == [([3, 3], 0, 0), *[([3], 3, 2)] * 4]
    assert (figures["batch"], figures["tokens_per_s"], figures["total_tokens_per_s"]) == (2, 4000, 8000)
    assert figures["draft_step"]["tokens"] == 4 and figures["prompt"]["tokens_per_s"] == 20_000
    schedule = render(BuildSpec(tiny(MODEL), load_target("h200"))).schedule
    assert schedule.bytes_per_token(6) < figures["bytes_per_token"] < 1.1 * schedule.bytes_per_token(6)
    assert "accept" not in json.dumps(figures)


@pytest.mark.full
def test_bench_sets_a_whole_round_against_a_kernel_with_no_drafter(tiny, monkeypatch, tmp_path):
    """On a clock that counts a millisecond for each reply, and two if the kernel keeps results for a drafter."""
    model = tiny(MODEL) / "config.json"
    settings = {key: json.loads(model.read_text())[key] for key in ("hidden_size", "vocab_size")}
    layer = {"intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "model_type": "llama"}
    kind = {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0] * 3}}
    (drafter := tmp_path / "drafter.json").write_text(json.dumps({**settings, **layer, **kind}))
    time_replies, drafters_reach = speed.time_replies, []

    def timed(runner, *given, **named):
        step_s = (found := time_replies(runner, *given, **named)).step_s
        drafters_reach.append(len(runner.launches.slots[0].prefix.draft_tokens))
        return replace(found, step_s=step_s * (2 if runner.resident.schedule.recall else 1))

    monkeypatch.setattr(speed, "time_replies", timed)
    monkeypatch.setattr(measuring, "require_gpu", lambda *_: None)
    monkeypatch.setattr(speed, "read_rate", lambda *_: 1e9)
    monkeypatch.setattr(speed, "_median_s", lambda run, _: (run(), 1e-3)[-1])
    words = ["--draft", drafter, "--draft-tokens", 3, "--acceptance-length", 2.2, "--position", 3, "--tokens", 8]
    step = json.loads(invoke("bench", model, *words, "--device", "sim", "--json").stdout)["draft_step"]
    assert (step["assumed_tokens"], step["plain_us"]) == (2, 125) and drafters_reach[4] == 8  # Rounds of 2, 2 and 4.
    assert step["plain_steps"] == pytest.approx(2000 / 3 / 125)
    assert step["projected"]["speedup"] == pytest.approx(2.2 / step["plain_steps"])


def test_the_read_rate_is_of_random_data(monkeypatch):
    target = load_target("h200")
    device, words = SimulatedDevice(target, kogen.Simulation()), np.empty(1 << 16, np.uint64)
    monkeypatch.setattr(speed, "_READ_BYTES", words.nbytes)
    monkeypatch.setattr(device, "free", lambda address: device.download(address, words))
    assert speed.read_rate(device, target) > 0
    assert len(np.unique(words)) > 0.99 * len(words)
