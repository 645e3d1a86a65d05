"""Prefill's attention by warpgroups, over several tiles of keys and several blocks of queries."""

import pytest
from checkpoints import random_ids, save_checkpoint
from combinations import on_machines
from prefill_harness import FOLLOWING, assert_cuts_change_no_bit, load

import kogen

pytestmark = pytest.mark.full

SMALL = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
TOKENS = 530  # More tiles than stages, and a third page.


def mistral(folder, heads=3, kv_heads=1, head_dim=64, window=None):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    sizes |= {"hidden_size": 12 * heads, "sliding_window": window, "max_position_embeddings": 1024}
    return save_checkpoint(folder, "mistral", **SMALL | sizes)


@on_machines(
    ["heads", "kv_heads", "head_dim", "window"],
    [(3, 1, 64, None), (4, 2, 128, None), (2, 1, 256, None), (1, 1, 202, 129), (9, 1, 10, 128)],
    machines=("h200", "gpu"),
)
def test_heads_and_windows(tmp_path, machine, heads, kv_heads, head_dim, window):
    folder = mistral(tmp_path, heads, kv_heads, head_dim, window)
    ids = random_ids(folder, TOKENS + FOLLOWING)
    with load(folder, machine["device"], machine.get("target"), chunk=400, context=600) as harness:
        assert (result := harness.accuracy(folder, ids)).passed, result
        assert_cuts_change_no_bit(harness, ids, (1, 127, 128, 257, 300))


@pytest.mark.parametrize(
    ("pattern", "fault"),
    [
        (r"column < oldest\[i / 2 % 2\]", r"\g<0> - 1"),
        (r"column > newest\[i / 2 % 2\]", r"\g<0> + 1"),
        (r"    clear_unwritten\(stage\);", ""),
        (r"wgmma_wait<1>\(\);", "wgmma_wait<2>();"),
        (r"barrier_wait\(shared.of_values.full\[stage.at\], stage.parity\);", ""),
        (r"barrier_wait\(signals.empty\[stage.at\], stage.parity \^ 1\);", ""),
        (r"fence_async_shared\(\), sync_named", "sync_named"),
        (r"if \(consumer == kConsumers - 1\) pass_turn\(\);", ""),
    ],
    ids=["window", "future", "unwritten", "product", "full", "empty", "fence", "turn"],
)
def test_a_planted_fault_is_found(tmp_path, pattern, fault):
    folder = mistral(tmp_path, head_dim=16, window=None if "signals" in pattern else 7)
    ids = random_ids(folder, TOKENS + FOLLOWING)
    with load(folder, "sim", "h200", chunk=400, context=600, fault=(pattern, fault)) as harness:
        try:
            assert not harness.accuracy(folder, ids).passed
        except kogen.DeviceError as error:
            assert "block" in str(error)


@on_machines([], [()], machines=("h200", "gpu"))
def test_sums_follow_a_peak_that_moves(tmp_path, machine):
    """Random weights seldom give a score beyond the slack, so this takes the slack away."""
    folder = mistral(tmp_path, head_dim=16)
    ids = random_ids(folder, TOKENS + FOLLOWING)
    tight = (r"kSlack = 8.0f", "kSlack = 0.0f")
    unscaled = (r"(?s)kSlack = 8.0f(.*?)sums\[i\] \*= shrinks\[i / 2 % 2\]", r"kSlack = 0.0f\1")
    for fault in (tight, unscaled):
        with load(folder, machine["device"], machine.get("target"), chunk=400, context=600, fault=fault) as harness:
            assert harness.accuracy(folder, ids).passed == (fault is tight)
