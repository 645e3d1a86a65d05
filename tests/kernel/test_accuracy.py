"""The kernel's logits against transformers, under the accuracy rule."""

import numpy as np
import pytest
import torch
from checkpoints import CASES, EXAMPLES, accuracy, assert_greedy, copy_with, edit_tensors, random_ids, save_checkpoint
from combinations import cases

import kogen
from kogen.bench.accuracy import judge, transformers_logits

SHUFFLED = kogen.Simulation(seed=1)


def logits_of(folder, ids, device, simulation=SHUFFLED, **options):
    with kogen.load(folder, device=device, simulation=simulation, **options) as engine:
        return engine.logits(ids)


@pytest.mark.parametrize(
    "case", cases(CASES, quick=CASES.keys() - {"llama-several-stages"}, others=pytest.mark.full_on_cpu)
)
@pytest.mark.parametrize("device", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_matches_transformers(tiny, device, case):
    """test_chiplets.py does the same with the MI300X's source."""
    folder = tiny(case)
    ids = random_ids(folder, 41)
    with kogen.load(folder, device=device, simulation=SHUFFLED) as engine:
        result = accuracy(engine.logits(ids), folder, ids)
        reply = engine.generate(ids[:5], max_tokens=6)
    assert result.passed, result
    assert_greedy(folder, ids[:5], reply.token_ids)


@pytest.mark.parametrize(
    ("case", "rows"),
    [
        pytest.param("llama-several-stages", 8, marks=pytest.mark.full_on_cpu),
        ("qwen3-two-classes", 8),
        pytest.param("llama-tied-fp16", 3, marks=pytest.mark.full_on_cpu),
    ],
)
def test_several_rows_a_step_give_the_same_bits_as_one(tiny, device, case, rows):
    folder = tiny(case)
    ids = random_ids(folder, 21)
    found = []
    for count in (1, rows):
        with kogen.load(folder, device=device, knobs={"rows": count}, simulation=SHUFFLED) as engine:
            found.append((engine.logits(ids), engine.generate(ids[::-1], 5, temperature=1.0, seed=3)))
    assert accuracy(found[1][0], folder, ids).passed
    np.testing.assert_array_equal(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]


@pytest.mark.parametrize(
    ("case", "knobs"),
    [
        pytest.param(
            "qwen3-head-128", {"blocks": 8, "rows": 8}, marks=pytest.mark.full_on_cpu
        ),  # More splits than spans.
        pytest.param("llama-head-32-of-64", {"blocks": 4}, marks=pytest.mark.full_on_cpu),  # More spans than splits.
        ("mistral-long-window", {"blocks": 7, "rows": 5}),  # The window leaves whole blocks behind.
        ("mistral-long-window", {"blocks": 1}),  # One block has every head.
    ],
)
def test_attention_split_over_blocks(tiny, device, case, knobs):
    folder = tiny(case)
    ids = random_ids(folder, 400)
    logits = logits_of(folder, ids, device, knobs={"warps": 4, **knobs})
    for span in (slice(120, 136), slice(250, 290), slice(380, 400)):
        reference = [part[span] for part in transformers_logits(folder, ids)]
        assert judge(logits[span], *reference).passed, span


@pytest.mark.parametrize(
    "knobs",
    [
        {"blocks": 3, "ring_stages": 2, "copies_in_flight": 1, "prefetch_stages": 3},
        {"blocks": 33, "ring_stages": 3, "copies_in_flight": 3},
    ],
)
def test_the_work_split_does_not_change_the_bits(tiny, device, knobs):
    folder = tiny("llama")
    ids = random_ids(folder, 6)
    with kogen.load(folder, device=device, simulation=SHUFFLED) as engine:
        expected, strategy = engine.logits(ids), engine._runner.resident.schedule.stream.strategy
    if strategy == "direct":  # It has no prefetch into L2.
        knobs = {name: value for name, value in knobs.items() if name != "prefetch_stages"}
    np.testing.assert_array_equal(logits_of(folder, ids, device, knobs=knobs), expected)


@pytest.mark.parametrize("rows", [8, pytest.param(1, marks=pytest.mark.full)])
def test_slices_and_held_stages_do_not_change_the_bits(tmp_path, device, rows):
    """Slices end at position 128 here, when their blocks get spans of their own."""
    folder = save_checkpoint(tmp_path, "llama", hidden_size=32, num_hidden_layers=1, num_key_value_heads=1, head_dim=48)
    ids, common = random_ids(folder, 300), {"warps": 4, "blocks": 7, "rows": rows}
    logits = logits_of(folder, ids, device, knobs={**common, "attention_slices": 3})
    assert accuracy(logits, folder, ids).passed
    plain = logits_of(folder, ids, device, knobs={**common, "attention_slices": 1, "held_stages": 0})
    np.testing.assert_array_equal(logits, plain)


def test_the_full_grid_in_the_simulator(tiny):
    folder = tiny("llama-several-stages")
    ids = random_ids(folder, 3)
    assert accuracy(logits_of(folder, ids, "sim", kogen.Simulation(full_grid=True, seed=2)), folder, ids).passed


@pytest.mark.parametrize(
    "size", [1, 9, *(pytest.param(n, marks=pytest.mark.full) for n in (7, 8, 31, 32, 33, 1023, 1024, 1025))]
)
def test_sizes_at_the_edge_of_a_tile(tmp_path, device, size):
    sizes = {"hidden_size": 4 * (size // 4 + 2), "intermediate_size": size, "vocab_size": size + 8, "head_dim": 2}
    folder = save_checkpoint(tmp_path, "llama", **sizes)
    ids = random_ids(folder, 24)
    assert accuracy(logits_of(folder, ids, device), folder, ids).passed


def test_gpt2_through_the_public_dsl(tmp_path, device):
    folder = save_checkpoint(tmp_path, "gpt2", n_embd=60, n_head=4, n_layer=2, n_positions=30)
    ids = random_ids(folder, 30)
    assert accuracy(logits_of(folder, ids, device, arch=EXAMPLES / "gpt2.py"), folder, ids).passed


def test_scores_that_would_overflow_fp16(tmp_path, device):
    def every_q_and_k_is_40(tensors):
        for name, tensor in tensors.items():
            if ".q_proj." in name or ".k_proj." in name:
                tensor.fill_(40.0 if name.endswith("bias") else 0.0)

    sizes = {"hidden_size": 256, "num_attention_heads": 2, "rope_parameters": {"rope_theta": 1e9}}
    folder = edit_tensors(save_checkpoint(tmp_path, "qwen2", dtype=torch.float16, **sizes), every_q_and_k_is_40)
    ids = random_ids(folder, 12)
    assert accuracy(logits_of(folder, ids, device), folder, ids).passed


@pytest.mark.parametrize(
    ("case", "mistake"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 20000.0}}),
        ("llama-biases-fp32-sharded", {"mlp_bias": False}),
        ("mistral-window", {"sliding_window": 8}),
    ],
    ids=["wrong RoPE base", "dropped bias", "window off by one"],
)
def test_the_rule_bites(tiny, tmp_path, device, case, mistake):
    folder = tiny(case)
    ids = random_ids(folder, 41)
    assert not accuracy(logits_of(copy_with(folder, tmp_path / "wrong", **mistake), ids, device), folder, ids).passed


def test_the_rule_fails_nan():
    reference = np.ones((2, 3), np.float32)
    assert judge(reference, reference, reference + 0.01).passed
    assert not judge(reference * np.array([1, np.nan, 1], np.float32), reference, reference + 0.01).passed
