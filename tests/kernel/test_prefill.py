"""Prefill's KV cache: through the decode kernel against transformers, and against the cache that decode writes."""

import json

import numpy as np
import pytest
import torch
import transformers
from architectures import cohere, olmo2, unusual
from checkpoints import CASES, EXAMPLES, SMOL_FOLDER, random_ids, save_checkpoint
from combinations import SIMULATED, cases, on_devices
from prefill_harness import FOLLOWING, UNWRITTEN, assert_cuts_change_no_bit, decode, load

import kogen
from kogen.models.source import open_model

BOTH_VENDORS = pytest.mark.parametrize("target", ["h200", "mi300x"])


@pytest.mark.parametrize("case", cases(CASES, ("qwen3-two-classes",)))
def test_matches_transformers_and_decode(tiny, device, case):
    folder = tiny(case)
    ids = random_ids(folder, 71 + FOLLOWING)
    with load(folder, device) as harness:
        result = harness.accuracy(folder, ids)
        assert result.passed, result
        harness.assert_cache_like_decodes(ids[:19])


def test_the_mi300x_source_matches_transformers_and_decode(tiny):
    folder = tiny("qwen3-two-classes")
    ids = random_ids(folder, 71 + FOLLOWING)
    with load(folder, "sim", "mi300x") as harness:
        assert harness.accuracy(folder, ids).passed
        harness.assert_cache_like_decodes(ids[:9])


@pytest.mark.parametrize("dtype", cases(("float16", "bfloat16"), ("float16",)))
def test_gpt2_up_to_its_last_position(tmp_path, device, dtype):
    folder = save_checkpoint(tmp_path, "gpt2", getattr(torch, dtype), n_embd=60, n_head=4, n_layer=2, n_positions=45)
    ids = random_ids(folder, 45)
    with load(folder, device, chunk=20, context=45, arch=EXAMPLES / "gpt2.py") as harness:
        assert harness.accuracy(folder, ids).passed
        harness.assert_cache_like_decodes(ids)


@pytest.mark.full
@pytest.mark.parametrize("arch", [cohere, olmo2])
def test_other_architectures(tmp_path, device, arch):
    folder = save_checkpoint(tmp_path, arch.__name__, hidden_size=72)
    with load(folder, device, arch=arch) as harness:
        assert harness.accuracy(folder, random_ids(folder, 37 + FOLLOWING)).passed


@pytest.mark.full
@pytest.mark.hub
def test_a_real_model(device):
    folder = open_model(SMOL_FOLDER, None, weights=True).folder
    text = "The decode kernel reads one token for each pass over the weights, so a long prompt takes it seconds. " * 2
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    with load(SMOL_FOLDER, device, chunk=20, knobs={"rows": 6}) as harness:
        result = harness.accuracy(folder, ids)
    assert result.passed, result


@pytest.mark.parametrize("head_dim", cases((34, 200), (34,)))
def test_a_graph_that_no_family_has(tmp_path, device, head_dim):
    (tmp_path / "config.json").write_text(json.dumps({"head_dim": head_dim}))
    with load(tmp_path / "config.json", device, arch=unusual) as harness:
        harness.assert_cache_like_decodes([n * n % 19 for n in range(21)])


@on_devices(
    ["size"],
    [(edge + step,) for edge in (64, 128, 256) for step in (-1, 0, 1)],
    machines=SIMULATED,
    also=[("gpu", size) for size in (63, 128, 257)],
)
def test_sizes_at_the_edge_of_a_step_and_a_strip(tmp_path, device, size):
    folder = save_checkpoint(tmp_path, "llama", hidden_size=size // 4 * 4, intermediate_size=size, head_dim=64)
    with load(folder, device) as harness:
        assert harness.accuracy(folder, random_ids(folder, 18 + FOLLOWING)).passed


@pytest.mark.full
def test_a_card_without_warpgroups_matches_transformers(tiny):
    folder = tiny("qwen3-two-classes")
    with load(folder, "sim", "a100") as harness:
        assert harness.accuracy(folder, random_ids(folder, 71 + FOLLOWING)).passed


@pytest.mark.full
def test_blocks_with_many_tiles_of_every_length(tmp_path, device):
    folder = save_checkpoint(tmp_path, "llama", hidden_size=192, intermediate_size=640, num_hidden_layers=3)
    ids = random_ids(folder, 900 + FOLLOWING)
    with load(folder, device, chunk=900, context=920) as harness:
        assert harness.accuracy(folder, ids).passed
        assert_cuts_change_no_bit(harness, ids[:900], (63, 190, 383, 640))


@pytest.mark.full
@pytest.mark.parametrize(
    "fault", [(r"lesser\(b.member \+ 1", "lesser(b.member"), (r"own < from.pitch \?", "own < 1 ?")]
)
def test_a_fused_norm_needs_the_next_layers_weights_and_every_strip(tmp_path, fault):
    folder = save_checkpoint(tmp_path, "llama", hidden_size=192, num_hidden_layers=3)
    with load(folder, "sim", fault=fault) as harness:
        assert not harness.accuracy(folder, random_ids(folder, 20 + FOLLOWING)).passed


@pytest.mark.full
@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"wgmma_wait<0>\(\);\n( *if .*empty.*\n)", r"\1 wgmma_wait<0>();\n", "overwrites an operand"),
        (r"arrive_as_warp\(shared.sums_full\);", "", "timed out"),
        (r"signal_wait\(shared.full.*", ";", "still in flight|overwrites an operand|timed out|more arrivals"),
    ],
)
def test_the_simulator_sees_a_warpgroups_missing_wait_or_arrival(tmp_path, pattern, replacement, message):
    with (
        load(save_checkpoint(tmp_path, "llama", hidden_size=1024), "sim", fault=(pattern, replacement)) as harness,
        pytest.raises(kogen.DeviceError, match=message),
    ):
        harness.read([1, 2])


@BOTH_VENDORS
def test_cuts_change_no_bit(tiny, target):
    folder = tiny("qwen3-two-classes")
    with load(folder, "sim", target) as harness:
        assert_cuts_change_no_bit(harness, random_ids(folder, 70), (1, 34, 63))


@on_devices(["window"], [(None,), (1,), (33,), (150,)], also=[("mi300x", 31), ("mi300x", 32)])
def test_edges_of_mma_tiles_pages_blocks_and_chunks(tmp_path, device, window):
    folder = save_checkpoint(tmp_path, "mistral", hidden_size=32, sliding_window=window)
    ids = random_ids(folder, 290 + FOLLOWING)
    with load(folder, device) as harness:
        assert harness.accuracy(folder, ids).passed
        assert_cuts_change_no_bit(harness, ids, (15, 16, 17, 31, 32, 33, 63, 64, 65))
        for count in (127, 128, 129):
            assert_cuts_change_no_bit(harness, ids, (count,))


def test_goes_on_from_a_prefix_that_decode_wrote_and_leaves_it_alone(tiny, device):
    folder = tiny("qwen3-two-classes")
    ids, other = (random_ids(folder, 50 + FOLLOWING, seed) for seed in (0, 1))
    with load(folder, device) as harness:
        decode(harness.runner, ids[:13], 0)
        prefix = harness.cache()
        harness.read(other, 13)  # An earlier request's keys and values lie beyond the prefix.
        assert harness.accuracy(folder, ids, start=13).passed
        np.testing.assert_array_equal(harness.cache()[prefix != UNWRITTEN], prefix[prefix != UNWRITTEN])


FAULTS = {
    "positions from 0 in each pass": (r"launch.start \+ row", "row"),
    "a panel's padding": (r"x = at.clip\(x, 0.0f\)", "x = at.clip(x, INFINITE)"),
    "a panel with no swizzle": (r" \^ row % 8\);", ");"),
}
PORTABLE_FAULTS = {
    "a window off by one": (r"first \+ i > own - Task::window", "first + i >= own - Task::window"),
    "a token that sees the next": (r"first \+ i <= own", "first + i <= own + 1"),
    "unwritten values": (r"value.at\[n\].at\[i\] &= written.at\[i\]", ""),
    "an operand's padding": (r"clip\(piece\[token\], 0.0f\)", "clip(piece[token], INFINITE)"),
    "a step that is not awaited": (r"copies.template land", r"if (step) \g<0>"),
    "no barrier between steps": (r"sync_block\(\);  // This step", "// This step"),
}
FAULTS |= PORTABLE_FAULTS


@pytest.mark.parametrize("fault", cases(FAULTS, ("a panel with no swizzle",)))
def test_a_planted_fault_fails_the_accuracy_rule(tiny, fault):
    folder = tiny("qwen3-two-classes")
    target = "a100" if fault in PORTABLE_FAULTS else "h200"
    with load(folder, "sim", target, chunk=21, fault=FAULTS[fault]) as harness:
        assert not harness.accuracy(folder, random_ids(folder, 30 + FOLLOWING)).passed


@pytest.mark.full
def test_the_cache_comparisons_can_fail(tiny):
    folder = tiny("qwen3-two-classes")
    ids = random_ids(folder, 70)
    with (
        load(folder, "sim", fault=(r"\*address\(kDim \+ layout.b.lane\) = 0", "")) as harness,
        pytest.raises(AssertionError, match="not equal"),
    ):
        harness.assert_cache_like_decodes(ids[:3])
    with (
        load(folder, "sim", "a100", fault=(r"Task::kScale \* kLog2E", r"\g<0> * (kEdge ? 1.001f : 1.0f)")) as harness,
        pytest.raises(AssertionError, match="not equal"),
    ):
        assert_cuts_change_no_bit(harness, ids, (1, 34, 63))


@pytest.mark.full
def test_the_simulator_sees_copies_that_are_never_awaited(tiny):
    with (
        load(tiny("llama"), "sim", "a100", fault=(r"land<kStages - 2>", "land<kStages - 1>")) as harness,
        pytest.raises(kogen.DeviceError, match="copy still in flight"),
    ):
        harness.read([1, 2])


def test_bad_passes_are_refused(tiny, device):
    with load(tiny("qwen3-two-classes"), device) as harness:
        for tokens, start, message in (
            ([1] * 257, 0, "257 tokens .* takes 256"),
            ([1, 2], 319, "position 319.* context is 320"),
            ([1], -1, "position -1"),
            ([1, 257], 0, "from 0 to 256"),
        ):
            with pytest.raises(kogen.RequestError, match=message):
                harness.prefiller.read(tokens, start)
        harness.prefiller.read([], 320)
        assert (harness.cache() == UNWRITTEN).all()
