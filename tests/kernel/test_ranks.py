"""Tensor parallelism. In the simulator each rank has a GPU of its own unless it is shared; a card shares its own."""

import json
from contextlib import closing

import numpy as np
import pytest
from architectures import cohere, olmo2
from builds import invoke
from checkpoints import CASES, EXAMPLES, accuracy, assert_greedy, random_ids, routed_accuracy, save_checkpoint
from combinations import MACHINES, on_machines, quick_on
from engines import sharded
from laneformers import save_laneformer
from runners import open_runner

import kogen
from kogen.bench.accuracy import relative_error
from kogen.bench.together import run_together
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.engine.jobs import Job
from kogen.profile.recording import record
from kogen.render.abi import Phase
from kogen.runtime.launcher import Sampling
from kogen.target.loading import load_target

MODEL = "qwen2-two-classes"
FILTERS = [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 200, "top_p": 0.9}]


@pytest.fixture(scope="module")
def engine(tiny, machine):
    with kogen.load(tiny(MODEL), context=20_000, **sharded(machine, 4)) as engine:
        yield engine


@on_machines(
    ["case", "tp"],
    by_turns=[(case, tp) for case in CASES for tp in (2, 4, 8)],
    quick=[(machine, *split) for split in (("qwen2-14-over-2", 8), ("llama-tied-fp16", 2)) for machine in MACHINES],
)
def test_logits_match_transformers(tiny, machine, case, tp):
    ids = random_ids(tiny(case), 10)
    with kogen.load(tiny(case), **sharded(machine, tp)) as engine:
        result = accuracy(engine.logits(ids), tiny(case), ids)
    assert result.passed, result


@quick_on("mi300x")
def test_a_reply_is_one_launch_with_transformers_tokens(engine, tiny):
    prompt, before = random_ids(tiny(MODEL), 5), engine._runner.memory.launches
    assert_greedy(tiny(MODEL), prompt, engine.generate(prompt, 8).token_ids)
    assert engine._runner.memory.launches == before + 1


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@quick_on("mi300x")
def test_sampling_finds_the_token_that_one_rank_would(engine, tiny, filters):
    """The noise is keyed on the token's id, and these logits differ too little to change a draw."""
    with kogen.load(tiny(MODEL), device="sim") as alone:
        assert engine.generate([1], 6, 1.5, seed=3, **filters) == alone.generate([1], 6, 1.5, seed=3, **filters)


def test_a_cancel_ends_every_rank(engine):
    stream = engine.stream([1, 2], 19_000)
    first = next(stream).token_ids
    stream.close()
    assert not engine._runner.memory.busy()
    assert engine.generate([1, 2], 3).token_ids[:1] == first


@quick_on("h200")
def test_one_gpu_for_all_ranks_changes_no_bit(engine, tiny, machine):
    if len(engine._runner.memory.devices) == 1:
        pytest.skip("needs 4 GPUs")
    ids = random_ids(tiny(MODEL), 6)
    with kogen.load(tiny(MODEL), **{**sharded(machine, 4), "shared_gpu": True}) as shared:
        assert len(shared._runner.memory.devices) == 1
        np.testing.assert_array_equal(shared.logits(ids), engine.logits(ids))


@pytest.mark.parametrize("drafter", ["draft", pytest.param("speculate", marks=pytest.mark.full)])
@quick_on("mi300x")
@pytest.mark.full_on_cpu
def test_batches_drafts_and_prefill_keep_working(tiny, machine, drafter):
    folder, options = tiny(MODEL), {**sharded(machine, 2), "context": 64, "prefill": True}
    options["fixed_drafts"] = drafter == "draft"  # Or lookup would stand in for it, since the prompt repeats.
    requests = [kogen.Request(random_ids(folder, 9) * 2, 6), kogen.Request([3], 5, 1.0, top_k=9, seed=1)]
    with kogen.load(folder, batch=2, **{drafter: folder if drafter == "draft" else "lookup"}, **options) as engine:
        replies = engine.generate_batch(requests)
        assert_greedy(folder, requests[0].prompt, replies[0].token_ids)
        assert drafter != "draft" or replies[0].accepted == replies[0].drafted > 0
        engine._runner.launches.drafting = None
        engine._runner.forget()
        assert replies == [engine.generate(**vars(request)) for request in requests]


def test_a_rank_that_starts_too_late_is_named_and_the_engine_lives_on(tiny, monkeypatch):
    with kogen.load(tiny(MODEL), device="sim", tp=4, knobs={"blocks": 3}) as engine:
        resident, expected = engine._runner.resident, engine.generate([1], 2)
        resident.timeout_s, kernels = 0.5, resident._kernels

        class Late:
            def launch(self, *given, **options):
                engine._runner.memory.wait(60)
                kernels[3].launch(*given, **options)

        with monkeypatch.context() as patch:
            patch.setattr(resident, "_kernels", [*kernels[:3], Late()])
            with pytest.raises(kogen.DeviceError, match=r"link o_proj in layer 0 .* 0; nothing came from rank 3\."):
                engine.generate([2], 2)
        assert not engine._runner.memory.busy()
        assert engine.generate([1], 2) == expected


FAULTS = {
    "a store at device scope": ("h200", r"&word, sizeof word, Scope::system", "&word, sizeof word, Scope::device"),
    "a poll without sc0": ("mi300x", r"buffer_load_dword<kSc0 \| kSc1>", "buffer_load_dword<kSc1>"),
}


@pytest.mark.full
@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulator_sees_a_narrow_scope(tiny, plant, fault):
    target, *change = FAULTS[fault]
    plant(*change)
    with (
        kogen.load(tiny(MODEL), target, "sim", tp=2) as engine,
        pytest.raises(kogen.DeviceError, match="not at system"),
    ):
        engine.generate([1], 1)


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("case", ["qwen3-moe", "deepseek-v4"])
def test_a_hundred_replies_of_ranks_with_experts_have_equal_bits(tiny, gpu, case):
    prompt, results = random_ids(tiny(case), 8), set()
    with kogen.load(tiny(case), prefill=False, **sharded({"device": gpu}, 4)) as engine:
        assert routed_accuracy(engine, tiny(case), prompt).passed
        for _ in range(100):
            engine._runner.forget()
            reply = engine.generate(prompt, max_tokens=24, min_tokens=24).token_ids
            results.add((tuple(reply), engine.logits([*prompt, *reply]).tobytes()))
    assert len(results) == 1


@pytest.mark.full
def test_products_that_are_sharded_and_gathered(tiny, machine, monkeypatch):
    monkeypatch.setattr("kogen.schedule.passes.sharding._GATHERING_EXCHANGES", -1000)
    folder = tiny("deepseek-v3")
    ids = random_ids(folder, 10)
    with kogen.load(folder, **sharded(machine, 2)) as engine:
        assert accuracy(engine.logits(ids), folder, ids).passed
    assert "place(" in str(render(BuildSpec.of(folder, target="h200", tp=2)).schedule)


@pytest.mark.full
@pytest.mark.parametrize("arch", [cohere, olmo2, EXAMPLES / "gpt2.py"], ids=["cohere", "olmo2", "gpt2"])
def test_other_architectures(tmp_path, machine, arch):
    sizes = {"hidden_size": 72} if callable(arch) else {"n_embd": 60, "n_head": 6, "n_layer": 2, "n_positions": 45}
    folder = save_checkpoint(tmp_path, arch.__name__ if callable(arch) else "gpt2", **sizes)
    ids = random_ids(folder, 10)
    with kogen.load(folder, arch=arch, **sharded(machine, 4)) as engine:
        assert accuracy(engine.logits(ids), folder, ids).passed


def test_random_weights_are_the_same_model_on_any_ranks_and_verify_reads_them_back(tiny, tmp_path):
    config, ids = tmp_path / "config.json", [1, 2, 3]
    config.write_bytes((tiny(MODEL) / "config.json").read_bytes())
    with kogen.load(config, device="sim") as one, kogen.load(config, device="sim", tp=4, knobs={"blocks": 3}) as four:
        assert relative_error(four.logits(ids), one.logits(ids)) < 2**-7
    options = ("--tp", 4, "--set", "blocks=3", "--tokens", 16, "--device", "sim", "--json")
    figures = json.loads(invoke("verify", config, *options).stdout)
    assert figures["passed"] and figures["reference"] == "NumPy meaning"


def test_an_emulated_rank_runs_alone(tiny, machine):
    _, runner, _ = open_runner(tiny(MODEL), tp=4, emulated_link_us=3, **machine)
    with closing(runner):
        assert len(runner.memory.ranks) == 1
        for sampling in (Sampling(), Sampling(1.0, top_k=5)):
            run_together(runner, [job := Job([1], 5, sampling, end_tokens=())])
            tokens = job.tokens[1:]
            assert len(tokens) == 4 and max(tokens) < runner.resident.schedule.own_logits


@pytest.mark.parametrize(("delay", "waits"), [(0, True), pytest.param(2, False, marks=pytest.mark.full)])
def test_an_emulated_link_holds_up_a_sum_unless_it_is_delayed(tmp_path, delay, waits):
    """On the simulator's cycle count, which moves a step each time that a thread reads it.

    A message takes 5 us, of which 3 go on sending its 96 words to 7 peers.
    """
    folder, card = save_laneformer(tmp_path, broadcast_delay=delay), load_target("h200")
    slow = card.model_copy(update={"link": card.link.model_copy(update={"bytes_per_s": 7 * 4 * 96 / 3e-6})})
    _, runner, _ = open_runner(folder, slow, "sim", tp=8, emulated_link_us=2, knobs={"blocks": 1}, profile=True)
    with closing(runner):
        timeline = record(runner, 2, 1, Sampling())
    spans = timeline.spans[(timeline.spans["region"] == 4) & (timeline.spans["phase"] == Phase.WAIT)]
    longest = max(span["end"] - span["start"] for span in spans if "sum" in timeline.task_name(4, span["task"]))
    assert (3 < longest < 7) if waits else longest < 1
