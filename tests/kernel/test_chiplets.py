"""The MI300X source in the simulator. Placement may cost time but never a bit, and a missing scope reads stale."""

import numpy as np
import pytest
from checkpoints import CASES, accuracy, assert_greedy, random_ids, save_checkpoint
from combinations import cases

import kogen
from kogen import Simulation
from kogen.bench.accuracy import judge, transformers_logits
from kogen.resources import TARGETS

FAMILIES = ("llama", "mistral-window", "qwen2-14-over-2", "qwen3-two-classes")
AWKWARD = {"seed": 3, "xcd_rotation": 5, "iod_phase": 2, "uneven_dispatch": True}


def load(folder, simulation=None, target="mi300x", **knobs):
    return kogen.load(folder, target, "sim", knobs=knobs, simulation=simulation or Simulation(seed=1))


def logits_of(folder, ids, simulation=None, **options):
    with load(folder, simulation, **options) as engine:
        return engine.logits(ids)


@pytest.mark.parametrize("case", cases(CASES, quick=["qwen2-14-over-2"]))
def test_matches_transformers(tiny, case):
    folder, number = tiny(case), list(CASES).index(case)
    ids = random_ids(folder, 41)
    simulation = Simulation(seed=number + 1, xcd_rotation=number, iod_phase=number, uneven_dispatch=number % 2 == 1)
    with load(folder, simulation, rows=1 if case in FAMILIES else 8) as engine:
        result = accuracy(engine.logits(ids), folder, ids)
        reply = engine.generate(ids[:5], max_tokens=4)
    assert result.passed, result
    assert_greedy(folder, ids[:5], reply.token_ids)


@pytest.mark.parametrize(
    ("case", "blocks"), [pytest.param("qwen2-14-over-2", 17, marks=pytest.mark.full), ("mistral-long-window", 24)]
)
def test_attention_split_over_the_blocks_of_an_l2(tiny, case, blocks):
    folder = tiny(case)
    ids = random_ids(folder, 280)
    with load(folder, Simulation(**AWKWARD), blocks=blocks, rows=8) as engine:
        assert "merge=partials" in str(engine._runner.resident.schedule)
        assert accuracy(engine.logits(ids), folder, ids).passed


@pytest.mark.full
def test_more_parts_than_one_batch_of_polls_merges(tmp_path):
    text = (TARGETS / "mi300x.yaml").read_text().replace("per_thread: 512", "per_thread: 64")
    (tmp_path / "few.yaml").write_text(text.replace("shared_by: xcd", "shared_by: device"))
    folder = save_checkpoint(tmp_path, "llama", hidden_size=32, num_hidden_layers=1, num_key_value_heads=1)
    ids = random_ids(folder, 1330)
    with load(folder, target=tmp_path / "few.yaml", blocks=6, rows=8) as engine:
        assert engine._runner.resident.schedule.grid.batch_loads == 4
        logits = engine.logits(ids)
    assert judge(logits[-300:], *(part[-300:] for part in transformers_logits(folder, ids))).passed


@pytest.mark.full
def test_rows_knobs_and_placement_change_no_bit(tiny):
    folder = tiny("llama")
    ids, found = random_ids(folder, 9), []
    for simulation, knobs in [
        (Simulation(), {}),
        (Simulation(**AWKWARD), {"rows": 8, "blocks": 11, "ring_stages": 1, "held_fragments": 3}),
        (Simulation(seed=2, xcd_rotation=1), {"blocks": 3, "copies_in_flight": 1}),
    ]:
        with load(folder, simulation, **knobs) as engine:
            reply = engine.generate(ids, 3, temperature=0.9, top_k=20, top_p=0.8, seed=5)
            found.append((engine.logits(ids).tobytes(), reply))
    assert found[0] == found[1] == found[2]


@pytest.mark.full
def test_the_full_grid(tiny):
    folder = tiny("llama-several-stages")
    ids = random_ids(folder, 3)
    assert accuracy(logits_of(folder, ids, Simulation(full_grid=True, **AWKWARD), blocks=304), folder, ids).passed


@pytest.mark.full
@pytest.mark.parametrize("case", FAMILIES)
def test_the_full_grid_under_every_placement(tiny, case):
    """Each family has every XCD rotation, IOD phase and kind of dispatch. Together they have every placement."""
    folder = tiny(case)
    ids = random_ids(folder, 8)
    expected = logits_of(folder, ids, Simulation(full_grid=True), blocks=304)
    assert accuracy(expected, folder, ids).passed
    for rotation in range(8):
        phase = (rotation // 2 + FAMILIES.index(case)) % 4
        seed = 1 + 4 * rotation + phase
        simulation = Simulation(True, seed, rotation, phase, uneven_dispatch=(rotation + phase) % 2 == 1)
        found = logits_of(folder, ids[:3], simulation, blocks=304)
        np.testing.assert_array_equal(found, expected[:3], str(simulation))


def tickets_drawn(engine):
    resident, counts = engine._runner.resident, np.empty(8, np.int32)
    resident.device.download(resident._at[resident.memory.ranks[0]]["control"] + 128, counts)
    return counts.tolist()


@pytest.mark.parametrize(("rotation", "phase"), [(0, 0), (3, 1), (6, 2), (7, 3)])
def test_blocks_stay_in_their_xcd_and_poll_their_own_iod(tiny, rotation, phase):
    with load(tiny("llama"), Simulation(seed=1, xcd_rotation=rotation, iod_phase=phase), blocks=16) as engine:
        engine.generate([1, 2], 2)
        chip = engine._runner.resident.device.chip
        assert chip.near_polls > 0 and chip.far_polls == 0
        assert tickets_drawn(engine) == [2] * 8


def test_the_address_map_is_followed_across_and_within_pages(tiny, tmp_path):
    text = (TARGETS / "mi300x.yaml").read_text().replace("page_bytes: 2097152", "page_bytes: 65536")
    (tmp_path / "small.yaml").write_text(text.replace("[12, 20,", "[12, 14, 20,").replace("[13, 21,", "[13, 15, 21,"))
    with load(tiny("llama-several-stages"), target=tmp_path / "small.yaml") as engine:
        engine.logits([1, 2])
        resident = engine._runner.resident
        assert resident.schedule.copied_bytes > 2 * 65536
        assert resident.device.chip.near_polls > 0 and resident.device.chip.far_polls == 0


def test_wrong_guesses_cost_only_time(tiny, plant):
    folder = tiny("llama")
    expected = logits_of(folder, [1, 2, 3], blocks=16)
    plant(r"return gcn::xcc_id\(\);", "return 13;")
    plant(r"return near;", "return scramble(block_index());")
    with load(folder, blocks=16) as engine:
        np.testing.assert_array_equal(engine.logits([1, 2, 3]), expected)
        assert engine._runner.resident.device.chip.far_polls > 0
        assert max(tickets_drawn(engine)) == 16


@pytest.mark.parametrize(
    "instruction", ["buffer_load_dword", "buffer_load_dwordx4", "buffer_store_dword", "buffer_store_dwordx4"]
)
def test_dropping_one_sc1_is_caught(tiny, plant, instruction):
    plant(f"{instruction}<kSc1>", f"{instruction}<kSc0>")
    with load(tiny("llama")) as engine, pytest.raises(kogen.DeviceError, match=r"waited for exchange|deadlock"):
        engine.generate([1, 2, 3], 4)


@pytest.mark.parametrize("target", ["mi300x", pytest.param("h200", marks=pytest.mark.full)])
def test_a_kv_cache_that_changes_hands_reads_stale_without_scope(tiny, plant, target):
    folder = tiny("llama")
    ids = random_ids(folder, 6)
    expected = logits_of(folder, ids, target=target)
    swap = "job.unit ^= b.position % 2, job.first_head = 3 * job.unit"
    plant(r"const (AttentionJob<Task, Way::one_turn> job\(b, index, 0\);)", rf"\1 {swap},")
    plant(r"const (AttentionJob<Task, .*Way::either> job\(b, index, 0\);)", rf"\1 {swap};")
    with load(folder, target=target) as engine:
        assert engine._runner.logits(ids).tobytes() != expected.tobytes()
    # The same kernel is right once its cache has device scope, so staleness was its only fault.
    plant(r"(T (?:global_load|load_own)\(const T\* from\) .*)Scope::block", r"\1Scope::device")
    plant(r"(void (?:global_store|store_own)\(T\* to, T x\) .*)Scope::block", r"\1Scope::device")
    np.testing.assert_array_equal(logits_of(folder, ids, target=target), expected)


@pytest.mark.parametrize("fence", ["release", "acquire"])
def test_rows_that_share_pages_need_both_fences(tiny, plant, fence):
    folder, options = (
        tiny("llama"),
        {"rows": 2, "blocks": 16, "simulation": Simulation(**AWKWARD | {"xcd_rotation": 2})},
    )
    ids = random_ids(folder, 8)
    expected = logits_of(folder, ids)
    np.testing.assert_array_equal(logits_of(folder, ids, **options), expected)
    plant(rf"if \(b.warp == 0\) fence_{fence}\(\);", "")
    with load(folder, **options) as engine:
        assert engine._runner.logits(ids).tobytes() != expected.tobytes()


@pytest.mark.parametrize("settings", [{"seed": -1}, {"xcd_rotation": 1.5}, {"iod_phase": True}], ids=str)
def test_a_bad_simulation_is_named(settings):
    with pytest.raises(kogen.RequestError, match=next(iter(settings))):
        Simulation(**settings)
