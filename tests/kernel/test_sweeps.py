"""Whole sweeps on the simulator: planted faults, interrupts, and two processes on one storage."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import sweeps
from builds import invoke, save_config, snapshot
from sweeps import FAIR, GOOD, HANGING, LEVEL, SLOW

import kogen
from kogen.compiler import pipeline
from kogen.compiler.tuned_file import read_winner, write_winner
from kogen.ir.knobs import Knobs
from kogen.models.source import open_model
from kogen.schedule.planner import plan

pytest.importorskip("optuna")
from kogen.tune import sweep
from kogen.tune.worker import Worker

TUNE = ("tune", "small.json", "--json", "--jobs", "2", "--position", "8", "--budget", "500")
WINNER = Path("tuned/small-h200.yaml")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    save_config(tmp_path / "small.json", num_hidden_layers=1)


@pytest.fixture
def tune(tmp_path, monkeypatch):
    def run(*words, **values):
        sweeps.arrange(monkeypatch.setattr, sweeps.SimulatedHarness(tmp_path), **values)
        result = invoke(*TUNE, *words)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


@contextmanager
def tuning_process(delays, *words, pace=1.0):
    script = f"import sweeps; sweeps.run_alone({pace}, {delays})"
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, *TUNE, *words], env=variables, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def by_delay(figures):
    return {trial["knobs"].get("poll_delay_cycles"): trial for trial in figures["trials"]}


def workers():
    return [int(path.name.partition("-")[2]) for path in Path().glob("worker-*")]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.full
def test_each_bad_candidate_has_an_outcome_and_only_a_good_one_wins(tune):
    figures = tune("--position", "250", poll_delay_cycles=[*sweeps.FAULTS, SLOW, FAIR, GOOD])
    trials = by_delay(figures)
    assert figures["trials"][0]["knobs"] == {}
    expected = {
        None: ("timed", "100.0 us"),
        sweeps.UNCOMPILABLE: ("not_compiled", "no such statement"),
        sweeps.CRASHING: ("crashed", "signal"),
        HANGING: ("hung", "no answer within"),
        sweeps.STARVING: ("hung", "gave up after 0.5 s"),
        sweeps.WRONG: ("wrong", "must give the same bits"),
        sweeps.WRONG_LATE: ("wrong", "position 256"),
        sweeps.NAN: ("wrong", "finite"),
        SLOW: ("timed", "120.0 us a token, the same bits"),
        FAIR: ("timed", "95.0 us"),
        GOOD: ("timed", "90.0 us"),
    }
    assert len(figures["trials"]) == len(expected)
    for delay, (outcome, detail) in expected.items():
        assert trials[delay]["outcome"] == outcome and detail in trials[delay]["detail"], trials[delay]
    assert [finalist["gain"] for finalist in figures["finalists"]] == pytest.approx([0.1, 0.05])

    winner = read_winner(WINNER)
    assert winner.knobs == {"poll_delay_cycles": GOOD}
    assert (winner.measured.us_per_token, winner.measured.default_us_per_token) == (90.0, 100.0)
    assert len(workers()) == 7  # One at first, and another after each fault on the device.
    assert not any(map(is_running, workers()))

    words = (
        "run",
        "small.json",
        "1 2",
        "--ids",
        "--max-tokens",
        "3",
        "--device",
        "sim",
        "--set",
        f"blocks={sweeps.SMS}",
    )
    tuned = invoke(*words)
    assert f"using {WINNER}: poll_delay_cycles={GOOD}" in tuned.stderr
    assert tuned.stdout == invoke(*words, "--no-tuned").stdout


@pytest.mark.full
def test_sound_knobs_pass_the_check_across_spans(tune, monkeypatch):
    monkeypatch.setattr(sweep, "PREDICTED_LIMIT", 100)
    monkeypatch.setattr("kogen.tune.proposals._TPE_DRAWS", 0)
    monkeypatch.setattr("kogen.tune.proposals._RANDOM_DRAWS", 0)
    figures = tune("--position", "254", warps=[4], stream=["direct"], attention_splits=[1], ring_stages=[2])
    details = {name: trial["detail"] for trial in figures["trials"] for name in trial["knobs"]}
    assert [trial["outcome"] for trial in figures["trials"]] == ["timed"] * 5, details
    assert "the same bits" in details["stream"] and "the same bits" in details["ring_stages"]
    assert "logits within" in details["warps"]


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (("--tp", "2"), "tp2"),
        (("--batch", "2"), "rows2"),
        (("--tp", "2", "--speculate", "lookup", "--draft-tokens", "2"), "tp2-rows3"),
    ],
)
@pytest.mark.full
def test_ranks_and_rows_have_files_of_their_own(tune, words, name):
    figures = tune(*words, poll_delay_cycles=(GOOD, sweeps.WRONG))
    assert by_delay(figures)[sweeps.WRONG]["outcome"] == "wrong"
    assert read_winner(Path(f"tuned/small-h200-{name}.yaml")).knobs == {"poll_delay_cycles": GOOD}


@pytest.mark.full
def test_another_order_of_sums_is_checked_where_no_router_decides(tune, tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 6}
    save_config(tmp_path / "small.json", **experts)
    trials = tune(warps=(4,), poll_delay_cycles=(sweeps.NAN,))["trials"]
    outcomes = {tuple(trial["knobs"]): trial["outcome"] for trial in trials}
    assert (outcomes["warps",], outcomes["poll_delay_cycles",]) == ("timed", "wrong")


@pytest.mark.full
def test_pruned_candidates_are_never_compiled(tune, monkeypatch):
    compiled, compile_it = [], sweep.Processes.compile
    monkeypatch.setattr(sweep.Processes, "compile", lambda *given: compiled.append(given[1]) or compile_it(*given))
    save_config(Path("small.json"), num_hidden_layers=1, hidden_size=256, intermediate_size=2048)
    figures = tune(blocks=[sweeps.SMS + 1, sweeps.SMS, 1])
    assert [trial["outcome"] for trial in figures["trials"]] == ["timed", "refused", "duplicate", "predicted_slow"]
    assert len(compiled) == 1
    assert figures["file"] is None and not WINNER.exists()


@pytest.mark.full
def test_a_gain_within_noise_loses_to_the_default(tune):
    figures = tune(poll_delay_cycles=[LEVEL])
    assert [finalist["knobs"] for finalist in figures["finalists"]] == [{"poll_delay_cycles": LEVEL}]
    assert read_winner(WINNER).knobs == {}


@pytest.mark.full
def test_a_finalist_that_fails_late_never_wins(tune):
    figures = tune(poll_delay_cycles=[sweeps.FLAKY, FAIR])
    assert [trial["outcome"] for trial in figures["trials"]] == ["timed", "timed", "timed", "crashed"]
    assert figures["trials"][-1]["detail"].startswith("in the finals")
    assert read_winner(WINNER).knobs == {"poll_delay_cycles": FAIR}


def test_a_worker_gives_back_each_kernels_memory(tmp_path):
    graph, harness = open_model("small.json", None, False).graph, sweeps.SimulatedHarness(tmp_path)
    default = plan(graph, sweeps.target(), "bf16", Knobs())
    worker = Worker(harness, sweeps.short_workload(graph, default, 8))
    worker.adopt(harness.compile(default))
    before = set(worker._device._allocations)
    worker.time_default()
    assert set(worker._device._allocations) == before


@pytest.mark.full
def test_a_load_goes_on_without_tuned_knobs_that_do_not_compile(tune, monkeypatch, caplog):
    tune(poll_delay_cycles=[GOOD])
    render = pipeline.render_kernel
    monkeypatch.setattr(pipeline, "render_kernel", lambda *given: render(*given) + "oops" * ("tuned" in given[2]))
    with kogen.load("small.json", device="sim", knobs={"blocks": sweeps.SMS}) as engine:
        assert engine._runner.resident.schedule.stream.poll_delay_cycles != GOOD
        assert len(engine.generate([1], 2).token_ids) == 2
    assert f"going on without {WINNER}" in caplog.text


@pytest.mark.full
def test_a_new_study_keeps_the_knobs_in_use_unless_it_beats_them(tune):
    first = tune(poll_delay_cycles=[GOOD])
    second = tune("--position", "9", poll_delay_cycles=[FAIR])
    assert first["study"] != second["study"]
    assert read_winner(WINNER).knobs == {"poll_delay_cycles": GOOD}


@pytest.mark.full
def test_a_sweep_keeps_the_knobs_of_single_tasks(tune):
    first, fixed = tune(poll_delay_cycles=[GOOD]), {"down_proj.held_stages": 0}
    write_winner(WINNER, read_winner(WINNER).model_copy(update={"knobs": fixed}))
    second = tune(poll_delay_cycles=[GOOD])
    assert second["study"] != first["study"] and second["fixed"] == fixed
    assert read_winner(WINNER).knobs == {**fixed, "poll_delay_cycles": GOOD}


@pytest.mark.full
def test_the_budget_ends_a_sweep_and_the_next_goes_on(tune):
    assert by_delay(tune("--budget", "0.001", poll_delay_cycles=[GOOD])).keys() == {None}
    assert not WINNER.exists()
    figures = tune(poll_delay_cycles=[GOOD])
    assert [trial["outcome"] for trial in figures["trials"]] == ["timed", "timed"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["interrupt", "kill"])
@pytest.mark.full
def test_nothing_is_lost(tune, ending):
    with tuning_process([GOOD, HANGING, FAIR], "--jobs", "1") as process:
        assert any(f"poll_delay_cycles={GOOD}:" in line for line in process.stderr)
        process.send_signal(ending)
        _, errors = process.communicate(timeout=60)
    assert "Traceback" not in errors and process.returncode == (130 if ending == signal.SIGINT else -ending)
    deadline = time.monotonic() + 30
    while any(map(is_running, workers())):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not WINNER.exists()

    outcomes = [(*trial["knobs"].values(), trial["outcome"]) for trial in tune(poll_delay_cycles=[FAIR])["trials"]]
    assert (HANGING, "unfinished") in outcomes
    finished = [outcome for outcome in outcomes if "unfinished" not in outcome]
    assert finished == [("timed",), (GOOD, "timed"), (HANGING, "hung"), (FAIR, "timed")]
    assert read_winner(WINNER).knobs == {"poll_delay_cycles": GOOD}


@pytest.mark.full
def test_two_cards_of_unequal_speed_share_a_study(tune):
    delays, storage = [SLOW, LEVEL, FAIR, GOOD], ("--storage", "sqlite:///shared.db", "--jobs", "1")
    with tuning_process(delays, *storage) as one, tuning_process(delays, *storage, pace=1.25) as other:
        outputs = [process.communicate(timeout=300) for process in (one, other)]
    assert (one.returncode, other.returncode) == (0, 0), outputs
    assert all("us a token, the same bits" in errors for _, errors in outputs)

    figures = tune(*storage, poll_delay_cycles=delays)
    timed = [trial for trial in figures["trials"] if trial["knobs"] and trial["outcome"] == "timed"]
    ratios = sorted((trial["knobs"]["poll_delay_cycles"], trial["ratio"]) for trial in timed)
    assert ratios == [(delay, pytest.approx(sweeps.SPEED[delay])) for delay in sorted(delays)]
    assert figures["winner"]["knobs"] == {"poll_delay_cycles": GOOD}
    assert not Path("state").exists()


def test_a_users_file_is_refused_before_the_search(tmp_path, monkeypatch):
    sweeps.arrange(monkeypatch.setattr, sweeps.SimulatedHarness(tmp_path), poll_delay_cycles=[GOOD])
    Path("kogen.yaml").write_text("mine")
    result = invoke(*TUNE, "-o", "kogen.yaml")
    assert result.exit_code == 1 and "kogen.yaml was not written by kogen" in result.stderr
    assert sorted(snapshot(tmp_path)) == ["kogen.yaml", "small.json"] and Path("kogen.yaml").read_text() == "mine"


def test_a_result_is_kept_when_its_file_is_taken_during_the_search(tmp_path, monkeypatch):
    results, search = [], sweep.TuningSweep.run

    def search_once_and_take_the_file(self):
        results.append(results[0] if results else search(self))
        Path("mine.yaml").write_text("mine")
        return results[0]

    sweeps.arrange(monkeypatch.setattr, sweeps.SimulatedHarness(tmp_path), poll_delay_cycles=[GOOD])
    monkeypatch.setattr(sweep.TuningSweep, "run", search_once_and_take_the_file)
    result = invoke(*TUNE, "-o", "mine.yaml")
    (spare,) = Path(tmp_path, "state").rglob("*.yaml")
    assert result.exit_code == 1 and f"kept in {spare}" in result.stderr and Path("mine.yaml").read_text() == "mine"
    assert read_winner(spare).knobs == json.loads(result.stdout)["winner"]["knobs"] == {"poll_delay_cycles": GOOD}

    kept = spare.read_text()
    spare.write_text("mine too")
    Path("mine.yaml").unlink()
    assert kept in invoke(*TUNE, "-o", "mine.yaml").stderr
    assert invoke(*TUNE, "-o", "mine.yaml", "--force").exit_code == 0 and Path("mine.yaml").read_text() == kept


@pytest.mark.gpu
@pytest.mark.alone
def test_a_short_sweep_on_the_card(gpu):
    result = invoke("tune", "small.json", "--device", gpu, "--budget", "15", "--json")
    assert result.exit_code == 0, result.output
    figures = json.loads(result.stdout)
    outcomes = [trial["outcome"] for trial in figures["trials"]]
    assert outcomes[0] == "timed" and not {"wrong", "crashed", "hung"} & set(outcomes), result.stderr
    assert figures["seconds"] < 30 and figures["winner"]["gain"] >= 0
    assert invoke("verify", "small.json", "--device", gpu).exit_code == 0
