"""`bench`, `profile` and `tune` with experts and quantised weights. No time here is a GPU's."""

import json
from pathlib import Path

import numpy as np
import pytest
import sweeps
from builds import invoke, save_config
from combinations import on_devices
from engines import choices

import kogen
from kogen.bench import speed
from kogen.cli import measuring, profiling
from kogen.compiler.tuned_file import read_winner
from kogen.engine import hardware
from kogen.profile import measurement
from kogen.runtime import packing

SMALL = {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2, "intermediate_size": 32}
EXPERT_BYTES = 3 * 64 * 32 * 2


@pytest.fixture
def bench(monkeypatch, device):
    """Gives the output, and the replies that were timed last."""
    timed, time_replies = [], speed.time_replies

    def noted(*given, **named):
        timed.append(time_replies(*given, **named))
        return timed[-1]

    monkeypatch.setattr(measuring, "require_gpu", lambda *_: None)
    monkeypatch.setattr(speed, "read_rate", lambda *_: 1e9)
    monkeypatch.setattr(speed, "time_replies", noted)
    return lambda *words: (invoke("bench", *words, "--repeats", 1, "--device", device).stdout, timed[-1].replies)


@pytest.mark.parametrize("batch", [1, pytest.param(3, marks=pytest.mark.full)])
def test_bench_counts_the_experts_that_its_replies_took(bench, device, tmp_path, batch):
    config, timed = save_config(tmp_path / "small.json", **SMALL), slice(3, 21)
    output, replies = bench(config, "--position", 3, "--tokens", 18, "--batch", batch, "--json")
    with kogen.load(config, device=device) as engine:
        taken = np.stack([choices(engine, reply[:-1])[:, timed] for reply in replies], axis=2)
        alone = np.mean([engine._runner.resident.schedule.bytes_per_token(n) for n in range(21)[timed]])
    figures = json.loads(output)
    read = np.mean([len(set(step.flat)) for layer in taken for step in layer])
    pairs = zip(taken[:, 1:].reshape(-1, 2), taken[:, :-1].reshape(-1, 2), strict=True)
    changed = np.mean([len(set(now) - set(before)) / 2 for now, before in pairs])
    assert figures["routing"] == pytest.approx({"changed": changed, "changed_by_chance": 7 / 8, "experts_a_step": read})
    cache = (batch - 1) * 2 * 2 * 32 * 2 * np.mean(range(4, 22))
    assert figures["bytes_per_token"] == round(alone + 2 * (read - 2) * EXPERT_BYTES + cache)


@pytest.mark.full
def test_bench_counts_the_experts_of_a_step_that_checks_drafts(bench, device, tmp_path):
    """The only round accepts its made-up drafts, so the reply has them."""
    config = save_config(tmp_path / "small.json", **SMALL)
    output, (reply,) = bench(config, "--position", 9, "--tokens", 2, "--speculate", "lookup", "--json")
    with kogen.load(config, device=device) as engine:
        taken = choices(engine, reply[:-1])[:, 9:]
        alone = engine._runner.resident.schedule.bytes_per_token(10, filtered=False)
    step, read = json.loads(output)["draft_step"], np.mean([len(set(layer.flat)) for layer in taken])
    assert len(set(reply[9:-1])) == 8 and step["experts_a_step"] == pytest.approx(read) and read > 8
    assert step["share"] * step["us_per_step"] * 1e3 == pytest.approx(alone + 2 * (read - 2) * EXPERT_BYTES, rel=0.01)


def test_one_token_has_no_change_to_report(bench, tmp_path):
    output, _ = bench(save_config(tmp_path / "small.json", **SMALL), "--position", 0, "--tokens", 1)
    assert "a step reads 2.0 experts a layer" in output and "by chance" not in output


@pytest.mark.full
@pytest.mark.parametrize(
    "words", [("--prefill", "--prompt", 8), ("--speculate", "lookup"), ("--tp", 2, "--shared-gpu")]
)
def test_bench_finds_the_routing_beside_other_kernels(bench, tmp_path, words):
    config = save_config(tmp_path / "small.json", **SMALL)
    routing = json.loads(bench(config, "--position", 40, "--tokens", 8, "--json", *words)[0])["routing"]
    assert routing["experts_a_step"] == 2 and routing["changed"] > 0.5


@on_devices(["weights"], by_turns=[((),), (("--weights", "fp8"),)])
def test_random_weights_route_as_chance_would_in_a_deep_model(bench, tmp_path, monkeypatch, weights):
    sizes = {**SMALL, "num_hidden_layers": 24, "num_experts_per_tok": 4, "vocab_size": 4096}
    words = (save_config(tmp_path / "deep.json", **sizes), *weights, "--position", 8, "--tokens", 12, "--json")
    routing = json.loads(bench(*words)[0])["routing"]
    assert routing["changed"] > 0.9 * routing["changed_by_chance"]
    monkeypatch.setattr(packing, "_DAMPING", 1)
    assert json.loads(bench(*words)[0])["routing"]["changed"] < 0.6 * routing["changed_by_chance"]


@pytest.mark.parametrize(
    "case", ["mxfp4", *(pytest.param(case, marks=pytest.mark.full) for case in ("fp8-blocks", "mxfp4-several-stages"))]
)
def test_a_profile_has_the_route_and_the_experts(tiny_quantised, device, tmp_path, monkeypatch, case):
    monkeypatch.setattr(profiling, "require_gpu", lambda *_: None)
    monkeypatch.setattr(measurement, "PLAIN_TOKENS", 1)
    words = ("--weights", "fp8", "--device", device, "--position", 2, "-o", tmp_path, "--json")
    marked = json.loads(invoke("profile", tiny_quantised(case)[0] / "config.json", *words).stdout)["with_marks"]
    tasks = {task["task"]: task for task in marked["tasks"]}
    assert tasks["route"]["us"] > 0 and tasks["down_proj"]["us_by_phase"]["multiply"] > 0
    assert sum(task["us"] for task in marked["tasks"]) == pytest.approx(marked["us_per_token"])


@pytest.mark.full
def test_a_sweep_keeps_the_order_of_sums_and_its_winner_is_for_one_encoding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    config = save_config(Path("small.json"), **SMALL, num_hidden_layers=1)
    delays = [sweeps.WRONG, sweeps.GOOD]
    sweeps.arrange(monkeypatch.setattr, sweeps.SimulatedHarness(tmp_path), poll_delay_cycles=delays, warps=[4])
    words = ("--weights", "fp8", "--json", "--jobs", 1, "--position", 8, "--budget", 500)
    trials = json.loads(invoke("tune", config, *words).stdout)["trials"]
    reordered = [trial for trial in trials if "warps" in trial["knobs"]]
    assert {(trial["outcome"], "near-ties" in trial["detail"]) for trial in reordered} == {("refused", True)}
    outcomes = {one["knobs"].get("poll_delay_cycles"): one["outcome"] for one in trials if one not in reordered}
    assert outcomes == {None: "timed", sweeps.WRONG: "wrong", sweeps.GOOD: "timed"}
    winner = read_winner(Path("tuned/small-h200-fp8.yaml"))
    assert "2 experts a token" in winner.tuned_for.shapes and "16x32x64 in fp8" in winner.tuned_for.shapes
    monkeypatch.setattr(hardware, "SCALED_DOWN_SMS", sweeps.SMS)
    for weights, used in (("fp8", True), (None, False)):
        with kogen.load(config, device="sim", weights=weights) as engine:
            assert (engine._runner.resident.schedule.stream.poll_delay_cycles == sweeps.GOOD) == used
