"""Split-K, and all-reduces that are fused with their neighbours, against transformers."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from checkpoints import DEEPSEEK_CASES, EXPERT_CASES, random_ids, routed_accuracy, save_checkpoint
from combinations import on_machines
from engines import sharded, tireless
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st
from laneformers import save_laneformer
from plans import machines

import kogen
from kogen.bench.verify import verify

# Their slices end within a warp's columns, and those of the second take several warps.
MODELS = {
    "router": EXPERT_CASES["gpt-oss"] | {"hidden_size": 192, "num_local_experts": 20},
    "streams": DEEPSEEK_CASES["deepseek-v4"] | {"hidden_size": 320, "num_hidden_layers": 2},
}


def load(folder, machine, tp, knobs, **options):
    return kogen.load(folder, **(sharded(machine, tp) if tp > 1 else machine) | {"knobs": knobs}, **options)


@on_machines(
    ["model", "tp", "knobs"],
    [
        ("router", 2, {"split_k": 3, "rows": 3}),
        ("router", 4, {"split_k": 6, "rows": 16}),
        ("router", 1, {"split_k": 3, "exchange": "counter"}),
        ("streams", 2, {"split_k": 3}),
        ("streams", 1, {"split_k": 30, "rows": 9}),
        ("streams", 1, {"split_k": 15, "warps": 4}),
    ],
    quick=[("h200", "router", 2, {"split_k": 3, "rows": 3})],
)
def test_split_k_matches_transformers(machine, tmp_path, model, tp, knobs):
    folder = save_checkpoint(tmp_path, **MODELS[model])
    with load(folder, machine, tp, knobs) as engine:
        schedule = str(engine._runner.resident.schedule)
        assert "template=split_k" in schedule and ("polled_by=readers" in schedule) == (tp > 1)
        result = routed_accuracy(engine, folder, random_ids(folder, 19))
    assert result.passed, result


@on_machines(["model"], [(model,) for model in MODELS])
def test_with_split_k_a_reply_is_the_same_alone_in_a_batch_and_with_drafts(machine, tmp_path, model):
    folder = save_checkpoint(tmp_path, **MODELS[model])
    requests = [kogen.Request(random_ids(folder, 3, seed) * 3, 6, 1.0, seed=seed) for seed in range(3)]
    with load(folder, machine, 2, {"split_k": 3}, batch=3, speculate="lookup", draft_tokens=2) as engine:
        assert verify(engine._model, tireless(engine)._runner, 12).passed
        together = engine.generate_batch(requests)
    with load(folder, machine, 2, {"split_k": 3}) as engine:
        assert together == [engine.generate(**vars(request)) for request in requests]


@on_machines(["model"], [("lanes",), ("streams",)])
def test_a_map_that_is_fused_with_an_all_reduce_keeps_its_bits(machine, tmp_path, model):
    folder = save_laneformer(tmp_path, num_lanes=2) if model == "lanes" else save_checkpoint(tmp_path, **MODELS[model])
    logits, tasks = [], []
    for form in ("fused", "apart"):
        with load(folder, machine, 2, {"all_reduce": form, "split_k": 1, "rows": 3}) as engine:
            logits.append(engine.logits(random_ids(folder, 11)))
            tasks.append(len(engine._runner.resident.schedule.all_tasks))
    assert np.array_equal(*logits) and tasks[0] < tasks[1]


@pytest.mark.timeout(3600)
@pytest.mark.full
def test_random_splits_match_transformers():
    @settings(max_examples=20, phases=[Phase.generate])
    @given(st.sampled_from(list(MODELS)), machines(most_blocks=8), st.integers(1), st.data())
    def matches(model, machine, seed, data):
        target, knobs = machine
        knobs |= {
            "split_k": data.draw(st.integers(2, 32)),
            "all_reduce": data.draw(st.sampled_from(["fused", "apart"])),
        }
        sizes = {"hidden_size": 64 * data.draw(st.integers(2, 12))}
        with tempfile.TemporaryDirectory() as name:
            folder, descriptor = save_checkpoint(name, **MODELS[model] | sizes), Path(name) / "target.yaml"
            descriptor.write_text(yaml.safe_dump(target))
            options = {"knobs": knobs, "simulation": kogen.Simulation(True, seed)}
            try:
                engine = kogen.load(folder, descriptor, "sim", data.draw(st.sampled_from([1, 2, 4])), 32, **options)
            except kogen.ScheduleError as error:
                assert "unsound" not in str(error)
                reject()
            with engine:
                assert routed_accuracy(engine, folder, random_ids(folder, 18)).passed

    matches()
