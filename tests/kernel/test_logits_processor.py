"""Penalties, biases, suppressed tokens and min-p on the device, against transformers' own processors."""

import json

import numpy as np
import pytest
import torch
import transformers
from checkpoints import copy_with, edit_tensors
from combinations import quick_on
from engines import sharded, tireless
from noise import gumbel
from transformers import generation
from wide_vocabulary import VOCABULARY, load, save_model

import kogen

PROMPT, TOKENS = [3, 1499, 3, 0, 750], 24
BANNED = [token for token in range(VOCABULARY) if token % 150]  # It leaves ten, so that tokens repeat.
SETTINGS = [
    {"repetition_penalty": 1.3, "suppress_tokens": BANNED},
    {"repetition_penalty": 0.05},
    {"presence_penalty": 0.4, "frequency_penalty": 0.3, "suppress_tokens": BANNED},
    {"logit_bias": {1499: 4.0, 1: 3.5, 700: -100}, "repetition_penalty": 1.1, "frequency_penalty": 0.5},
    {"temperature": 1.5, "min_p": 0.5},
    {"temperature": 1.5, "min_p": 1.0},
    {"temperature": 2.0, "min_p": 0.6, "top_k": 40, "top_p": 0.9},
    {"temperature": 2.0, "min_p": 0.2, "top_k": 700, "top_p": 0.3, "repetition_penalty": 0.5},
    {"temperature": 2.0, "min_p": 0.4, "top_p": 0.5},
    {"temperature": 1e30, "top_k": 400, "top_p": 0.99, "suppress_tokens": BANNED},
    {"temperature": 0.7, "top_k": 20, "repetition_penalty": 2.0, "suppress_tokens": BANNED},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("vocabulary"))


@pytest.fixture(scope="module")
def engine(folder, device):
    with load(folder, device) as engine:
        yield engine


def choice(logits, tokens, seed, temperature=0.0, **settings):
    """The token after `tokens`: transformers' processors in its order, OpenAI's two penalties, and kogen's noise."""
    ids, scores = torch.tensor([tokens]), torch.from_numpy(logits[None]).double()
    if bias := settings.get("logit_bias"):
        scores = generation.SequenceBiasLogitsProcessor([[[token], float(bias[token])] for token in bias])(ids, scores)
    scores = generation.RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0))(ids, scores)
    counts = torch.bincount(ids[0, len(PROMPT) :], minlength=VOCABULARY)
    scores = scores - counts * settings.get("frequency_penalty", 0) - (counts > 0) * settings.get("presence_penalty", 0)
    scores = generation.SuppressTokensLogitsProcessor(settings.get("suppress_tokens", []))(ids, scores)
    if not temperature:
        return int(scores.argmax())
    scores = generation.TopKLogitsWarper(settings.get("top_k", VOCABULARY))(ids, scores / temperature)
    scores = generation.TopPLogitsWarper(settings.get("top_p", 1.0))(ids, scores)
    scores = generation.MinPLogitsWarper(settings.get("min_p", 0.0))(ids, scores)
    return int((scores.numpy() + gumbel(seed, [len(tokens)], VOCABULARY)).argmax())


def short(settings):
    return "-".join(name if name == "suppress_tokens" else f"{name}={value}" for name, value in settings.items())


@pytest.mark.parametrize("settings", SETTINGS, ids=short)
def test_each_token_is_the_one_that_transformers_processors_give(engine, settings):
    tokens = PROMPT + engine.generate(PROMPT, TOKENS, seed=7, **settings).token_ids
    logits = engine.logits(tokens)
    known = range(len(PROMPT), len(tokens))
    assert tokens[len(PROMPT) :] == [choice(logits[n - 1], tokens[:n], 7, **settings) for n in known]
    for name in settings.keys() - {"temperature", "top_k", "top_p"}:
        others = {key: value for key, value in settings.items() if key != name}
        without = [choice(logits[n - 1], tokens[:n], 7, **others) for n in known]
        assert without != tokens[len(PROMPT) :], f"{name} has no effect here, so this case cannot show a fault in it"


def test_a_request_leaves_nothing_to_the_next(engine):
    before = engine.generate(PROMPT, 8)
    engine.generate(PROMPT, 8, suppress_tokens=before.token_ids, repetition_penalty=9.0)
    assert engine.generate(PROMPT, 8) == before == engine.generate(PROMPT, 8, logit_bias={5: -1})


def test_a_reply_that_gives_way_goes_on_with_its_counts(engine):
    settings = SETTINGS[2]
    whole = engine.generate(PROMPT, 40, **settings).token_ids
    stream = engine.stream(PROMPT, 40, **settings)
    pieces = [next(stream) for _ in range(3)]
    engine.generate([9], 2, repetition_penalty=5.0)
    assert [piece.token_ids[0] for piece in (*pieces, *stream)] == whole


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_neighbours_and_drafts_change_no_reply(engine, folder, device, drafter):
    requests = [
        kogen.Request(PROMPT, 14, seed=7, **settings) for settings in [{}, *SETTINGS[:4], SETTINGS[7], SETTINGS[10]]
    ]
    alone = [engine.generate_batch([request])[0] for request in requests]
    drafts = {"speculate": "lookup", "draft_tokens": 3} if drafter == "lookup" else {"draft": folder}
    with load(folder, device, batch=2, **drafts) as batched:
        together = tireless(batched).generate_batch(requests)
    assert together == alone
    penalised = together[1:5]
    assert sum(reply.accepted for reply in penalised) > 0
    if drafter == "model":  # Its own draft model is always right, if that is penalised alike.
        assert all(reply.acceptance == 1 for reply in penalised)
    else:
        assert any(reply.accepted < reply.drafted for reply in penalised)


@quick_on("mi300x")
def test_ranks_process_their_own_logits(folder, machine):
    with kogen.load(folder, **sharded(machine, 2)) as ranks:
        for settings in (SETTINGS[0], SETTINGS[3], SETTINGS[7]):
            tokens = PROMPT + ranks.generate(PROMPT, 12, seed=7, **settings).token_ids
            logits = ranks.logits(tokens)
            expected = [choice(logits[n - 1], tokens[:n], 7, **settings) for n in range(len(PROMPT), len(tokens))]
            assert tokens[len(PROMPT) :] == expected


def test_suppression_hides_no_logit_that_is_not_finite(folder, device, tmp_path):
    damaged = edit_tensors(
        copy_with(folder, tmp_path / "nan"), lambda tensors: tensors["lm_head.weight"][7].fill_(np.nan)
    )
    with load(damaged, device) as engine, pytest.raises(kogen.DeviceError, match="not finite"):
        engine.generate(PROMPT, 2, suppress_tokens=[7])


def with_settings(folder, target, **settings):
    (copy_with(folder, target) / "generation_config.json").write_text(json.dumps(settings))
    return target


def transformers_reply(folder, logits):
    """That of `generate`, as it reads the checkpoint's settings. It gets the kernel's logits, so no tie matters."""

    def replace_logits(module, arguments, output):
        output.logits[0, -1] = torch.from_numpy(logits[output.past_key_values.get_seq_length() - 1])

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.register_forward_hook(replace_logits)
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def plain(engine):
    return engine.generate(PROMPT, 8)


CHECKPOINTS = {
    "repetition_penalty": lambda plain: {"repetition_penalty": 1.3, "suppress_tokens": BANNED},
    "suppress_tokens": lambda plain: {"suppress_tokens": [plain[2], VOCABULARY + 5]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:1]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[1:2]]},
    "sequence_bias": lambda plain: {"sequence_bias": [[[9], 6.0]]},
    "min_new_tokens": lambda plain: {"eos_token_id": plain[2], "min_new_tokens": 3},
    "min_new_tokens_met": lambda plain: {"eos_token_id": plain[2], "min_new_tokens": 2},
    "min_length": lambda plain: {"eos_token_id": plain[2], "min_length": len(PROMPT) + 3},
}


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_greedy_tokens_follow_the_checkpoints_settings(plain, folder, device, tmp_path, case):
    changed = with_settings(folder, tmp_path / "model", **CHECKPOINTS[case](plain.token_ids))
    with load(changed, device) as own:
        reply = own.generate(PROMPT, 8).token_ids
        assert reply == transformers_reply(changed, own.logits(PROMPT + reply)) != plain.token_ids


def test_a_request_overrides_the_checkpoint_and_python_stays_greedy(plain, folder, device, tmp_path):
    settings = {"repetition_penalty": 0.1, "suppress_tokens": plain.token_ids, "min_p": 1.0}
    changed = with_settings(folder, tmp_path / "model", do_sample=True, temperature=0.9, top_k=50, **settings)
    with load(changed, device) as own:
        assert own.sampling_defaults == {"temperature": 0.9, "top_k": 50}
        assert own.generate(PROMPT, 8, repetition_penalty=1, suppress_tokens=[], min_p=0) == plain
        assert own.generate(PROMPT, 8, 5.0) == own.generate(PROMPT, 8) != plain
    with load(changed, device, generation_config=False) as own:
        assert own.generate(PROMPT, 8) == plain and own.sampling_defaults == {}
