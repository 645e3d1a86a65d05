"""Prefill of experts, sinks and quantised weights. The references follow its choices of experts."""

from __future__ import annotations

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from architectures import hashed
from builds import invoke, with_fault
from caches import assert_same_cache
from checkpoints import ODD, copy_with, edit_tensors, random_ids, save_checkpoint
from combinations import NEWER, SIMULATED, cases, on_devices, with_ranks
from engines import sharded
from prefill_harness import assert_cuts_change_no_bit, load
from quantised_checkpoints import QUANTISED_CASES
from runners import open_runner

import kogen
import kogen.dsl as kg
from kogen.bench.accuracy import judge, transformers_reference
from kogen.bench.trace import trace
from kogen.bench.verify import verify
from kogen.compiler import pipeline
from kogen.engine import prefills
from kogen.errors import ScheduleError
from kogen.ir.formula import Site
from kogen.models.decoder import Variant, decoder, gated_mlp, mlp_modules
from kogen.ops.experts.choices import TopKTerm
from kogen.runtime.packing import placements

CHUNK, PROMPT, FOLLOWING = 24, 31, 6
ROUTER = "model.layers.0.block_sparse_moe.gate.weight"


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(prefills, "DEFAULT_CHUNK", CHUNK)


def prefilling(model, device, tp=1, **options):
    machine = {"device": device, "simulation": kogen.Simulation(seed=1)}
    return kogen.load(model, context=320, prefill=True, **(sharded(machine, tp) if tp > 1 else machine), **options)


def judged(engine, folder, prompt=PROMPT):
    """The accuracy of the logits after a prefilled prompt, and how many choices were neither right nor near-ties."""
    ids = random_ids(folder, prompt + FOLLOWING)
    traced = trace(engine._model.graph, engine._runner, ids, prefilled=prompt)
    reference = transformers_reference(folder, ids, traced.taken)
    assert all((taken.numbers >= 0).all() for taken in traced.taken[:-1])  # Prefill skips only the last layer's.
    return judge(traced.logits, reference.fp32[prompt:], reference.bf16[prompt:]), reference.agreement.unexplained


def assert_matches(engine, folder, prompt=PROMPT):
    accuracy, unexplained = judged(engine, folder, prompt)
    assert accuracy.passed and not unexplained, (accuracy, unexplained)


@on_devices(["case", "tp"], by_turns=[("mixtral", 2), ("qwen3-moe", 2), ("granitemoe", 1), ("gpt-oss", 1)])
def test_families_match_transformers_over_several_chunks(tiny, device, case, tp):
    """test_families.py has each of them with both vendors, in one chunk."""
    with prefilling(tiny(case), device, tp) as engine:
        assert_matches(engine, tiny(case))


@on_devices(
    ["case", "tp"],
    by_turns=with_ranks(case for case, (sizes, *_) in QUANTISED_CASES.items() if sizes.get("num_hidden_layers") != 1),
    quick=[("h200", "mxfp4", 1), ("gpu", "mxfp4", 1)],
)
def test_quantised_weights_match_their_dequantised_twins(tiny_quantised, device, case, tp):
    folder, twin = tiny_quantised(case)
    with prefilling(folder, device, tp) as engine:
        assert "encoding=" in str(engine._runner.launches.kernels.prefills[0].prefill)
        assert_matches(engine, twin)


@on_devices(
    ["case", "tp"], [("awq-64", 1), ("w4a16-zero-points-32", 1)], by_turns=with_ranks(["awq", "gptq-act-order"])
)
def test_int4_weights_match_their_dequantised_twins(int4, device, case, tp):
    folder, twin = int4(case)
    with prefilling(folder, device, tp) as engine:
        assert "encoding=int4" in str(engine._runner.launches.kernels.prefills[0].prefill)
        assert_matches(engine, twin)


def test_fp8_experts_on_two_ranks_of_the_mi300x_source(tiny_quantised):
    folder, twin = tiny_quantised("fp8-blocks")
    with prefilling(folder, "sim", 2, target="mi300x") as engine:
        assert_matches(engine, twin, prompt=17)


@pytest.mark.full
@pytest.mark.parametrize("target", NEWER)
def test_quantised_experts_on_the_cards_with_their_own_conversions(tiny_quantised, target):
    folder, twin = tiny_quantised("fp8-with-fp4-experts")
    with prefilling(folder, "sim", target=target, knobs={"blocks": 3}) as engine:
        assert_matches(engine, twin, prompt=17)


def glm4_moe(tokens, w, config):
    """Sigmoid scores, a bias that only steers the choice, groups, and a shared expert."""
    c = config

    def mlp(h, layer, _):
        def expert(module):
            return gated_mlp(h, mlp_modules(module), c.moe_intermediate_size, "silu")

        scores = kg.sigmoid(kg.linear(h, layer.mlp.gate.weight, c.n_routed_experts))
        steered = scores + layer.mlp.gate.e_score_correction_bias
        allowed = kg.top_groups(steered, c.n_group, c.topk_group, best=2)
        chosen = kg.top_k(kg.where(allowed, steered, -1e30), c.num_experts_per_tok)
        weights = scores / kg.row_sum(scores * chosen) * c.routed_scaling_factor
        return kg.experts(lambda e: expert(layer.mlp.experts[e]), chosen, weights) + expert(layer.mlp.shared_experts)

    return decoder(tokens, w, config, config.parse(kg.DecoderSettings), Variant(mlp=mlp))


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    def steer(tensors):
        for name in (name for name in tensors if name.endswith("correction_bias")):
            tensors[name] = 0.2 * torch.randn(12, generator=torch.Generator().manual_seed(1))

    sizes = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "head_dim": 12}
    sizes |= {"moe_intermediate_size": 33, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5}
    folder = save_checkpoint(tmp_path_factory.mktemp("grouped"), "glm4_moe", **ODD, **sizes, partial_rotary_factor=1.0)
    return edit_tensors(folder, steer)


@pytest.mark.parametrize("tp", cases((1, 2), (1,)))
def test_verify_checks_groups_a_bias_and_a_shared_expert(grouped, device, tp):
    with prefilling(grouped, device, tp, arch=glm4_moe) as engine:
        verdict = verify(engine._model, engine._runner, 20)
    assert verdict.passed and verdict.reference == "transformers", verdict
    assert (
        verdict.prefill.passed and verdict.prefill_choices.choices == 2 * 2 * 20
    )  # Groups and experts, in two layers.


@on_devices(["tp"], by_turns=[(1,), (2,)])
def test_hashed_routing_has_its_numpy_meaning(tmp_path, device, tp):
    (tmp_path / "config.json").write_text("{}")
    with prefilling(tmp_path / "config.json", device, tp, arch=hashed) as engine:
        verdict = verify(engine._model, engine._runner, 2 * PROMPT)
    assert verdict.passed and verdict.prefill.passed, verdict


@on_devices(["weights"], by_turns=[((),), (("--weights", "fp8"),)])
def test_the_verify_command(tiny, device, weights):
    result = invoke("verify", tiny("gpt-oss"), "--prefill", "--tokens", 16, "--device", device, "--json", *weights)
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["passed"] and report["prefill"]["error"] > 0
    assert report["reference"] == ("NumPy meaning" if weights else "transformers")


@pytest.mark.full
@pytest.mark.parametrize(("experts", "chosen"), [(1, 1), (2, 2), (3, 2), (65, 16)])
def test_experts_with_more_picks_than_a_tile(tmp_path, device, monkeypatch, experts, chosen):
    monkeypatch.setattr(prefills, "DEFAULT_CHUNK", 300)
    folder = save_checkpoint(tmp_path, "mixtral", hidden_size=32, num_local_experts=experts, num_experts_per_tok=chosen)
    with prefilling(folder, device) as engine:
        for prompt in (1, 127, 128, 129, 257) if experts == 2 else (257,):
            assert_matches(engine, folder, prompt)


@on_devices(
    ["size"],
    [(size,) for size in (31, 32, 33, 64, 65, 127, 128, 129, 257)],
    machines=SIMULATED,
    also=[("gpu", size) for size in (31, 64, 129, 257)],
)
def test_experts_at_the_edge_of_an_mma_tile_a_step_and_a_strip(tmp_path, device, size):
    sizes = {"hidden_size": size, "intermediate_size": size, "head_dim": 8, "num_local_experts": 3}
    folder = save_checkpoint(tmp_path, "mixtral", **sizes)
    with prefilling(folder, device) as engine:
        assert_matches(engine, folder, prompt=18)


@pytest.mark.full
def test_cuts_change_no_bit(tiny_quantised, device):
    folder, _ = tiny_quantised("mxfp4")
    with load(folder, device) as harness:
        assert_cuts_change_no_bit(harness, random_ids(folder, 70), (1, 34, 63))


@pytest.mark.full
def test_slots_are_prefilled_alike(tiny, device):
    folder = tiny("gpt-oss")
    prompts = [random_ids(folder, length, length) for length in (30, 19)]
    with prefilling(folder, device, batch=2) as batched, prefilling(folder, device) as single:
        replies = batched.generate_batch(prompts, 3)
        assert replies == [single.generate(prompt, 3) for prompt in prompts]
        assert_same_cache(batched, single, prompts[-1] + replies[-1].token_ids[:-1])


@pytest.mark.full
def test_only_the_picked_experts_count(tiny, device):
    """The others' weights are NaN in the second pass."""
    folder = tiny("qwen3-moe")
    ids = random_ids(folder, 5)
    with load(folder, device) as harness:
        with harness.prefiller.recording() as record:
            harness.read(ids)
        before, rank = harness.cache(), harness.runner.memory.ranks[0]
        picked = {int(e) for (_, value), (found,) in record.items() if value.name == "route" for e in found.flat}
        spoilt = 0
        for placed in placements(harness.plan.schedule):
            if (weight := placed.weights[0]).experts and weight.expert not in picked:
                harness.device.upload(rank.weights.address + placed.offset, np.full(placed.size, 0xFF, np.uint8))
                spoilt += 1
        harness.forget()
        harness.read(ids)
        np.testing.assert_array_equal(harness.cache(), before)
    assert spoilt >= 2 * 2 * (70 - len(ids) * 4)


@pytest.mark.parametrize("rows", cases(("one", "all"), ("one",)))
def test_a_nan_router_score_is_an_error(tiny, tmp_path, device, rows):
    def spoil(tensors):
        tensors[ROUTER][3 if rows == "one" else ...] = float("nan")

    folder = edit_tensors(copy_with(tiny("mixtral"), tmp_path / "nan"), spoil)
    with prefilling(folder, device) as engine:
        prefiller = engine._runner.launches.kernels.prefills[0]
        with prefiller.recording() as record, pytest.raises(kogen.KogenError, match="not finite"):
            engine.generate(random_ids(folder, 20), 1)
    (picks,) = (np.concatenate(found, 1)[0] for (_, value), found in record.items() if value.name == "route")
    assert len(picks) >= 19 and ((picks[:, 0] >= 0) & (picks[:, 0] < picks[:, 1]) & (picks[:, 1] < 5)).all()


def test_an_unknown_operator_leaves_prompts_to_the_decode_kernel(tiny, monkeypatch, caplog):
    monkeypatch.setattr(prefills, "pays_on", lambda card: True)
    monkeypatch.setattr(TopKTerm, "sites", [Site.HEAD])
    folder, refusal = tiny("mixtral"), "prefill does not take the operator `top_k`, in route of layer"
    with pytest.raises(ScheduleError, match=refusal):
        prefilling(folder, "sim")
    with kogen.load(folder, device="sim", context=320) as engine:
        assert refusal in caplog.text and not engine._runner.launches.kernels.prefills
        prompt = random_ids(folder, 18)
        assert engine.generate(prompt, 1).token_ids == [engine.logits(prompt)[-1].argmax()]


FAULTS = {
    "no sinks": (r"add_sink\(Task::sink\(b, head\(lane_row\(n\)\)\)", "add_sink(-INFINITE"),
    "another choice's weight": (r"\[pick % kChosen\]", "[0]"),
    "one expert's bias": (r"experts\[choice\] \* pitch", "0"),
    "another token's operand": (r"u32\(pick\) / kChosen", "0"),
    "a row with its token's swizzle": (r"\[word \^ row % 8\]", "[word ^ token % 8]"),
    "a scale of another fragment": (r"from.scale, fragment \+ n", "from.scale, n"),
    "no barrier in the sort": (r"(totals\[b.warp\] = scan.total;\s+)sync_block\(\);", r"\1"),
}
PORTABLE_FAULTS = {
    "no sinks without wgmma": (r"add_sink\(Task::sink\(b, head\)", "add_sink(-INFINITE"),
    "another token's copy": (r"own : own / T::kChosen", "own : 0"),
    "rows that are not swapped back": (r" \^ swizzle\(kLaneRows \* group_of\(b.lane\)\)", ""),
}
FAULTS |= PORTABLE_FAULTS


def plant_in_prefill(monkeypatch, pattern, replacement):
    render = pipeline.render_prefill
    monkeypatch.setattr(pipeline, "render_prefill", lambda *given: with_fault(render(*given), pattern, replacement))


@pytest.mark.full
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_accuracy_rule(tiny_quantised, monkeypatch, fault):
    folder, twin = tiny_quantised("mxfp4")
    plant_in_prefill(monkeypatch, *FAULTS[fault])
    with prefilling(folder, "sim", target="a100" if fault in PORTABLE_FAULTS else "h200") as engine:
        assert not judged(engine, twin)[0].passed


@pytest.mark.full
def test_verify_names_a_wrong_choice_of_prefill(tiny, monkeypatch):
    """The references follow it, so the logits alone would pass."""
    plant_in_prefill(monkeypatch, r"router.top_k<2>\(", "router.top_k<2>(-1.0f * ")
    model, runner, _ = open_runner(tiny("mixtral"), device="sim", prefill=True)
    with closing(runner):
        verdict = verify(model, runner, 20)
    assert verdict.accuracy.passed and not verdict.passed and verdict.prefill_choices.unexplained
    assert (verdict.first_difference.region, verdict.first_difference.task) == ("prefill's layer 0", "route")
