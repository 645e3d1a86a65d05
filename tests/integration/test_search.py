"""The parts of a sweep that need no device: the space, the order of proposals, the check, the finals, the storage."""

import subprocess
import sys
import time
from dataclasses import dataclass, field, fields, replace

import numpy as np
import pytest
from builds import invoke

import kogen
from kogen.cli import tuning
from kogen.compiler.scheduling import SHARED_KNOBS
from kogen.io.outputs import check_file
from kogen.ir.knobs import Knobs, read_knobs
from kogen.ir.schedule import Batch
from kogen.models.source import open_model
from kogen.schedule.planner import plan
from kogen.target.loading import load_target
from kogen.tune import space as spaces
from kogen.tune import study as studies
from kogen.tune.comparison import compare_logits
from kogen.tune.finals import choose, standing
from kogen.tune.outcomes import Failure, Trial
from kogen.tune.proposals import Proposals
from kogen.tune.space import Axis, derive_space, neighbours
from kogen.tune.study import Study, study_name
from kogen.tune.workload import plan_workload

GRAPH = open_model("llama-3.2-1b", None, False).graph


def schedule(target="h200", **knobs):
    return plan(GRAPH, load_target(target), "bf16", Knobs(**knobs))


def workload(position=128, target="h200", **knobs):
    return plan_workload(GRAPH, schedule(target, **knobs), position)


def test_a_kernel_with_several_rows_keeps_the_knobs_that_order_sums():
    default = plan(GRAPH, load_target("h200"), "bf16", Knobs(), Batch(4))
    space = derive_space(plan_workload(GRAPH, default, 128))
    assert "operand" in space and space.keys().isdisjoint(SHARED_KNOBS)


@pytest.mark.parametrize("target", ["h200", "mi300x"])
def test_the_neighbours_are_valid_knobs_that_share_the_default_weights(target):
    work = workload(4096, target)
    planned = set()
    for knobs in neighbours(derive_space(work)):
        try:
            other = plan(GRAPH, work.default.target, "bf16", read_knobs(knobs))
        except kogen.ScheduleError as error:
            assert "must be an integer" not in str(error)
            continue
        assert other != work.default, knobs
        assert (other.packed, other.cache) == (work.default.packed, work.default.cache)
        planned.update(knobs)
    assert planned >= {"warps", "blocks", "ring_stages", "copies_in_flight", "poll_delay_cycles", "attention_splits"}
    assert "rows" not in planned


def test_splits_are_left_alone_where_they_make_no_difference():
    assert not {"attention_splits", "attention_sharers"} & set(derive_space(workload(128)))


def test_a_new_knob_gets_an_axis(monkeypatch):
    @dataclass(frozen=True)
    class More:
        kind: str = field(default="a", metadata={"choices": ("a", "b", "c")})
        lanes: int | None = field(default=None, metadata={"range": (20, 70)})
        unseen: int | None = field(default=None, metadata={"range": (0, 100_000)})
        switch: int = field(default=0, metadata={"range": (0, 1)})

    monkeypatch.setattr(spaces, "KNOBS", [knob for knob in fields(More) if knob.metadata])
    assert {name: axis.values for name, axis in derive_space(workload()).items()} == {
        "kind": (None, "b", "c"),
        "lanes": (24, None, 48, 64),
        "unseen": (None, 0, 10, 100, 1000, 10_000, 100_000),
        "switch": (None, 1),
    }


@pytest.mark.parametrize("position", [0, 128, 255, 4096])
def test_the_check_crosses_a_span_of_every_size(position):
    work = workload(position)
    for span in (128, 256, 512):
        edge = (position // span + 1) * span
        assert any(edge - 1 in window and edge in window for window in work.windows)
    assert any(position in window for window in work.windows)


def search(space, time_of, most):
    proposals, trials = Proposals(space, [{}], seed=0), []
    while len(trials) < most and (knobs := proposals.next(trials)) is not None:
        trials.append(Trial(len(trials), knobs, "", "timed", ratio=time_of(knobs)))
    return [trial.knobs for trial in trials]


def test_neighbours_come_first_then_their_best_together_and_nothing_twice():
    space = {"a": Axis((1, 2, None, 4), True), "b": Axis((None, "x"), False), "c": Axis((None, 7, 8), True)}
    tried = search(space, lambda knobs: 1 - 0.02 * (knobs.get("a") == 1) - 0.01 * ("b" in knobs), 100)
    singles = [{"a": 2}, {"a": 4}, {"b": "x"}, {"c": 7}, {"a": 1}, {"c": 8}]
    assert tried[:8] == [{}, *singles, {"a": 1, "b": "x"}]
    assert len(tried) == len({frozenset(knobs.items()) for knobs in tried}) == 4 * 2 * 3


def test_the_search_finds_a_gain_that_no_single_knob_shows():
    def time_of(knobs):
        a, b = knobs.get("a", 0), knobs.get("b", 0)
        return 1 + 0.05 * (a - b) ** 2 - 0.01 * (a + b) + 0.01 * sum(abs(knobs.get(name, 0)) for name in "cd")

    tried = search(dict.fromkeys("abcd", Axis((-2, -1, None, 1, 2, 3), True)), time_of, 80)
    assert min(map(time_of, tried[:21])) == 1 and min(map(time_of, tried)) < 1


@pytest.mark.parametrize(
    ("knobs", "position", "factor", "fault"),
    [
        ({"ring_stages": 4}, 300, 1 + 2**-22, "same bits"),
        ({"attention_splits": 2}, 511, 1 + 2**-22, "same bits"),
        ({"attention_splits": 2}, 512, 1.019, None),
        ({"attention_sharers": 2}, 900, 1 + 2**-22, "same bits"),
        ({"warps": 4}, 0, 1.019, None),
        ({"warps": 4}, 0, 1.021, "the limit is 0.02"),
        ({"warps": 4}, 0, np.nan, "not finite"),
    ],
)
def test_logits_may_differ_only_if_the_order_of_sums_does(knobs, position, factor, fault):
    expected = np.random.default_rng(0).normal(size=(1, 99)).astype(np.float32)
    given = (expected * np.float32(factor), expected, [position], schedule(**knobs), schedule())
    if fault:
        with pytest.raises(Failure, match=fault):
            compare_logits(*given)
    else:
        assert compare_logits(*given) == pytest.approx(factor - 1, rel=1e-3)


def test_the_finals_see_through_drift_but_not_through_noise():
    drift = np.linspace(100, 110, 9)
    default = standing({}, drift, drift)
    steady = standing({"a": 1}, drift * 0.99, drift)
    noisy = standing({"b": 1}, drift * (0.98 + np.linspace(-0.05, 0.05, 9)), drift)
    fussy = standing({"a": 1, "c": 1}, drift * 0.989, drift)
    better = standing({"a": 1, "d": 1}, drift * 0.98, drift)
    assert choose([noisy], default) is default
    assert choose([fussy, noisy, steady], default) is steady
    assert choose([steady, better], default) is better


def test_a_study_is_keyed_on_what_makes_trials_comparable():
    other = open_model("qwen3-0.6b", None, False).graph
    works = [workload(), workload(129), workload(target="h100"), workload(held_fragments=3)]
    names = [study_name(GRAPH, work, "a card") for work in works]
    names += study_name(other, workload(), "a card"), study_name(GRAPH, workload(), "another card")
    assert len(set(names)) == len(names)
    assert study_name(open_model("llama-3.2-1b", None, False).graph, workload(), "a card") == names[0]


def test_the_claim_of_another_machine_holds_until_its_lease_ends(tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/shared.db"
    here = Study(url, "one")
    monkeypatch.setattr(studies.socket, "gethostname", lambda: "elsewhere")
    trial = Study(url, "one").claim({"warps": 4, "stream": "direct"}, "digest")
    assert here.trials() == [trial]
    later = time.time() + 601
    monkeypatch.setattr(studies.time, "time", lambda: later)
    assert here.trials() == [replace(trial, outcome="unfinished")]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("nosuchdb://me:hunter2@host.invalid/kogen?password=hunter2", "storage nosuchdb://host.invalid/kogen: "),
        ("nosuchdb://me:hunter2/kogen", "takes a database URL"),
        ("me:hunter2@host.invalid", "takes a database URL"),
        ("nosuchdb://me:a@hunter2@host.invalid/kogen", "%40"),
        ("sqlite://", "takes a database URL"),
        ("sqlite:///text", "file is not a database"),
        ("sqlite:///text/below.db", "cannot use the storage text/below.db"),
    ],
)
def test_a_bad_storage_is_a_short_error_without_its_password(tmp_path, monkeypatch, url, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("some words " * 99)
    with pytest.raises(kogen.KogenError, match=message) as caught:
        Study(url, "one")
    assert "hunter2" not in str(caught.value) and "\n" not in str(caught.value)


def test_a_password_in_a_drivers_error_is_hidden(monkeypatch):
    def refuse(url, options):
        raise RuntimeError(f"cannot reach {url} with hunter@2")

    monkeypatch.setattr("optuna.storages.RDBStorage", refuse)
    with pytest.raises(kogen.KogenError, match=r"cannot reach .*\*\*\*") as caught:
        Study("postgresql://me:hunter%402@host.invalid/kogen", "one")
    assert "hunter" not in str(caught.value)


def test_an_output_that_cannot_be_written_is_refused_beforehand(tmp_path):
    (tmp_path / "file").touch()
    check_file(tmp_path / "new" / "a.yaml")
    for path in (tmp_path, tmp_path / "file" / "a.yaml"):
        with pytest.raises(kogen.KogenError, match="-o"):
            check_file(path)


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "needs a GPU"), (["--device", "sim"], "needs a GPU"), (["--budget", "nan"], "positive number")],
)
def test_the_command_refuses(monkeypatch, words, message):
    monkeypatch.setattr(tuning, "find_card", lambda: None)
    result = invoke("tune", "llama-3.2-1b", *words)
    assert result.exit_code and message in result.stderr


def test_only_a_sweep_imports_optuna():
    script = "import sys, kogen.cli, kogen.tune.processes; print({'optuna', 'sqlalchemy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "set()\n"
