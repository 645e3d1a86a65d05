"""Token masks in the kernels: every kernel gives the reply that masking the logits on the host would."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import jsonschema
import numpy as np
import pytest
from builds import invoke
from checkpoints import save_checkpoint
from engines import sharded, tireless
from grammars import END, PERSON, add_tokenizer, random_schema, token_texts
from llguidance import LLMatcher, LLTokenizer
from noise import gumbel

import kogen
from kogen.grammar import followers
from kogen.grammar.constraints import Constraint, GrammarError
from kogen.runtime.resident import Resident

VOCABULARY, PROMPT = 1500, [3, 1499, 3, 9, 750]
SAMPLED = {"temperature": 1.0, "seed": 3}
SAMPLINGS = [
    {},
    SAMPLED,
    {**SAMPLED, "top_k": 5, "top_p": 0.9},
    {**SAMPLED, "top_k": 100, "min_p": 0.05},  # More than the mask leaves.
    {**SAMPLED, "top_p": 0.6},
    {"repetition_penalty": 3.0, "frequency_penalty": 0.5},
]
REQUESTS = [
    kogen.Request(PROMPT, 40, schema=PERSON),
    kogen.Request(PROMPT, 10, **SAMPLED),
    kogen.Request(PROMPT[:2], 40, schema=PERSON, **SAMPLINGS[2]),
    kogen.Request(PROMPT, 24, regex="(12|21){5}-1212", **SAMPLINGS[5]),
    kogen.Request(PROMPT, 4, schema=PERSON),  # It ends within forced tokens.
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    return add_tokenizer(save_checkpoint(tmp_path_factory.mktemp("masks"), "llama", **sizes))


def load(folder, device, **options):
    knobs, simulation = {"blocks": 3, "warps": 4}, kogen.Simulation(seed=2)
    return kogen.load(folder, device=device, knobs=knobs, context=1024, simulation=simulation, **options)


@pytest.fixture(scope="module")
def engine(folder, device):
    with load(folder, device) as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(engine):
    return [engine.generate_batch([request])[0] for request in REQUESTS]


@pytest.fixture(scope="module")
def batched(folder, device):
    with load(folder, device, batch=2, speculate="lookup", draft_tokens=3) as engine:
        yield tireless(engine)


def assert_masked_on_the_host(engine, folder, temperature=0.0, seed=0):
    reply = engine.generate(PROMPT, 40, temperature, seed=seed, schema=PERSON)
    jsonschema.validate(json.loads(reply.text), PERSON)
    tokenizer = LLTokenizer((folder / "tokenizer.json").read_text(), VOCABULARY, END)
    matcher = LLMatcher(tokenizer, engine._grammars.compile(Constraint.json_schema(PERSON)).source)
    logits = engine.logits(PROMPT + reply.token_ids)
    for position, token in enumerate(reply.token_ids, len(PROMPT)):
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:VOCABULARY] > 0
        scores = logits[position - 1] + temperature * gumbel(seed, [position], VOCABULARY).ravel()
        assert token == np.where(allowed, scores, -np.inf).argmax()
        matcher.consume_token(token)


@pytest.mark.parametrize("sampling", SAMPLINGS[:2], ids=["greedy", "sampled"])
def test_each_token_is_the_best_that_the_grammar_allows(engine, folder, sampling):
    assert_masked_on_the_host(engine, folder, **sampling)


def assert_as_suppression(engine, folder, vocabulary, sampling):
    texts = token_texts(folder)
    others = [token for token in range(vocabulary) if token >= len(texts) or not re.fullmatch("[a-r]+", texts[token])]
    masked = engine.generate(PROMPT[2:], 8, regex="[a-r]{300}", **sampling)
    assert masked == engine.generate(PROMPT[2:], 8, suppress_tokens=others, **sampling)
    assert masked != engine.generate(PROMPT[2:], 8, **sampling)


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_a_class_of_characters_samples_as_suppressing_all_others_does(engine, folder, sampling):
    assert_as_suppression(engine, folder, VOCABULARY, sampling)


def test_the_grammar_wins_if_every_token_that_it_allows_is_suppressed(engine):
    reply = engine.generate(PROMPT, 9, choices=["red", "green"], suppress_tokens=range(1400), top_k=9, **SAMPLED)
    assert reply.text in ("red", "green") and reply.finish_reason == "stop"


def test_a_named_tool_is_called_with_its_arguments(engine):
    tools = [{"type": "function", "function": {"name": "f", "parameters": PERSON}}]
    options = {"tools": tools, "tool_choice": "f", "suppress_tokens": [1], "logprobs": 1}
    reply = engine.generate([{"role": "user", "content": "Hi"}], 80, **options)
    (call,) = reply.tool_calls
    assert call.name == "f" and len(reply.logprobs) == len(reply.token_ids)
    jsonschema.validate(call.arguments, PERSON)


def test_a_reply_that_gives_way_goes_on_where_it_was(engine, alone):
    stream = engine.stream(PROMPT, 40, schema=PERSON)
    pieces = [next(stream) for _ in range(3)]
    assert re.fullmatch("[0-9]{3}", engine.generate([9], 9, regex="[0-9]{3}").text)
    assert kogen.Reply.of([*pieces, *stream]) == alone[0]


def test_neighbours_and_drafts_change_no_reply_and_forced_tokens_are_drafts(batched, alone):
    assert batched.generate_batch(REQUESTS) == alone
    text = "a long way round, by the city of 東京"
    reply = batched.generate(PROMPT, 60, choices=[text])
    assert reply.text == text and reply.accepted > len(reply.token_ids) / 2


@pytest.mark.full_on_cpu
@pytest.mark.parametrize("drafter", ["none", "model"])
def test_the_same_without_a_drafter_and_with_a_draft_model(folder, device, alone, drafter):
    with load(folder, device, **({"batch": 2, "draft": folder} if drafter == "model" else {"batch": 4})) as engine:
        replies = (tireless(engine) if drafter == "model" else engine).generate_batch(REQUESTS)
        assert replies == alone and any(reply.accepted for reply in replies)


@pytest.mark.full_on_cpu
def test_each_rank_masks_its_own_logits(folder, machine):
    with kogen.load(folder, **sharded(machine, 2)) as ranks:
        assert_masked_on_the_host(ranks, folder, **SAMPLED)


def test_the_head_filter_serves_a_masked_reply(tmp_path, device, monkeypatch):
    folder = add_tokenizer(save_checkpoint(tmp_path, "llama", hidden_size=72, num_hidden_layers=1, vocab_size=1235))
    machine = {"device": device, "simulation": kogen.Simulation(seed=3)}
    with kogen.load(folder, knobs={"head_filter": "int8", "blocks": 3, "warps": 4}, **machine) as engine:
        for sampling in (*SAMPLINGS[:3], SAMPLINGS[5]):
            assert_as_suppression(engine, folder, 1235, sampling)
        reply, bounds = engine.generate([3, 9], 1, regex="[ -~]{300}"), engine._runner.resident.last_logits()
        monkeypatch.setattr(Resident, "filters", lambda self, sampling: False)
        assert engine.generate([3, 9], 1, regex="[ -~]{300}") == reply
        logits = engine._runner.resident.last_logits()
        assert (bounds <= logits).all() and (bounds < logits).any()


@pytest.mark.full
def test_the_command_reads_a_schema_or_a_grammar_as_users_save_it(folder, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"enum": ["größe"]}), "utf-16")
    (tmp_path / "list.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= "a" more\r\nmore ::= "b"\r\n')
    command = ("run", folder, "Hi", "--device=sim", "--set=blocks=3", "--set=warps=4")
    for option, value, text in (("--schema", "schema.json", '"größe"'), ("--grammar", "list.gbnf", "ab")):
        assert invoke(*command, option, tmp_path / value).stdout == f"{text}\n"
    assert "regex: it cannot be combined with schema" in invoke(*command, "--schema={}", "--regex=a").stderr


@contextmanager
def stalled_worker(engine):
    """The process that will make the masks of the next request for PERSON does not run."""
    workers = engine._grammars._workers
    worker = workers.take("schema", engine._grammars.compile(Constraint.json_schema(PERSON)).source)
    worker.latest = engine._grammars.compile(Constraint.json_schema(PERSON)).source
    workers.give_back(worker)
    os.kill(worker.pid, signal.SIGSTOP)
    try:
        yield worker.pid
    finally:
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGCONT)


@pytest.mark.parametrize("kernel", ["engine", "batched"])
def test_a_mask_that_never_comes_fails_its_request_alone(request, device, alone, kernel, monkeypatch):
    engine = request.getfixturevalue(kernel)
    with monkeypatch.context() as patch, stalled_worker(engine):
        patch.setattr(followers, "MASK_LIMIT_S", 0.2)
        with pytest.raises(GrammarError, match=r"^schema: it took longer than the limit of 0\.2 s"):
            engine.generate_batch(REQUESTS[:1])
    assert engine.generate_batch(REQUESTS[:2]) == alone[:2]


@pytest.mark.parametrize("end", [signal.SIGCONT, signal.SIGKILL], ids=["late", "dead"])
def test_a_stalled_grammar_holds_up_no_neighbour(batched, alone, end, monkeypatch):
    monkeypatch.setattr(followers, "MASK_LIMIT_S", 60.0)
    with ThreadPoolExecutor(1) as pool, stalled_worker(batched) as pid:
        stalled = pool.submit(batched.generate_batch, REQUESTS[:1])
        while not batched._runner.launches._running:
            assert not stalled.done()
        assert batched.generate_batch(REQUESTS[1:4:2]) == alone[1:4:2] and not stalled.done()
        os.kill(pid, end)
        if end == signal.SIGCONT:
            assert stalled.result() == alone[:1]
        else:
            assert "its process ended during the reply" in str(stalled.exception())


@pytest.mark.parametrize("seeds", [range(1, 3), pytest.param(range(200), marks=pytest.mark.full_on_cpu)], ids=str)
def test_a_random_model_ends_in_valid_json_or_at_its_limit(batched, folder, seeds):
    """A bias for the tokens that close something lets most replies end."""
    bias = {token: 3.0 for token, text in enumerate(token_texts(folder)) if re.search('["\\]},]', text)}
    schemas = [random_schema(seed) for seed in seeds]
    options = {"temperature": 1.0, "logit_bias": bias | {END: 3.0}}
    replies = batched.generate_batch(
        [kogen.Request(PROMPT, 100, seed=seed, schema=schemas[n], **options) for n, seed in enumerate(seeds)]
    )
    for schema, reply in zip(schemas, replies, strict=True):
        if reply.finish_reason == "stop":
            jsonschema.validate(json.loads(reply.text), schema)
        else:
            assert len(reply.token_ids) == 100
    ended = sum(reply.finish_reason == "stop" for reply in replies)
    print(f"{ended} of {len(replies)} replies ended")
    assert ended >= 0.7 * len(replies)
