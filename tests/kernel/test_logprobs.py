"""Log-probabilities from the kernel, against torch's log_softmax; also min_tokens and stop_token_ids."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoints import copy_with, edit_tensors, random_ids
from combinations import quick_on
from engines import sharded, tireless
from wide_vocabulary import VOCABULARY, load, save_model

import kogen
from kogen.bench.accuracy import judge, transformers_logits
from kogen.engine.jobs import Job
from kogen.engine.reuse import CacheScope, PlainTurn
from kogen.runtime.launcher import Sampling

PROMPT = [3, 1499, 3, 0, 750, 3, 1499]
ALL = {"logprobs": 20, "prompt_logprobs": 3}
FEW_TOKENS = {"suppress_tokens": [token for token in range(VOCABULARY) if token % 500]}  # So that lookup finds drafts.
SETTINGS = {
    "greedy": {},
    "filters": {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 1},
    "processed": {"temperature": 0.7, "repetition_penalty": 1.5, "logit_bias": {500: 1.0}, "seed": 2, **FEW_TOKENS},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("vocabulary"))


@pytest.fixture(scope="module")
def engine(folder, device):
    with load(folder, device) as engine:
        yield engine


def log_softmax(logits):
    return torch.as_tensor(logits).double().log_softmax(-1).numpy()


def assert_raw(engine, prompt, reply, logprobs=20, prompt_logprobs=3):
    """Every entry is that of the logits that the same engine gives, with equals in the order of their ids."""
    tokens = prompt + reply.token_ids
    logits = engine.logits(tokens[:-1])
    (first, *entries), expected = reply.prompt_logprobs + reply.logprobs, log_softmax(logits)
    assert [entry.token_id for entry in (first, *entries)] == tokens and (first.logprob, first.top) == (None, ())
    for position, entry in enumerate(entries):
        count = prompt_logprobs if position + 1 < len(prompt) else logprobs
        ids = np.argsort(-logits[position], kind="stable")[:count].tolist()
        assert [other.token_id for other in entry.top] == ids
        found = [one.logprob for one in (entry, *entry.top)]
        assert found == pytest.approx(expected[position, [entry.token_id, *ids]], abs=1e-5)


def without_logprobs(reply):
    return replace(reply, logprobs=None, prompt_logprobs=None)


@pytest.mark.parametrize("case", SETTINGS)
def test_they_are_of_the_raw_logits_and_change_no_reply(engine, case):
    reply = engine.generate(PROMPT, 6, **SETTINGS[case], **ALL)
    assert without_logprobs(reply) == engine.generate(PROMPT, 6, **SETTINGS[case])
    assert_raw(engine, PROMPT, reply)


def test_they_meet_the_accuracy_rule_against_transformers(engine, folder):
    ids = random_ids(folder, 12)
    entries = engine.generate(ids, 0, prompt_logprobs=20).prompt_logprobs[1:]
    columns = np.array([[one.token_id for one in (entry, *entry.top)] for entry in entries])
    found = np.array([[one.logprob for one in (entry, *entry.top)] for entry in entries])
    fp32, bf16 = (np.take_along_axis(log_softmax(own), columns, 1) for own in transformers_logits(folder, ids[:-1]))
    assert judge(found, fp32, bf16).passed and not judge(found + 0.05, fp32, bf16).passed


@pytest.mark.parametrize("head", ["all equal", "the best in one warp"])
def test_ties_and_the_most_rounds(folder, device, tmp_path, head):
    def edit(tensors):
        weights = tensors["lm_head.weight"]
        weights *= 0.0 if head == "all equal" else 30.0 * (torch.arange(VOCABULARY) % 8 == 0)[:, None]

    with load(edit_tensors(copy_with(folder, tmp_path / "model"), edit), device) as own:
        reply, tokens = own.generate([5], 2, **ALL), [5]
        for entry in reply.logprobs:
            logits = own.logits(tokens)[-1]
            assert [one.token_id for one in entry.top] == np.argsort(-logits, kind="stable")[:20].tolist()
            assert entry.logprob == pytest.approx(log_softmax(logits).max(), abs=1e-5)
            tokens.append(entry.token_id)


def test_a_prompt_is_scored_whole_although_it_is_cached_and_needs_no_reply(engine):
    engine.generate(PROMPT, 2)
    [piece] = engine.stream(PROMPT, 0, logprobs=0, prompt_logprobs=0)
    assert (piece, piece.token_ids, piece.logprobs, piece.finish_reason) == ("", [], [], "length")
    assert_raw(engine, PROMPT, kogen.Reply.of([piece]), prompt_logprobs=0)
    assert [entry.logprob for entry in engine.generate([9], 0, prompt_logprobs=1).prompt_logprobs] == [None]


def test_scoring_reuses_nothing_and_leaves_nothing_to_another_scope(engine):
    def run(scope, sampling):
        job = Job(list(PROMPT), len(PROMPT) + 1, sampling, (), turn=PlainTurn(CacheScope(name=scope), PROMPT, None))
        while job.live:
            engine._runner.wait([job])
        engine._runner.dismiss([job])
        return job.reused

    scoring, plain = Sampling(prompt_logprobs=0), Sampling()
    requests = [("a", plain), ("a", scoring), ("a", plain), ("a", scoring), ("b", plain)]
    assert [run(*request) for request in requests] == [0, 0, len(PROMPT) - 1, 0, 0]


def test_a_stream_that_gives_way_goes_on_with_the_same_entries(engine):
    whole = engine.generate(PROMPT, 30, logprobs=2, prompt_logprobs=1)
    stream = engine.stream(PROMPT, 30, logprobs=2, prompt_logprobs=1)
    pieces = [next(stream) for _ in range(2)]
    engine.generate([9, 8], 12, **ALL)
    pieces += stream
    assert kogen.Reply.of(pieces) == whole
    assert all([entry.token_id for entry in piece.logprobs] == piece.token_ids for piece in pieces)
    assert [piece.prompt_logprobs is not None for piece in pieces] == [True] + [False] * 29


@pytest.mark.parametrize("drafter", ["lookup", pytest.param("model", marks=pytest.mark.full_on_cpu)])
def test_neighbours_and_drafts_change_no_bit(engine, folder, device, drafter):
    requests = [
        kogen.Request(PROMPT, 12, logprobs=2, **FEW_TOKENS),
        kogen.Request(random_ids(folder, 19), 0, prompt_logprobs=1),
        kogen.Request(random_ids(folder, 15, seed=1), 4),
        kogen.Request(PROMPT, 8, **SETTINGS["processed"], **ALL),
        kogen.Request(PROMPT, 4, logprobs=0, **SETTINGS["filters"]),
    ]
    alone = [engine.generate_batch([request])[0] for request in requests]
    drafts = {"speculate": "lookup", "draft_tokens": 3} if drafter == "lookup" else {"draft": folder}
    with load(folder, device, batch=2, **drafts) as batched:
        together = tireless(batched).generate_batch(requests)
        assert batched.generate_batch(requests[1:2]) == alone[1:2]
    assert together == alone
    accepted, drafted = sum(reply.accepted for reply in together), sum(reply.drafted for reply in together)
    assert accepted > 0 and (accepted < drafted or drafter == "model")


@quick_on("mi300x")
def test_ranks_join_their_shares(folder, machine):
    with kogen.load(folder, **sharded(machine, 2)) as ranks:
        assert_raw(ranks, PROMPT, ranks.generate(PROMPT, 3, **SETTINGS["processed"], **ALL))


@pytest.mark.full_on_cpu
@pytest.mark.parametrize("knobs", [{"head_filter": "int8"}, {"rows": 4}], ids=str)
def test_the_head_filter_and_several_rows(folder, device, knobs):
    with load(folder, device, knobs) as own:
        reply = own.generate(PROMPT, 5, **ALL)
        assert without_logprobs(reply) == own.generate(PROMPT, 5)
        assert_raw(own, PROMPT, reply)


@pytest.mark.full_on_cpu
def test_prefill_skips_no_entry_and_still_makes_the_reply(engine, folder, device):
    """Prefill rounds differently, which shows in the last bits of the reply's entries."""
    prompt = random_ids(folder, 40)
    decoded = engine.generate(prompt, 4, **ALL)
    with load(folder, device, prefill=True) as own:
        prefilled = own.generate(prompt, 4, logprobs=20)
        both = own.generate(prompt, 4, **ALL)
        assert own.generate(prompt, 4, logprobs=20) == prefilled
    assert both.prompt_logprobs == decoded.prompt_logprobs
    assert both.logprobs == prefilled.logprobs != decoded.logprobs


@pytest.mark.parametrize("options", [{}, {"batch": 2, "speculate": "lookup", "draft_tokens": 3}], ids=["one", "batch"])
def test_a_prompt_whose_logits_are_not_finite_is_an_error(folder, device, tmp_path, options):
    def edit(tensors):
        tensors["model.embed_tokens.weight"][750] = np.nan

    with load(edit_tensors(copy_with(folder, tmp_path / "nan"), edit), device, **options) as own:
        with pytest.raises(kogen.DeviceError, match="position 4 are not finite"):
            own.generate(PROMPT, 0, prompt_logprobs=2)
        assert_raw(own, PROMPT[:3], own.generate(PROMPT[:3], 1, **ALL))


def test_stop_tokens_end_a_reply_but_not_before_min_tokens(engine, folder, device, tmp_path):
    plain = engine.generate(PROMPT, 6).token_ids
    assert plain.index(plain[2]) == 2
    with load(copy_with(folder, tmp_path / "model", eos_token_id=plain[2]), device) as ending:
        for own, stop in ((engine, {"stop_token_ids": [plain[2]]}), (ending, {})):
            for fewest in (None, 2):
                assert own.generate(PROMPT, 6, min_tokens=fewest, **stop) == kogen.Reply("", plain[:3], "stop")
            third = own.generate(PROMPT, 3, min_tokens=3, logprobs=2, **stop).logprobs[2]
            assert [one.token_id for one in third.top] == [plain[2], third.token_id]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logprobs": 21}, "logprobs must be an integer from 0 to 20"),
        ({"prompt_logprobs": True}, "prompt_logprobs must be an integer"),
        ({"min_tokens": 65}, "min_tokens is 65, but max_tokens is 64"),
        ({"stop_token_ids": 5}, "must be a list of token ids"),
        ({"stop_token_ids": [VOCABULARY]}, "from 0 to 1499"),
        ({"stop_token_ids": range(257)}, "the limit for this model is 256"),
    ],
)
def test_refusals(engine, options, message):
    with pytest.raises(kogen.RequestError, match=message):
        engine.generate(PROMPT, **options)
