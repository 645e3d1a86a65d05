"""Real kernels over a pool that is too small for their requests."""

import random

import pytest
import torch
from combinations import on_devices
from engines import sharded

import kogen
from kogen.bench.together import run_together
from kogen.engine.jobs import Job
from kogen.runtime.launcher import Sampling

pytestmark = pytest.mark.usefixtures("few_blocks")
CONTEXT = 560
CASES = {
    "attention": ("llama", {}),
    "drafts": ("llama", {"draft": "itself"}),
    "ranks": ("llama", {"tp": 2}),
    "no prefill": ("llama", {"prefill": False}),
    "windows": ("gpt-oss", {}),
    "compressed": ("deepseek-v4", {}),
    "hybrid": ("qwen3.5", {}),
}


def job_of(prompt, tokens, seed):
    return Job(list(prompt), len(prompt) + tokens, Sampling(temperature=1.0, seed=seed, logprobs=0), ())


def crowd(runner, draw, count, vocabulary):
    """Prompts end near the ends of pages, and start with a part of an earlier request."""
    running, jobs = [], []
    while len(jobs) < count or running:
        while len(jobs) < count and len(running) < 4 and (not running or draw.random() < 0.5):
            earlier = draw.choice(jobs).tokens if jobs else []
            start = earlier[: draw.choice([0, 200, 256, CONTEXT, CONTEXT])]
            length = draw.choice([30, 236, 254, 270, 270, 500])
            prompt = (start + draw.choices(range(min(200, vocabulary)), k=length))[:length]
            jobs.append(job_of(prompt, draw.choice([3, 12, 24]), len(jobs)))
            running.append(jobs[-1])
        runner.wait(running)
        if len(jobs) % 4 == 0 and draw.random() < 0.1:
            runner.dismiss([draw.choice(running)])
        for job in running:
            job.take()
        running = [job for job in running if job.live]
    return jobs


@on_devices(
    ["kind"],
    [("attention",), ("windows",)],
    by_turns=[("drafts",), ("ranks",), ("no prefill",), ("hybrid",)],
    quick=[("gpu", kind) for kind in CASES],
)
def test_random_joins_cancels_and_evictions_give_each_request_its_reply_alone(tiny, device, kind, monkeypatch):
    """The simulator would take minutes over compressed KV."""
    case, options = CASES[kind]
    monkeypatch.setattr("kogen.engine.prefills.DEFAULT_CHUNK", 200)
    options = {"device": device, "prefill": True, **options} | ({"draft": tiny(case)} if "draft" in options else {})
    options = sharded(options, 2) if "tp" in options else options
    with kogen.load(tiny(case), context=CONTEXT, cache_tokens=5 * 256, batch=3, **options) as engine:
        runner = engine._runner
        monkeypatch.setattr(runner.launches, "_doubt", lambda *_: pytest.fail("the logits were not finite"))
        jobs = crowd(runner, random.Random(1), 10 if device == "sim" else 30, engine._model.graph.vocabulary)
        assert not any(job.error for job in jobs) and any(job.reused >= 200 for job in jobs)
        assert len(runner.launches.cache.prefixes) <= 5
        for job in (job for job in jobs if job.made):
            runner.forget()
            alone = job_of(job.tokens[: job.prompt_length], len(job.made), job.sampling.seed)
            run_together(runner, [alone])
            assert (job.tokens, job.scores[: len(job.made)]) == (alone.tokens, alone.scores)


@pytest.mark.full_on_cpu
def test_a_prompt_is_scored_across_launches(tiny, device):
    prompt = random.Random(0).choices(range(200), k=270)
    with kogen.load(tiny("llama"), device=device, context=CONTEXT, cache_tokens=5 * 256, batch=3) as engine:
        memory = engine._runner.memory
        reply = engine.generate(prompt, 2, logprobs=1, prompt_logprobs=20)
        assert memory.launches > 2
        expected = torch.as_tensor(engine.logits(prompt + reply.token_ids)).log_softmax(-1).numpy()
    entries = [*reply.prompt_logprobs[1:], *reply.logprobs]
    for entry, row in zip(entries, expected[:-1], strict=True):
        assert (entry.logprob, entry.top[0].logprob) == pytest.approx((row[entry.token_id], row.max()), abs=1e-5)


@pytest.mark.full_on_cpu
def test_logits_take_the_pages_of_a_stream_which_then_resumes(tiny, device):
    with kogen.load(tiny("llama"), device=device, context=256, cache_tokens=256, batch=3) as engine:
        options = {"max_tokens": 200, "min_tokens": 200, "temperature": 1.0, "seed": 1}
        logits, reply = engine.logits([4, 5]), engine.generate([1, 2], **options)
        stream = engine.stream([1, 2], **options)
        first = next(stream)
        assert (engine.logits([4, 5]) == logits).all()
        assert kogen.Reply.of([first, *stream]).token_ids == reply.token_ids
