"""Requests past a limit are refused quickly, and those within the limits cost in proportion to their size."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import request_costs
from hypothesis import given
from hypothesis import strategies as st
from request_costs import GROWING, HI, TOO_MUCH, answered, tools
from servers import speaking

from kogen.serve import bodies
from kogen.serve.apis import chat, history
from kogen.serve.refusals import ApiError
from kogen.serve.workers import Workers

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def costs():
    done = subprocess.run([sys.executable, request_costs.__file__], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", TOO_MUCH)
def test_too_much_is_refused_in_under_a_second_under_a_memory_cap(costs, name):
    figures = costs["refused"][name]
    assert figures["body_bytes"] <= 2 << 20 and figures["seconds"] < 1 and TOO_MUCH[name][1] in figures["refusal"]


@pytest.mark.parametrize("name", GROWING)
def test_ten_times_the_size_costs_about_ten_times_as_much(costs, name):
    usual, large = costs["growing"][name]
    assert usual["refusal"] is large["refusal"] is None
    assert large["seconds"] < 30 * usual["seconds"] + 0.02  # Quadratic would be 100; the clock may tick in 10 ms.
    assert large["peak_bytes"] < 12 * usual["peak_bytes"]


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (tools, history.MAX_TOOLS),
        (lambda count: {"messages": [HI] * count}, history.MAX_MESSAGES),
        (lambda count: {"messages": answered(count)["messages"][:1]}, history.MAX_CALLS),
        (lambda count: {"metadata": [[]] * (count - 4)}, bodies.MAX_CONTAINERS),
    ],
    ids=["tools", "messages", "calls", "arrays"],
)
def test_a_limit_is_exact(make, limit):
    within, past = (request_costs.cost(make(count), 1)[1]["refusal"] for count in (limit, limit + 1))
    assert within is None and f"{limit + 1:,}" in past


@given(st.dictionaries(st.text('\\"[{'), st.lists(st.text('\\"[{'), max_size=3), max_size=3))
def test_brackets_in_strings_do_not_count(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "MAX_CONTAINERS", len(data) + 1)
        assert bodies.parse_object(json.dumps(data), "it") == data
        patch.setattr(bodies, "MAX_CONTAINERS", len(data))
        with pytest.raises(ApiError, match=f"has {len(data) + 1} arrays"):
            bodies.parse_object(json.dumps(data), "it")


def test_others_are_served_while_oversized_chats_are_read(tiny, tmp_path, monkeypatch):
    reading, served, check = threading.Event(), threading.Event(), chat.check_count

    def slowly(count, *given):
        if count == 30_000:
            reading.set()
            assert served.wait(20)
        check(count, *given)

    monkeypatch.setattr(chat, "check_count", slowly)
    with speaking(tiny("llama"), tmp_path, slots=1, queue=1) as site, ThreadPoolExecutor(2) as pool:
        oversized = [pool.submit(site.fetch, CHAT, {"messages": [HI], **tools(30_000)}) for _ in range(2)]
        assert reading.wait(20)
        assert site.chat().choices[0].message.content == "Hello"
        served.set()
        for status, answer in (one.result() for one in oversized):
            assert (status, answer["error"]["param"]) == (400, "tools")


def test_small_requests_overtake_large_ones_and_cancelled_ones_are_not_prepared():
    workers, begun, go_on, done = Workers(1, "test"), threading.Event(), threading.Event(), []

    async def submit():
        first = asyncio.create_task(workers.run(9, lambda: (begun.set(), go_on.wait(20))))
        await asyncio.to_thread(begun.wait, 20)
        tasks = [asyncio.create_task(workers.run(size, partial(done.append, size))) for size in (8, 7, 5, 1)]
        await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.wait([tasks.pop(2)])
        go_on.set()
        await asyncio.gather(first, *tasks)

    asyncio.run(submit())
    workers.close()
    assert done == [1, 7, 8]
