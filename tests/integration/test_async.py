"""Coroutines that share an engine. A stand-in plays the kernels, and counts on from each prompt's first token."""

import asyncio
import gc
import threading
import time
from contextlib import aclosing

import pytest

import kogen
from benchmarks.serving.paced import PacedKernel
from kogen.engine.launches import Kernels
from kogen.engine.runner import Runner
from kogen.models.source import open_model

ENDLESS = 60_000  # Tokens. A reply of this length would outlast every wait here.


def counting(slots, rate=2000):
    kernel = PacedKernel(lambda order, position: order.tokens[0] + position % 100, rate, slots, 1 << 16)
    return kogen.Engine(open_model("llama-3.2-1b", None, weights=False), Runner(Kernels(kernel, kernel)), None)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 10))


def test_many_coroutines_and_a_thread_share_the_slots_and_the_loop_stays_free():
    async def main():
        beside = asyncio.to_thread(engine.generate, [500], 30)
        replies = asyncio.gather(*(engine.generate_async([first], 5) for first in range(100)), beside)
        turns = 0
        while not replies.done():
            turns += 1
            await asyncio.sleep(0.001)
        return await replies, turns

    with counting(3) as engine:
        (*replies, beside), turns = run(main())
    assert [reply.token_ids for reply in replies] == [list(range(first + 1, first + 6)) for first in range(100)]
    assert beside.token_ids == list(range(501, 531)) and turns > 5


def test_an_async_stream_has_the_pieces_of_a_plain_one():
    async def main():
        return [piece async for piece in engine.stream_async([7], 9, stop_token_ids=[11])]

    with counting(1) as engine:
        assert [(piece.token_ids, piece.finish_reason) for piece in run(main())] == [
            ([8], None),
            ([9], None),
            ([10], None),
            ([11], "stop"),
        ]


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_leaving_frees_the_batch_slot_and_the_place_in_the_queue(how):
    async def read(started):
        if how == "close":
            async with aclosing(engine.stream_async([1], ENDLESS)) as stream:
                return await anext(stream)
        async for _ in engine.stream_async([1], ENDLESS):
            started.set()
            if how == "drop":
                break
        return None

    async def main():
        running = asyncio.create_task(read(started := asyncio.Event()))
        if how == "cancel":
            await started.wait()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(engine.generate_async([2], ENDLESS), 0.05)
            running.cancel()
        await asyncio.wait([running])
        return await engine.generate_async([3], 2)

    with counting(1) as engine:
        assert run(main()).token_ids == [4, 5]


def test_a_refusal_and_a_closed_engine_raise_in_every_coroutine():
    async def main():
        with pytest.raises(kogen.RequestError, match="top_k"):
            await engine.generate_async([1], top_k=-1)
        replies = asyncio.gather(*(engine.generate_async([n], ENDLESS) for n in range(3)), return_exceptions=True)
        await asyncio.sleep(0.05)
        engine.close()
        return await replies

    with counting(1) as engine:
        assert all(isinstance(error, kogen.RequestError) and "closed" in str(error) for error in run(main()))


def test_an_engine_serves_one_loop_after_another_and_is_freed_when_dropped():
    engine, threads = counting(1), set(threading.enumerate())
    assert run(engine.generate_async([1], 2)) == run(engine.generate_async([1], 2)) == engine.generate([1], 2)
    release, deadline = engine._runner._release, time.monotonic() + 10
    del engine
    while (release.alive or set(threading.enumerate()) - threads) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert not release.alive and not set(threading.enumerate()) - threads
