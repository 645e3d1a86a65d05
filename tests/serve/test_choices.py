"""Requests for several choices, and the options that only OpenAI's two completion endpoints have."""

import json
from contextlib import ExitStack, closing

import openai
import pytest
from api_clients import checked
from servers import HELLO, REASONING_TEMPLATE, speaking, until

from kogen.serve import whole_replies
from kogen.serve.apis.chat import ChatCompletion
from kogen.serve.backend import About, Update
from kogen.text.deltas import Text

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What the client says of /v1/completions.
TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with speaking(tiny("llama"), tmp_path_factory.mktemp("choices"), REASONING_TEMPLATE) as site:
        yield site


@pytest.fixture
def site(server):
    server.kernel.say(str.upper)
    yield server
    until(lambda: server.load() == (0, 0))


def test_each_prompt_has_its_choices_in_order_and_counts_once(site):
    expected = ["aA", "aA", "bbBB", "bbBB", "cccCCC", "cccCCC"]
    request = {"prompt": ["a", "bb", "ccc"], "n": 2, "echo": True}
    whole = checked(site.complete(**request))
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    *chunks, last = site.complete(**request, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(one.text for one in choices if one.index == index) for index in range(6)] == expected
    assert sorted(one.index for one in choices if one.finish_reason) == list(range(6))
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (9, 18)


def test_each_choice_of_a_chat_starts_with_its_role(site):
    with site.client.chat.completions.stream(model="m", messages=HELLO, n=3) as stream:
        messages = [choice.message for choice in stream.get_final_completion().choices]
    assert [(message.role, message.content) for message in messages] == [("assistant", "USER:HI;ASSISTANT:")] * 3


def test_choices_first_appear_in_order_whichever_is_ready_first():
    request = ChatCompletion.read({"model": "m", "messages": HELLO, "n": 3})
    answer = request.answer("m", About("m", "", 9, 1, True))
    events = b"".join(answer.events(Update([Text(str(number))], [1], 1, 0, choice=number)) for number in (2, 0))
    choices = [json.loads(line.removeprefix(b"data: "))["choices"][0] for line in events.split(b"\n\n")[:-1]]
    found = [(choice["index"], "role" in choice["delta"], choice["delta"]["content"]) for choice in choices]
    assert found == [(0, True, ""), (1, True, ""), (2, True, "2"), (0, False, "0")]


def test_an_echo_of_token_ids_with_no_reply(site):
    reply = site.complete(site.kernel._tokenizer.encode("é!"), echo=True, max_tokens=0)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("é!", "length", 0)


def test_a_bad_prompt_among_others_is_refused_before_any_runs(site):
    for bad, message in [("a" * 4095, "prompt is too long: 4096 tokens"), ([257], "257")]:
        with pytest.raises(openai.BadRequestError, match=message):
            site.complete([*"abcde", bad, "a" * 5000], stream=True)
    assert not site.kernel.prompts


def test_many_choices_let_others_in_between_and_end_with_their_client(site):
    site.kernel.say("x" * 10, rate=100)
    with closing(site.send(TEXT, {"prompt": "many", "n": 256})):
        until(lambda: site.kernel.prompts)
        site.complete("other", max_tokens=1)
    until(lambda: site.load() == (0, 0))
    site.complete("last")
    assert site.kernel.prompts[-1] == "last" and len(site.kernel.prompts) < 64


def test_a_whole_reply_has_a_limit_that_a_stream_lacks(site, monkeypatch):
    monkeypatch.setattr(whole_replies, "MAX_ENTRIES", 8)
    monkeypatch.setattr(whole_replies, "_FEW_ENTRIES", 4)
    assert [choice.text for choice in site.complete("a", n=4).choices] == ["A"] * 4
    with pytest.raises(openai.BadRequestError, match="limit of 8 tokens"):
        site.complete("a", n=5)
    assert "".join(chunk.choices[0].text for chunk in site.complete("a", n=5, stream=True)) == "A" * 5


def test_a_prompt_with_too_many_log_probabilities_is_refused_before_it_runs(site, monkeypatch):
    monkeypatch.setattr("kogen.serve.prompts.MAX_ENTRIES", 20)
    with pytest.raises(openai.BadRequestError, match="limit of 20 log-probabilities"):
        site.complete("a" * 6, echo=True, logprobs=3, stream=True)
    assert not site.kernel.prompts


def test_usage_in_every_event(site):
    site.kernel.say("x" * 20, rate=400)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = site.chat(stream=True, stream_options=options, max_tokens=20)
    texts = [chunk.choices[0].delta.content for chunk in chunks]
    assert [chunk.usage.completion_tokens for chunk in chunks] == [
        len("".join(texts[: n + 1])) for n in range(len(texts))
    ]


def test_the_last_message_is_continued_or_left_without_a_generation_prompt(site):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    site.chat(messages, extra_body={"continue_final_message": True})
    site.chat(messages, extra_body={"add_generation_prompt": False})
    assert site.kernel.prompts == ["user:Hi;assistant:Well,", "user:Hi;assistant:Well,;"]


def test_the_default_queue_holds_200_requests_at_once(site):
    site.kernel.say("x" * 4000, rate=20)
    with ExitStack() as stack:
        running = [stack.enter_context(closing(site.send(TEXT, {"prompt": "a", "max_tokens": 4000}))) for _ in "ab"]
        until(lambda: site.load() == (2, 0))
        waiting = [stack.enter_context(closing(site.send(TEXT, {"prompt": [1], "max_tokens": 1}))) for _ in range(200)]
        until(lambda: site.load() == (2, 200))
        site.kernel.rate = 20_000
        assert {connection.getresponse().status for connection in running + waiting} == {200}
