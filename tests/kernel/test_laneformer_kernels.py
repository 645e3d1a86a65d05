"""Laneformer's kernels against the PyTorch implementation in `laneformers.py`, and with no delay against Llama."""

import json
from contextlib import closing

import numpy as np
import pytest
from builds import invoke
from checkpoints import accuracy, random_ids, save_checkpoint
from combinations import on_machines, quick_on
from engines import sharded
from laneformers import OPTIONS, laneformer_from_llama, laneformer_logits, save_laneformer
from runners import open_runner

import kogen
from benchmarks import all_reduce
from kogen.bench.accuracy import judge
from kogen.bench.verify import verify

TOKENS = 12
MANY_WINDOWS = {"num_hidden_layers": 9, "sliding_window": 5, "swa_layers": [0, 2, 3, 7]}


def load(folder, machine, tp, **options):
    return kogen.load(
        folder, **{**sharded(machine, tp), "knobs": {"blocks": 2} if machine["device"] == "sim" else {}}, **options
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has enough layers to use each buffer of a link twice, and windows in a table."""
    return save_laneformer(tmp_path_factory.mktemp("laneformer"), **MANY_WINDOWS)


@pytest.fixture(scope="module")
def engine(folder, machine):
    with load(folder, machine, 8) as engine:
        yield engine


@quick_on("mi300x")
def test_eight_gpus_match_pytorch(engine, folder):
    ids = random_ids(folder, TOKENS)
    result = judge(engine.logits(ids), *laneformer_logits(folder, ids))
    assert result.passed, result


@pytest.mark.parametrize("tp", [2, 1, 4])
@pytest.mark.full
def test_the_number_of_gpus_changes_no_bit(engine, folder, machine, tp):
    if len(engine._runner.memory.devices) == 1:
        pytest.skip("needs 8 GPUs")
    with load(folder, machine, tp) as fewer:
        np.testing.assert_array_equal(fewer.logits([1, 2, 3]), engine.logits([1, 2, 3]))
        assert fewer.generate([4], 3, 1.0, top_k=7, seed=1) == engine.generate([4], 3, 1.0, top_k=7, seed=1)


@on_machines(["name"], by_turns=[(name,) for name in OPTIONS])
def test_each_head_and_option_matches_pytorch(tmp_path, machine, name):
    folder = save_laneformer(tmp_path, **OPTIONS[name])
    ids = random_ids(folder, TOKENS)
    with load(folder, machine, 2) as engine:
        logits, reply = engine.logits(ids), engine.generate(ids[:3], 1)
    result = judge(logits, *laneformer_logits(folder, ids))
    assert result.passed and reply.token_ids == [logits[2].argmax()], result


@pytest.mark.full
def test_without_a_delay_it_matches_llama(tmp_path, machine):
    sizes = {"hidden_size": 64, "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 72}
    llama = save_checkpoint(tmp_path / "llama", "llama", **sizes)
    ids = random_ids(llama, TOKENS)
    with load(laneformer_from_llama(llama, tmp_path / "lanes", 8), machine, 8) as engine:
        assert accuracy(engine.logits(ids), llama, ids).passed


@pytest.mark.full
def test_verify_passes_with_prefill_a_batch_and_drafts(folder, machine):
    where = [
        "--device",
        machine["device"],
        *(["--target", machine["target"]] if "target" in machine else ["--shared-gpu"]),
    ]
    result = invoke(
        "verify", folder, "--tp", 2, "--batch", 2, "--speculate", "lookup", "--prefill", "--tokens", 16, *where
    )
    assert result.exit_code == 0 and "after prefill" in result.stdout and "the same replies" in result.stdout


@pytest.mark.full
def test_a_wrong_delay_in_the_kernel_fails_the_rule(folder, plant):
    plant(r"(all_reduce<false>\(b, round_of\(b, \w+), /\*delay=\*/2", r"\1, 1")
    ids = random_ids(folder, TOKENS)
    with load(folder, {"device": "sim"}, 2) as engine:
        assert not judge(engine.logits(ids), *laneformer_logits(folder, ids)).passed


@pytest.mark.full
def test_ranks_drift_far_enough_in_the_simulator_to_need_their_buffers(folder, plant):
    plant(r"region % link.buffers", "region % 3 % link.buffers")
    with load(folder, {"device": "sim", "simulation": kogen.Simulation(seed=1)}, 8) as engine:
        engine._runner.resident.timeout_s = 0.5
        with pytest.raises(kogen.DeviceError, match="waited for link"):
            engine.logits(random_ids(folder, 40))


@pytest.mark.full
def test_the_all_reduce_benchmark_sums_right(tmp_path, machine):
    (tmp_path / "config.json").write_text(json.dumps({"values": 100, "rounds": 3, "layers": 2}))
    options = {**machine, "tp": 8, "shared_gpu": True, "arch": all_reduce.forward}
    opened, runner, _ = open_runner(tmp_path / "config.json", **options)
    with closing(runner):
        assert verify(opened, runner, 4).passed
