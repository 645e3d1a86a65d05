"""The profiling kernel's marks, and exchanges with counters."""

from contextlib import closing

import numpy as np
import pytest
from branching import arrange_at_random, branching
from checkpoints import random_ids
from runners import open_runner

import kogen
from kogen.profile.recording import record
from kogen.profile.summary import breakdown, phase_times
from kogen.render.abi import Phase
from kogen.runtime.launcher import Sampling


def test_spans_cover_every_task_of_every_token_and_change_no_bit(tiny, device):
    folder = tiny("qwen3-two-classes")
    _, runner, _ = open_runner(folder, device=device, knobs={"rows": 1}, profile=True)
    with closing(runner):
        timeline = record(runner, 3, 2, Sampling(1.0, 5, 0.9, 1))
        logits = runner.logits([1, 2, 3])
    with kogen.load(folder, device=device) as engine:
        np.testing.assert_array_equal(engine.logits([1, 2, 3]), logits)

    spans = timeline.spans
    assert set(spans["block"]) == set(range(timeline.schedule.grid.blocks)) and set(spans["step"]) == {0, 1}
    own = spans[spans["block"] == 0]
    assert (own["end"] >= own["start"]).all() and (own["start"][1:] == own["end"][:-1]).all()
    assert sorted(set(own["region"])) == list(range(6))
    phases = phase_times(timeline, 0)
    assert all(sum(times.values()) > 0 for times in phases.values())
    assert phases["layer0", "attention"][Phase.ATTEND] > 0 == phases["layer0", "o_proj"][Phase.ATTEND]
    assert phases["epilogue", "sample"][Phase.SAMPLE] > 0
    assert breakdown(timeline).us_per_token == pytest.approx((own["end"][-1] - own["start"][0]) / 2)


def test_marks_are_compiled_out_of_other_kernels():
    source = kogen.build("llama-3.2-1b", "h200").source
    assert "DEVICE void mark(Block&, Phase) {}" in source and "launch.marks" not in source


@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.full_on_cpu), 8])
def test_counters_change_no_bit(tiny, device, rows):
    folder = tiny("qwen3-two-classes")
    ids, found = random_ids(folder, 11), []
    for exchange in ("tags", "counter"):
        knobs = {"exchange": exchange, "rows": rows}
        with kogen.load(folder, device=device, knobs=knobs, simulation=kogen.Simulation(seed=1)) as engine:
            found.append((engine.logits(ids).tobytes(), engine.generate(ids[::-1], 4)))
            assert ("counted_arrivals" in str(engine._runner.resident.schedule)) == (exchange == "counter")
    assert found[0] == found[1]


def test_readers_wait_for_the_counter(tiny, device, plant):
    plant(r"if \(b.thread == 0\) count_up", "if (b.thread == 0 && b.index) count_up")
    with kogen.load(tiny("llama"), device=device, knobs={"exchange": "counter"}) as engine:
        engine._runner.resident.timeout_s = 0.5
        with pytest.raises(kogen.DeviceError, match="waited for exchange residual"):
            engine.generate([1], 2)


@pytest.mark.full_on_cpu
def test_a_task_that_block_0_passes_by_is_timed_on_its_own_blocks(tmp_path, device, monkeypatch):
    arrange_at_random(monkeypatch, 1)
    (tmp_path / "config.json").write_text("{}")
    _, runner, _ = open_runner(tmp_path / "config.json", device=device, arch=branching(1), context=32, profile=True)
    with closing(runner):
        timeline = record(runner, 3, 2, Sampling())
    passed = {task.name for _, task in timeline.schedule.tasks() if task.own_blocks and task.own_blocks.start}
    times = breakdown(timeline)
    assert passed and passed == {task.task for task in times.tasks if task.beside_us}
    assert not any(sum(task.us.values()) for task in times.tasks if task.beside_us)
    own = timeline.spans[timeline.spans["block"] == 0]
    assert times.us_per_token == pytest.approx((own["end"][-1] - own["start"][0]) / 2)
