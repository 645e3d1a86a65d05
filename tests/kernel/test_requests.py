"""Stopping, streaming, cancelling, resuming and reuse of the KV cache."""

import gc
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import copy_with, edit_tensors

import kogen

pytestmark = pytest.mark.usefixtures("few_blocks")
PROMPT = [5, 9, 200, 13]
SAMPLED = {"temperature": 1.0, "seed": 4}


@pytest.fixture(scope="module")
def engine(tiny, device):
    with kogen.load(tiny("llama"), device=device, context=100_000) as engine:
        yield engine


def fresh(engine, prompt, *arguments, **options):
    engine._runner.forget()
    return engine.generate(prompt, *arguments, **options)


def test_a_reply_is_one_launch(engine):
    before = engine._runner.memory.launches
    reply = engine.generate(PROMPT, 20)
    assert (len(reply.token_ids), reply.finish_reason, reply.text) == (20, "length", "")
    assert engine._runner.memory.launches == before + 1


def test_tokens_arrive_while_the_kernel_runs_and_closing_cancels_it(engine):
    expected = engine.generate(PROMPT, 3).token_ids
    stream = engine.stream(PROMPT, 99_000)
    assert [next(stream).token_ids[0] for _ in range(3)] == expected
    assert engine._runner.resident.device.busy()
    stream.close()
    assert not engine._runner.resident.device.busy()
    assert len(engine._runner.launches.slots[0].tokens) < 50_000
    assert engine.generate(PROMPT, 3).token_ids == expected


def test_a_dropped_stream_cancels_its_kernel(engine):
    stream = engine.stream(PROMPT, 99_000)
    next(stream)
    del stream
    gc.collect()
    assert not engine._runner.resident.device.busy()


def test_a_stream_resumes_after_another_prompt_was_read(engine):
    other = fresh(engine, [1, 2, 3], 4)
    stream = engine.stream(PROMPT, 99_000, **SAMPLED)
    tokens = next(stream).token_ids
    assert engine.generate([1, 2, 3], 4) == other
    launches = engine._runner.memory.launches
    while engine._runner.memory.launches == launches:
        tokens += next(stream).token_ids
    tokens += [next(stream).token_ids[0] for _ in range(10)]
    stream.close()
    assert tokens == fresh(engine, PROMPT, len(tokens), **SAMPLED).token_ids


def test_threads_take_turns(engine):
    prompts = [[n, n + 1] for n in range(4)]
    expected = [engine.generate(prompt, 6) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: kogen.Reply.of(list(engine.stream(prompt, 6))), prompts)) == expected


@pytest.mark.parametrize(("second", "reused"), [([1, 2, 9], 2), ([1, 2, 3, 4], 3), ([1, 2], 1), ([7, 2, 3, 4], 0)])
def test_a_rewritten_history_reuses_only_the_common_prefix(engine, second, reused):
    expected = fresh(engine, second, 5, **SAMPLED)
    fresh(engine, [1, 2, 3, 4], 5)
    assert engine.generate(second, 5, **SAMPLED) == expected
    assert engine._runner.launches.reused == reused


def test_a_next_turn_reads_only_what_is_new(engine):
    history = PROMPT + fresh(engine, PROMPT, 6).token_ids
    reply = engine.generate([*history, 8, 8], 4)
    assert engine._runner.launches.reused == len(history) - 1
    assert reply == fresh(engine, [*history, 8, 8], 4)


def test_a_reply_goes_on_across_grants_and_parts_of_the_rope_table(engine, tiny, device, monkeypatch):
    prompt = [n % 200 for n in range(236)]
    monkeypatch.setattr("kogen.runtime.memory._ROPE_ROWS", 100)
    with kogen.load(tiny("llama"), device=device, context=1000, cache_tokens=1000) as small:
        reply = small.generate(prompt, 30, logprobs=0, min_tokens=30, **SAMPLED)
        assert small._runner.memory.launches == 2 and small._runner.memory._rope_rows < 1000
    assert reply == fresh(engine, prompt, 30, logprobs=0, min_tokens=30, **SAMPLED)


def test_any_end_token_stops(engine, tiny, tmp_path, device):
    tokens = engine.generate(PROMPT, 8, **SAMPLED).token_ids
    assert len(set(tokens)) == 8
    for number, (first, second) in enumerate([(tokens[5], tokens[2]), (tokens[2], tokens[5])]):
        folder = copy_with(tiny("llama"), tmp_path / str(number), eos_token_id=first)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [first, second]}))
        with kogen.load(folder, device=device) as ending:
            reply = ending.generate(PROMPT, 8, **SAMPLED)
            assert (reply.token_ids, reply.finish_reason) == (tokens[:3], "stop")
            assert (
                ending._runner.launches.slots[0].tokens == PROMPT + tokens[:2]
            )  # The kernel stopped, not only the host.


def test_prompts_at_the_edge_of_the_context(engine, tiny, device):
    with kogen.load(tiny("llama"), device=device, context=8) as short:
        for length, message in ((0, "empty"), (8, "8 tokens.*context of 8"), (9, "9 tokens.*context of 8")):
            with pytest.raises(kogen.RequestError, match=message):
                short.generate([1] * length)
        reply = short.generate([1] * 7, 10**12)
        assert (reply.token_ids, reply.finish_reason) == (engine.generate([1] * 7, 1).token_ids, "length")
        with pytest.raises(kogen.RequestError, match="9 tokens exceed"):
            short.logits([1] * 9)
        np.testing.assert_array_equal(short.logits([1] * 8), engine.logits([1] * 8))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([257], {}, "token 0 must be an integer from 0 to 256"),
        ([1, -1], {}, "token 1"),
        ([1.5], {}, "token 0"),
        (None, {}, "sequence of token ids"),
        ("text", {}, "tokenizer.json"),
        ([{"role": "user", "content": "Hi"}], {}, "chat messages need a tokenizer"),
        ({"role": "user", "content": "Hi"}, {}, "not dict"),
        ([1], {"stop": "x"}, "tokenizer.json"),
        ([1], {"stop": [""]}, "non-empty"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": -0.1}, "top_p"),
        ([1], {"top_k": -2}, "top_k"),
        ([1], {"seed": 2**64}, "seed"),
    ],
)
def test_a_bad_request_is_refused_at_once(engine, prompt, options, message):
    with pytest.raises(kogen.RequestError, match=message):
        engine.stream(prompt, **options)
    assert len(engine.generate(np.array(PROMPT), 1).token_ids) == 1


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 5, "top_p": 0.5}], ids=["greedy", "sampled"])
def test_logits_that_are_not_finite_are_an_error(engine, tiny, tmp_path, device, poison, options):
    def one_bad_weight(tensors):
        tensors["model.embed_tokens.weight"][77, 3] = poison

    with kogen.load(edit_tensors(copy_with(tiny("llama"), tmp_path / "bad"), one_bad_weight), device=device) as bad:
        with pytest.raises(kogen.DeviceError, match="position 5 are not finite"):
            bad.generate([5, 9, 200, 13, 77, 1], **options)
        with pytest.raises(kogen.DeviceError, match="position 2 are not finite"):
            bad.logits([5, 9, 77, 1])
        np.testing.assert_array_equal(bad.logits([5, 9]), engine.logits([5, 9]))  # Beside NaN in the KV cache.


def test_closing_stops_a_running_kernel(tiny, device):
    with kogen.load(tiny("llama"), device=device, context=100_000) as engine:
        stream = engine.stream(PROMPT, 99_000)
        next(stream)
    with pytest.raises(kogen.RequestError, match="closed"):
        list(stream)
    with pytest.raises(kogen.RequestError, match="closed"):
        engine.generate(PROMPT)
    engine.close()


def test_closing_ends_another_threads_reply(tiny, device):
    with ThreadPoolExecutor(1) as pool:
        with kogen.load(tiny("llama"), device=device, context=100_000) as engine:
            reply = pool.submit(engine.generate, PROMPT, 99_000)
            while not engine._runner.memory.launches:
                time.sleep(0.001)
        with pytest.raises(kogen.RequestError, match="closed"):
            reply.result()


def test_an_interrupt_and_an_exit_with_a_stream_open_do_no_harm(tiny, device):
    script = """if True:
        import signal, sys, kogen
        engine = kogen.load(sys.argv[1], device=sys.argv[2], context=100_000)
        expected = engine.generate([1, 2], 3)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for request in (lambda: engine.logits([1] * 99_000), lambda: engine.generate([1], 99_000)):
            signal.setitimer(signal.ITIMER_REAL, 0.4)
            try:
                request()
            except KeyboardInterrupt:
                print(engine.generate([1, 2], 3) == expected)
        stream = engine.stream([1], 99_000)
        next(stream)
    """
    done = subprocess.run([sys.executable, "-c", script, tiny("llama"), device], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\nTrue\n", "")


def test_a_model_that_cannot_fit_is_refused_before_allocation(device):
    with pytest.raises(kogen.DeviceError, match=r"needs 2,2\d\d\.\d+ GB .* KV cache for 16,777,216 tokens.* free"):
        kogen.load("llama-3.1-8b", device=device, context=2**24)
