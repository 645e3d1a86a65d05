"""Drafters of a whole block at the edges of pages and contexts, in batches, and beside other kinds of model."""

import functools
import json

import pytest
from checkpoints import copy_with, random_ids, save_checkpoint
from combinations import on_devices, on_machines
from drafters import DRAFTERS, HOT, TARGET, TYPES, WINDOW, block, record_rounds, round_accuracies, zlab
from engines import SAMPLINGS, sharded, without_drafts
from grammars import add_tokenizer

import kogen
from kogen.bench.accuracy import judge

pytestmark = pytest.mark.usefixtures("few_blocks")
# One warp's tile has the queries of one token here, and each KV head is cached twice.
WIDE = {**WINDOW, "num_attention_heads": 10, "num_key_value_heads": 1, "head_dim": 20, "sliding_window": 290}
OWN = {
    "wide": lambda *at: zlab(*at, WIDE, top={"block_size": 16, "is_causal": False}),
    "causal": lambda *at: zlab(*at, top={"is_causal": True}),
    "near": lambda *at: zlab(*at, {**WINDOW, "sliding_window": 3}, top={"is_causal": False}),
    "markov-masks": lambda *at: block(*at, "dspark", markov_rank=72, sample_from_anchor=False),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("target"), **TARGET)


@pytest.fixture(scope="module")
def made(target, tmp_path_factory):
    return functools.cache(lambda name: (DRAFTERS | OWN)[name](tmp_path_factory.mktemp(name), target))


def load(drafter, **options):
    return kogen.load(drafter.target, draft=drafter.folder, **{"fixed_drafts": True, "prefill": False, **options})


def assert_makers_logits(engine, drafter, *lengths):
    results = round_accuracies(record_rounds(engine, drafter.target, *lengths), drafter.logits)
    assert all(result.passed for result in results), results


def test_a_block_shrinks_at_the_end_of_the_context(made, device, monkeypatch):
    drafter = made("dflash-zlab")
    with load(drafter, device=device, context=32) as engine:
        rounds = record_rounds(engine, drafter.target, length=20, tokens=12, margin=2)
    assert 32 - len(rounds[-1].known) < 7
    for one in rounds:
        monkeypatch.setattr(drafter.module, "block_size", min(8, 33 - len(one.known)))
        assert judge(one.logits, *(drafter.logits(one.known, one.drafts, dtype) for dtype in TYPES)).passed


@pytest.mark.full
def test_a_block_may_be_shorter_than_in_training(made, device, monkeypatch):
    drafter = made("dflash-zlab-16")
    monkeypatch.setattr(drafter.module, "block_size", 4)
    with load(drafter, device=device, draft_tokens=3) as engine:
        assert_makers_logits(engine, drafter)


@on_devices(["name"], by_turns=[("causal",), ("near",), ("markov-masks",)])
def test_rarer_settings_have_the_makers_logits(made, name, device):
    with load(made(name), device=device) as engine:
        assert_makers_logits(engine, made(name))


@on_machines(["name", "length"], [("dflash-zlab-16", 245), ("wide", 500)])
def test_a_block_crosses_a_page_while_several_blocks_share_its_context(made, machine, name, length):
    knobs = {"blocks": 8} if machine["device"] == "sim" else {}
    with load(made(name), **machine, prefill=True, knobs=knobs) as engine:
        assert_makers_logits(engine, made(name), length)


@on_machines(["name", "tp", "stream"], [("dflash", 1, "direct"), ("dspark", 2, None)])
def test_requests_that_share_the_rows_get_their_own_replies_and_drafts(made, machine, name, tp, stream):
    """Two blocks of 7 fit in the rows, so each request drafts as it does alone."""
    options = sharded(machine, tp) if tp > 1 else {**machine, "knobs": {"stream": stream}}
    prompts = [random_ids(made(name).target, length, length) for length in (1, 2, 45)]
    with load(made(name), batch=2, **options) as engine:
        together = engine.generate_batch(prompts[:2], max_tokens=24, **HOT)
        for prompt, reply in zip(prompts, together, strict=False):
            engine._runner.forget()
            alone = engine.generate(prompt, 24, **HOT)
            assert alone.token_ids == reply.token_ids and abs(alone.accepted - reply.accepted) <= 2 < reply.accepted
        for sampling in (*SAMPLINGS, {**HOT, "frequency_penalty": 0.5, "logprobs": 2}):
            replies = engine.generate_batch(prompts, max_tokens=10, **sampling)
            assert replies == [without_drafts(engine, prompt, 10, **sampling) for prompt in prompts]


@on_machines(["name", "tp"], [("dflash-zlab", 1), ("dspark", 2)])
def test_the_context_catches_up_with_a_cached_prefix(made, machine, name, tp):
    """The plain kernel has read the prompt, so several passes store the context alone."""
    drafter = made(name)
    with load(drafter, **(sharded(machine, tp) if tp > 1 else machine)) as engine:
        without_drafts(engine, random_ids(drafter.target, 50, seed=50), 1)
        assert_makers_logits(engine, drafter, 50)
        assert engine._runner.launches.reused == 49


@pytest.mark.full
def test_forced_tokens_come_before_a_blocks_drafts(made, device, tmp_path):
    folder = add_tokenizer(copy_with(made("dspark").target, tmp_path / "target"))
    asked = {"max_tokens": 30, "regex": "([A-C]{3}-XYZW){2}", **HOT}
    with kogen.load(folder, draft=made("dspark").folder, device=device, fixed_drafts=True, prefill=False) as engine:
        reply = engine.generate([5, 9, 100], **asked)
        assert reply == without_drafts(engine, [5, 9, 100], **asked) and len(reply.text) == 16 and reply.accepted >= 6


@pytest.mark.full
@pytest.mark.parametrize(("name", "weights"), [("qwen3.5", None), ("qwen3-moe", "fp8")])
def test_a_model_with_a_recurrent_state_or_quantised_experts_keeps_its_replies(tiny, device, tmp_path, name, weights):
    sizes = json.loads((tiny(name) / "config.json").read_text())
    own = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 1, "block_size": 4}
    own |= {"intermediate_size": 40, "num_attention_heads": 2, "head_dim": 16, "mask_token_id": 1}
    own |= {"target_layer_ids": [0, 1], "hidden_size": sizes["hidden_size"], "vocab_size": sizes["vocab_size"]}
    (settings := tmp_path / "config.json").write_text(json.dumps(own))
    prompt = random_ids(tiny(name), 20)
    with kogen.load(tiny(name), draft=settings, device=device, weights=weights, fixed_drafts=True) as engine:
        reply = engine.generate(prompt, 24, **HOT)
        assert reply == without_drafts(engine, prompt, 24, **HOT) and 0 < reply.accepted < reply.drafted
