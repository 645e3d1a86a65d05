"""Decode attention in each way that blocks share a context: one block, a tree of several, and turns of all."""

import numpy as np
import pytest
from checkpoints import DEEPSEEK_CASES, random_ids, save_checkpoint
from combinations import on_devices

import kogen
from kogen.bench.accuracy import judge, transformers_logits
from kogen.engine import hardware

SHUFFLED = kogen.Simulation(seed=1)
ONE_HEAD = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 24,
    "intermediate_size": 72,
}
# A turn has 128 positions on NVIDIA and 256 on AMD, so the last positions take each of three blocks several turns.
FEW = {"warps": 4, "blocks": 3}
SHORT_RING = {"ring_stages": 5}  # A step has more stages of weights than this, so the cache may take the ring too.


def streaming_knobs():
    return FEW if hardware.DEFAULT_TARGET == "mi300x" else FEW | SHORT_RING


def logits_of(folder, ids, device, streamed=False, **knobs):
    with kogen.load(folder, device=device, simulation=SHUFFLED, prefill=False, knobs=knobs) as engine:
        schedule = engine._runner.resident.schedule
        assert not streamed or schedule.stream.strategy == "direct" or "stage_spans=" in str(schedule)
        return engine.logits(ids)


def assert_right(logits, folder, ids, step=100):
    """Part by part, so that a few wrong positions do not drown."""
    reference = transformers_logits(folder, ids)
    for first in range(0, len(ids), step):
        own = slice(first, first + step)
        assert judge(logits[own], *(part[own] for part in reference)).passed, own


def test_every_way_of_sharing_is_right_and_has_the_same_bits_with_several_rows(tmp_path, device):
    folder = save_checkpoint(tmp_path, "llama", **ONE_HEAD)
    ids = random_ids(folder, 840)
    logits = logits_of(folder, ids, device, streamed=True, **streaming_knobs())
    assert_right(logits, folder, ids)
    np.testing.assert_array_equal(logits, logits_of(folder, ids, device, **FEW, rows=7))


@pytest.mark.full_on_cpu
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("mistral", {"sliding_window": 110}), ("mistral", {"sliding_window": 270}), ("mixtral", {"num_local_experts": 2})],
    ids=["window of about a turn", "window of several turns", "experts"],
)
def test_producers_and_consumers_count_the_same_stages_of_the_cache(tmp_path, device, family, sizes):
    """The first window enters and leaves the ring in every span, and the second leaves a page behind."""
    folder = save_checkpoint(tmp_path, family, **ONE_HEAD, **sizes)
    ids = random_ids(folder, 560)
    in_turns = {"copies_in_flight": 3} if family == "mixtral" else {}  # As on a whole card.
    assert_right(logits_of(folder, ids, device, streamed=True, **streaming_knobs(), **in_turns), folder, ids)


@pytest.mark.full
@pytest.mark.parametrize("rows", [1, 16])
def test_the_least_use_of_registers_changes_no_bit(tmp_path, rows):
    """One warp has two tiles of values, and the last positions reach the second half of a turn."""
    folder = save_checkpoint(tmp_path, "mixtral", **ONE_HEAD | {"head_dim": 72}, num_local_experts=2)
    ids = random_ids(folder, 170)

    def logits(use):
        knobs = {"blocks": 3, "rows": rows, "attention_slices": 1, "register_use": use}
        with kogen.load(folder, "a100", device="sim", prefill=False, knobs=knobs) as engine:
            listing = str(engine._runner.resident.schedule)
            assert "teams" in listing and ("register_use=least" in listing) == (use == "least")
            return engine.logits(ids)

    np.testing.assert_array_equal(logits("least"), logits("auto"))


@pytest.mark.full
def test_nor_does_it_in_latent_attention_with_several_rows(tmp_path):
    """One block takes all spans of a window, and the indexer chooses."""
    layers = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]}
    folder = save_checkpoint(tmp_path, **DEEPSEEK_CASES["deepseek-v4"] | layers | {"sliding_window": 70})
    ids = random_ids(folder, 78)

    def logits(use):
        knobs = {"blocks": 3, "rows": 4, "attention_splits": 1, "register_use": use}
        with kogen.load(folder, "h200", device="sim", prefill=False, knobs=knobs) as engine:
            return engine.logits(ids)

    least = logits("least")
    assert np.isfinite(least).all()
    np.testing.assert_array_equal(least, logits("auto"))


@pytest.mark.full
def test_a_copy_of_new_keys_needs_their_fence(tmp_path, plant):
    folder = save_checkpoint(tmp_path, "llama", **ONE_HEAD)
    ids = random_ids(folder, 200)

    def bits():
        with kogen.load(folder, "h200", device="sim", prefill=False, knobs=FEW | SHORT_RING) as engine:
            return engine._runner.logits(ids).tobytes()

    expected = bits()
    plant(r"fence_stores_for_copies\(\);", ";")
    assert bits() != expected


WINDOWS = (None, 90, 97, 300)


@on_devices(
    ["window"],
    quick=[("gpu", window) for window in WINDOWS],
    also=[*(("h200", window) for window in WINDOWS), ("mi300x", None), ("mi300x", 97)],
)
def test_the_number_of_sharers_does_not_change_the_bits(tmp_path, device, window):
    folder = save_checkpoint(tmp_path, "mistral", **ONE_HEAD, sliding_window=window)
    ids = random_ids(folder, 600)
    logits = logits_of(folder, ids, device, warps=4, blocks=20)
    assert_right(logits, folder, ids)
    for knobs in ({"warps": 4, "attention_sharers": 1, "attention_slices": 1}, {"warps": 4, "rows": 8}):
        np.testing.assert_array_equal(logits, logits_of(folder, ids, device, blocks=20, **knobs))


@pytest.mark.full_on_cpu
def test_a_head_too_large_for_registers(tmp_path, device):
    folder = save_checkpoint(tmp_path, "llama", **ONE_HEAD | {"head_dim": 264})
    ids = random_ids(folder, 200)
    assert_right(logits_of(folder, ids, device, warps=4, blocks=2), folder, ids)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(8, 1, 128), (20, 2, 64)])
def test_a_long_context_on_the_whole_card(tmp_path, gpu, heads, kv_heads, head_dim):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    sizes |= {"hidden_size": 80, "intermediate_size": 4096, "max_position_embeddings": 8192}
    folder = save_checkpoint(tmp_path, "llama", **sizes)
    ids = random_ids(folder, 4500)
    knobs = {"attention_splits": 16} if kv_heads > 1 else {}
    logits = logits_of(folder, ids, gpu, streamed=True, **knobs)
    assert_right(logits, folder, ids, step=500)
    np.testing.assert_array_equal(logits, logits_of(folder, ids, gpu, **knobs, rows=4))
