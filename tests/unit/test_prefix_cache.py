"""The engine's use of pages, against a stand-in that checks every position that a kernel would read."""

import random
import sys
import threading

import pytest
from paged_machine import PagedMachine, next_token

from kogen.bench.together import run_together
from kogen.engine.jobs import Job
from kogen.engine.prefix_cache import MOST_PREFIXES
from kogen.engine.prefixes import PROMPT_TAIL
from kogen.engine.reuse import CacheScope, ChatTurn
from kogen.errors import DeviceError
from kogen.runtime.launcher import Sampling

KINDS = {
    "attention": {},
    "window": {"window": 128},
    "only windows": {"window": 300, "full": False},
    "hybrid": {"recurrent": True},
    "hybrid with a window": {"recurrent": True, "window": 40},
}
BOOKKEEPING = {"admission", "batch_slots", "grants", "launches", "pages", "prefix_cache", "prefixes", "prompt_reading"}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def job_of(prompt, tokens=3):
    return Job(list(prompt), len(prompt) + tokens, Sampling(), ())


def serve(machine, prompt, tokens=3):
    run_together(machine.runner, [job := job_of(prompt, tokens)])
    return job


def is_as_alone(job):
    return all(job.tokens[n] == next_token(job.tokens[:n]) for n in range(job.prompt_length, len(job.tokens)))


@every_kind
@pytest.mark.parametrize("chunk", [0, 300])
@pytest.mark.parametrize("seed", range(3))
def test_random_joins_cancels_and_evictions_change_no_reply(kind, chunk, seed):
    draw, context = random.Random(seed), 1500
    machine = PagedMachine(slots=3, tokens=[context, 2048, 4096][seed], chunk=chunk, **kind)
    runner, running, jobs = machine.runner, [], []
    while len(jobs) < 40 or running:
        if len(jobs) < 40 and len(running) < 4 and draw.random() < 0.4:
            earlier = draw.choice(jobs).tokens if jobs else []
            kept = draw.choice([0, 256, len(earlier), draw.randrange(len(earlier) + 1)])
            prompt = (earlier[:kept] + draw.choices(range(50), k=draw.choice([1, 20, 300, 700])))[: context - 1]
            jobs.append(job_of(prompt, min(context - len(prompt), draw.choice([1, 10, 400]))))
            running.append(jobs[-1])
        if running and draw.random() < 0.05:
            runner.dismiss([running.pop(draw.randrange(len(running)))])
        if running:
            runner.wait(running)
            for job in running:
                job.take()
            running = [job for job in running if job.live]
    assert not any(job.error for job in jobs) and all(map(is_as_alone, jobs))
    assert sum(len(job.tokens) == job.limit for job in jobs) > 10 and any(job.reused for job in jobs)
    assert all(len(machine.pool._pages[kind]) <= limit for kind, limit in machine.pool.limits.items())


def interrupt_at(lines):
    """A tracer that raises after so many lines of the bookkeeping, outside the stand-in's own calls."""

    def trace(frame, event, _):
        nonlocal lines
        module, caller = (one.f_globals["__name__"].rpartition(".")[2] for one in (frame, frame.f_back))
        if module not in BOOKKEEPING or caller == "paged_machine":
            return None
        if event == "line" and (lines := lines - 1) == 0:
            raise KeyboardInterrupt
        return trace

    return trace


@every_kind
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # One may strike a generator's close.
def test_an_interrupt_at_any_line_changes_no_reply(kind):
    draw, machine = random.Random(0), PagedMachine(slots=3, tokens=2048, chunk=300, **kind)
    running, jobs, interrupts, tracer = [], [], 0, sys.gettrace()
    while len(jobs) < 30 or running:
        while len(jobs) < 30 and len(running) < 4:
            earlier = draw.choice(jobs).tokens[: draw.choice([0, 256, 300, 1000])] if jobs else []
            jobs.append(job_of(earlier + draw.choices(range(50), k=draw.choice([1, 300])), draw.choice([1, 10, 200])))
            running.append(jobs[-1])
        try:
            sys.settrace(interrupt_at(draw.randrange(1, 1500)))
            machine.runner.wait(running)
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(tracer)
        for job in running:
            job.take()
        running = [job for job in running if job.live]
    assert interrupts > 20 and all(len(job.tokens) == job.limit and is_as_alone(job) for job in jobs)


@every_kind
@pytest.mark.parametrize("slots", [1, 4])
def test_four_agents_read_their_system_prompt_once_and_each_turn_once(kind, slots):
    machine, system = PagedMachine(slots, tokens=4 * 32_768, **kind), [0] * 10_000
    chats = [(list(system), [{"role": "system", "content": "s"}]) for _ in range(4)]
    for turn in range(8):
        jobs = []
        for agent, (tokens, messages) in enumerate(chats):
            tokens += [agent + 1] * 2000
            messages.append({"role": "user", "content": f"{agent} {turn}"})
            jobs.append(job_of(tokens, 20))
            jobs[-1].turn = ChatTurn(CacheScope(), tokens, list(messages), None, len(system))
        run_together(machine.runner, jobs)
        for job, (tokens, messages) in zip(jobs, chats, strict=True):
            tokens[:] = job.tokens
            messages.append({"role": "assistant", "content": "r"})
    assert machine.read_by_prefill == 10_000 + 32 * 2000 + 28 * 20 - 4


def test_prefixes_outlive_their_batch_slot_and_leave_least_recently_used_first():
    machine, prompts = PagedMachine(tokens=3 * 512), [[n] * 500 for n in range(4)]
    assert [serve(machine, prompts[n]).reused for n in (0, 1, 2, 0, 3, 0, 2, 1)] == [0, 0, 0, 499, 0, 499, 499, 0]


def test_requests_share_the_pages_of_a_common_start():
    machine = PagedMachine(slots=4, tokens=8 * 256)
    run_together(machine.runner, jobs := [job_of([0] * 1024 + [n + 1] * 9, 50) for n in range(3)])
    assert [job.reused for job in jobs] == [0, 1024, 1024] and len(machine.runner.launches.cache.prefixes) == 3


def test_a_request_without_a_limit_reserves_nothing_and_the_later_one_gives_way():
    machine = PagedMachine(slots=2, tokens=2048)
    first, second = job_of([1] * 20, 2028), job_of([2] * 20, 2028)
    while first.live:
        machine.runner.wait([first, second])
        first.take(), second.take()
    assert 700 < len(second.tokens) < 1300
    run_together(machine.runner, [second])
    assert is_as_alone(first) and is_as_alone(second) and len(first.tokens) == len(second.tokens) == 2048


def test_a_prompt_that_does_not_fit_beside_a_reply_waits_and_is_not_overtaken():
    machine = PagedMachine(slots=3, tokens=2048)
    run_together(machine.runner, jobs := [job_of([1] * 1000, 200), job_of([2] * 1500), job_of([3] * 20)])
    assert jobs[0].admitted_at < jobs[1].admitted_at < jobs[2].admitted_at
    assert machine.events[:3] == [999, None, None] and all(map(is_as_alone, jobs))


def test_a_reply_goes_on_between_the_chunks_of_a_long_prompt():
    machine = PagedMachine(slots=2, chunk=512)
    running, long = job_of([1] * 5, 10_000), job_of([2] * 4097)
    machine.runner.wait([running])
    machine.events.clear()
    while long.live:
        running.take()
        machine.runner.wait([running, long])
    assert machine.events[:16] == [512, None] * 8


@pytest.mark.parametrize("chunk", [0, 2048])
def test_a_window_takes_few_pages_however_long_the_request(chunk):
    machine = PagedMachine(window=128, chunk=chunk, pace=200)
    prompt = serve(machine, [1] * 20_000, 5000).tokens[:20_000]
    assert len(machine.pool._pages["window"]) <= 16 and len(machine.pool._pages["full"]) >= 97
    assert len(machine.runner.launches.slots[0].prefix.table.pages["window"]) <= 4
    assert serve(machine, [*prompt[:-5], 2]).reused == 19_995
    assert serve(machine, [*prompt[:9000], 2]).reused == 0
    assert serve(machine, [*prompt[:9000], 3]).reused == 9000


def test_a_chunk_that_the_window_pages_cannot_hold_evicts_nothing():
    machine = PagedMachine(tokens=16_384, window=128, chunk=8192)
    serve(machine, [1] * 500), serve(machine, [2] * 8000)
    assert serve(machine, [1] * 500).reused == 499


def test_a_gpu_that_has_lost_its_memory_fails_only_what_cannot_fit():
    machine = PagedMachine(slots=2)
    machine.free_pages = 4
    run_together(machine.runner, jobs := [job_of([n] * 600, 300) for n in range(2)])
    assert all(len(job.tokens) == 900 and is_as_alone(job) for job in jobs)
    with pytest.raises(DeviceError, match="no memory left for the KV cache"):
        serve(machine, [5] * 1100)
    assert is_as_alone(serve(machine, [5] * 1000))


def test_the_prefixes_are_bounded_in_number():
    machine = PagedMachine(tokens=1 << 20)
    for number in range(MOST_PREFIXES + 2):
        serve(machine, [number, 1], 1)
    assert len(machine.runner.launches.cache.prefixes) == MOST_PREFIXES


def test_prefixes_that_share_their_pages_are_bounded_in_tokens(monkeypatch):
    monkeypatch.setattr("kogen.engine.prefix_cache.MOST_TOKENS", 1)
    machine = PagedMachine(tokens=4096)
    assert [serve(machine, [0] * 2048 + [number + 1], 1).reused for number in range(5)] == [0, *[2048] * 4]
    assert len(machine.runner.launches.cache.prefixes) == 2


def test_the_bound_counts_the_prompts_that_were_left_unread(monkeypatch):
    monkeypatch.setattr("kogen.engine.prefix_cache.MOST_TOKENS", 1)
    machine, at_once = PagedMachine(tokens=4096, chunk=100), threading.Event()
    at_once.set()
    for number in range(5):
        machine.runner.wait([job := job_of([number] * 3000)], unless=at_once)
        machine.runner.dismiss([job])
    assert len(machine.runner.launches.cache.prefixes) == 2


def test_a_hybrids_chat_whose_template_rewrites_each_prompts_end_rereads_little():
    machine, history = PagedMachine(recurrent=True, chunk=0), [0] * 100
    serve(machine, [*history, 1, 1], 50)
    for turn in range(3, 12):
        shared, history = len(history), history + [turn] * 60
        assert serve(machine, [*history, 1, 1], 50).reused == shared + 1 - PROMPT_TAIL


def test_a_hybrid_reuses_a_common_start_from_the_third_request_on():
    machine = PagedMachine(recurrent=True)
    assert [serve(machine, [0] * 200 + [chat] * 40).reused for chat in range(1, 6)] == [0, 0, 200, 200, 200]
