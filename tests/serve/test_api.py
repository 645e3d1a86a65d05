"""The official client against a live server. The engine is real and its kernel is scripted."""

import http.client
import json
import pickle
import time
from contextlib import ExitStack, closing

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import HELLO, speaking, until

import kogen
from kogen.serve import bodies, driver
from kogen.serve.apis.endpoints import ENDPOINTS
from kogen.serve.refusals import ApiError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What the client says of /v1/completions.
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MAX_BYTES = 50_000
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    settings = {"queue": 1, "max_request_bytes": MAX_BYTES, "allowed_hosts": ("Box.example",)}
    with speaking(tiny("llama"), tmp_path_factory.mktemp("api"), **settings) as site:
        yield site


@pytest.fixture
def site(server):
    server.kernel.say("Hello")
    yield server
    until(lambda: server.load() == (0, 0))


def deltas(stream):
    return [chunk.choices[0].delta.content for chunk in stream]


def result(call, content):
    return {"role": "tool", "tool_call_id": call, "content": content}


def test_a_chat_whole_and_streamed(site):
    whole = site.chat()
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("Hello", "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (10, 6, 16)
    *chunks, last = site.chat(stream=True, stream_options={"include_usage": True})
    assert "".join(deltas(chunks)) == "Hello"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert chunks[0].choices[0].delta.role == "assistant" and {chunk.id for chunk in chunks} == {last.id}
    assert (last.choices, last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 6, 9)
    for reply in (whole, *chunks, last):
        type(reply).model_validate(reply.to_dict())  # The client itself checks nothing.


def test_completions_take_text_or_ids_and_stop_at_16_tokens(site):
    site.kernel.say("x" * 40)
    for prompt in ("a", ["a"], [5, 6], [[5, 6]]):
        reply = site.complete(prompt)
        assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.prompt_tokens) == (
            "x" * 16,
            "length",
            2,
        )
    assert "".join(chunk.choices[0].text for chunk in site.complete("a", max_tokens=30, stream=True)) == "x" * 30
    assert site.complete("a", max_tokens=50, extra_body={"ignore_eos": True}).usage.completion_tokens == 50


def test_models(site):
    assert [model.id for model in site.client.models.list()] == ["m"]
    assert site.client.models.retrieve("m").max_model_len == 4096
    for ask in (lambda: site.client.models.retrieve("a/b"), lambda: site.chat(model="a/b")):
        with pytest.raises(openai.NotFoundError, match="has 'm', not 'a/b'"):
            ask()


@pytest.mark.parametrize(
    ("said", "options", "text", "reason"),
    [
        ("one END two", {"stop": "END"}, "one ", "stop"),
        ("EN, ENx", {"stop": ["END", "z"]}, "EN, ENx", "stop"),
        ("é東🙂\u2028!", {"stop": "!"}, "é東🙂\u2028", "stop"),
        ("a東京", {"stop": "京"}, "a東", "stop"),
        ("a東", {"max_completion_tokens": 3}, "a\N{REPLACEMENT CHARACTER}", "length"),  # As `run` and transformers.
    ],
)
def test_no_part_of_a_stop_string_or_a_character_leaks(site, said, options, text, reason):
    site.kernel.say(said, rate=120)  # Slow enough for an event a byte.
    assert "".join(deltas(site.chat(stream=True, **options))) == text
    choice = site.chat(**options).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_tokens_that_are_ready_share_an_event(site):
    site.kernel.say("x" * 2000, rate=20_000)
    pieces = deltas(site.chat(stream=True))
    assert "".join(pieces) == "x" * 2000 and len(pieces) < 200


def test_tool_calls_and_their_results(site):
    site.kernel.say(f"Let me see.\n{CALL % 'Oslo'}\n{CALL % '東京'}")
    with site.client.chat.completions.stream(model="m", messages=HELLO, tools=[WEATHER]) as stream:
        streamed = stream.get_final_completion()
    for reply in (site.chat(tools=[WEATHER]), streamed):
        message = reply.choices[0].message
        assert (message.content, reply.choices[0].finish_reason) == ("Let me see.", "tool_calls")
        assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == ["Oslo", "東京"]
        assert len({call.id for call in message.tool_calls}) == 2 and json.dumps([WEATHER]) in site.kernel.prompts[0]
        first, second = (call.id for call in message.tool_calls)
        results = [result(second, "sun"), result(first, "rain")]
        for sent_back in (message, message.model_dump()):
            site.chat([*HELLO, sent_back, *results], tools=[WEATHER], max_tokens=1)
            assert f'{{"city": "東京"}}}}</tool_call>;tool:rain{first};tool:sun{second};' in site.kernel.prompts[-1]
    for wrong in (results[:1], [*results, result(first, "snow")], [results[0], result("other", "snow")]):
        with pytest.raises(openai.BadRequestError, match="answer each call's id once"):
            site.chat([*HELLO, message, *wrong], tools=[WEATHER])


def test_tool_choices(site):
    site.kernel.say(CALL % "a" + CALL % "b")
    message = site.chat(tools=[WEATHER], parallel_tool_calls=False).choices[0].message
    assert (message.content, len(message.tool_calls)) == (None, 1)
    assert site.chat(tools=[WEATHER], tool_choice="none").choices[0].message.tool_calls is None
    assert "weather" not in site.kernel.prompts[-1]
    cut = site.chat(tools=[WEATHER], max_tokens=20).choices[0]
    assert (cut.message.content, cut.message.tool_calls, cut.finish_reason) == (CALL[:20], None, "length")
    cut = site.chat(tools=[WEATHER], max_tokens=len(CALL) + 5).choices[0]
    assert (len(cut.message.tool_calls), cut.finish_reason) == (1, "length")


def test_neutral_options_parts_and_template_settings(site):
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "logit_bias": {}, "stop": None, "user": "u"}
    neutral |= {"store": True, "service_tier": "flex", "prediction": {"type": "content", "content": "a"}}
    messages = [{"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]}]
    messages[0]["content"][0]["cache_control"] = {"type": "ephemeral"}
    site.chat(messages, seed=-1, extra_body={"chat_template_kwargs": {"brief": True}}, **neutral)
    assert site.kernel.prompts == ["Be brief;system:a\nb;a:"]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"n": 257}, "n"),
        ({"n": True}, "n"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"best_of": 2}, "best_of"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        ({"logprobs": 0}, "logprobs"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"reasoning_effort": "great"}, "reasoning_effort"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ""}, "stop[0]"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools[0]"),
        ({"chat_template_kwargs": {"unread": 1}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"Call": 1}}, "chat_template_kwargs"),  # A word of the template's text.
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "", "x": 1}]}]}, "messages[0].content"),
        ({"messages": [*HELLO, result("unknown", "a")]}, "messages[1].tool_call_id"),
        ({"messages": [{"role": "user", "content": "a" * 5000}], "stream": True}, "messages"),
        *(({"prompt": prompt}, "prompt") for prompt in ([], [257], [-1], [1.0], [True], ["a", 7], 7, None)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_name_their_field(site, options, param):
    status, body = (
        site.fetch(TEXT, options) if "prompt" in options else site.fetch(CHAT, {"messages": HELLO, **options})
    )
    assert (status, body["error"]["param"], body["error"]["type"]) == (400, param, "invalid_request_error")
    assert not site.kernel.prompts


_WORDS = ["", "user", "assistant", "tool", "function", "text", "json_schema", "function_call", "tool_result", "{"]
_KEYS = ["role", "content", "type", "function", "name", "tool_calls", "tools", "format", "schema", "json"]
_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(_WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner),
    max_leaves=6,
)


@pytest.mark.parametrize("path", [path for path in ENDPOINTS if not path.endswith("count_tokens")])
@given(data=st.data())
def test_no_input_fails_the_server(server, path, data):
    kind = ENDPOINTS[path]
    options = data.draw(st.dictionaries(st.sampled_from(sorted(kind.model_fields)), _json, min_size=1, max_size=2))
    server.kernel.say("a", rate=20_000)
    prompt = {kind.PROMPT_FIELD: "a" if path == TEXT else HELLO}
    assert server.fetch(path, prompt | options | {"ignore_eos": False})[0] in (200, 400, 404)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (rb'{"prompt": "\ud800"}', 400, "not valid JSON"),
        (b'{"temperature": NaN}', 400, "not valid JSON"),
        (b'{"a":' * 64 + b"1" + b"}" * 64, 400, "a is unknown"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, 400, "limit of 64 levels"),
        (b"[" * MAX_BYTES, 400, "limit of 64 levels"),
        (b" " * (MAX_BYTES + 1), 413, "limit of 50,000 bytes"),
        ([b" " * MAX_BYTES, b" "], 413, "limit of 50,000 bytes"),  # A list is sent in chunks, with no length.
        ([b'\xef\xbb\xbf{"model": "m",\r\n', b'"prompt": "a"}'], 200, "Hello"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bodies(site, body, status, message):
    got, answer = site.fetch(TEXT, body)
    assert got == status and message in str(answer)


def test_a_body_that_never_comes_loses_its_place(site, monkeypatch):
    monkeypatch.setattr(bodies, "_ARRIVAL_S", 0.05)
    assert site.fetch(TEXT, b"{", {"Content-Length": "9"})[0] == 408


def test_other_routes_fail_in_the_same_shape(site):
    assert [site.fetch(path)[0] for path in ("/v1/embeddings", "/docs", CHAT)] == [404, 404, 405]
    with closing(http.client.HTTPConnection("127.0.0.1", site.port)) as connection:
        connection.request("HEAD", "/health")
        assert connection.getresponse().status == 200
    assert "POST /v1/completions" in site.fetch("/v1/embeddings", {})[1]["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "box.example"}, 200),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
    ids=str,
)
def test_pages_of_other_sites_are_kept_out(site, headers, status):
    assert site.fetch(TEXT, {"prompt": "a"}, headers)[0] == status


def test_a_key(tiny, tmp_path):
    with speaking(tiny("llama"), tmp_path, "{{ messages[0].content }}", api_key="sesame") as site:
        assert site.chat(extra_headers={"Host": "proxy.example"}).choices[0].message.content == "Hello"
        with pytest.raises(openai.AuthenticationError):
            site.client.with_options(api_key="sesam").models.list()
        for sent in ("", "sesame", "Basic sesame", "Bearer é"):
            assert site.fetch(TEXT, {"prompt": "a"}, {"Authorization": sent})[0] == 401
        assert [site.fetch(path)[0] for path in ("/", "/playground.js", "/health", "/metrics")] == [200, 200, 200, 401]
        assert 'status="401"} 4.0' in site.fetch("/metrics", None, {"Authorization": "Bearer sesame"})[1]


def test_documents_reach_a_template_that_reads_them_and_tools_one_that_does_not(tiny, tmp_path):
    with speaking(tiny("llama"), tmp_path, "<tool_call>{{ documents }}{{ messages[0].content }}") as site:
        site.chat(extra_body={"chat_template_kwargs": {"documents": [{"text": "d"}]}})
        assert site.kernel.prompts == ["<tool_call>[{'text': 'd'}]Hi"]
        site.chat(tools=[WEATHER])
        assert json.dumps(WEATHER["function"]) in site.kernel.prompts[1]


def test_a_broken_template_is_the_servers_fault_and_fails_only_chats(tiny, tmp_path, caplog):
    with speaking(tiny("llama"), tmp_path, "\n{% if %}") as site:
        assert "chat template, line 2" in caplog.text
        with pytest.raises(openai.InternalServerError, match="chat template, line 2"):
            site.chat()
        assert site.complete("a").choices[0].text == "Hello"


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_a_disconnect_cancels(site, stream):
    site.kernel.say("x" * 4000, rate=50)
    before = site.metric("requests_total", status="499")
    with ExitStack() as stack:

        def join(prompt, load):
            connection = stack.enter_context(closing(site.send(TEXT, {**body, "prompt": prompt})))
            until(lambda: site.load() == load)
            return connection

        body = {"max_tokens": 4000, "stream": stream}
        first, _, queued = join("a", (1, 0)), join("b", (2, 0)), join("c", (2, 1))
        with pytest.raises(openai.RateLimitError) as refused:
            site.chat()
        assert refused.value.response.headers["Retry-After"] == "1"
        queued.close()
        until(lambda: site.load() == (2, 0))
        join("d", (2, 1))
        first.close()
        until(lambda: site.load() == (2, 0))
    until(lambda: site.metric("requests_total", status="499") == before + 4)
    until(lambda: site.kernel._end < time.perf_counter())
    assert site.kernel.prompts == ["a", "b", "d"]


def test_a_device_error_fails_its_requests_and_shows_until_it_is_gone(site, monkeypatch):
    def broken():
        raise kogen.DeviceError("the card fell off the bus")

    monkeypatch.setattr(driver, "PROBE_S", 0.02)
    site.kernel.say("x" * 4000, rate=100)
    stream = site.chat(stream=True)
    with monkeypatch.context() as patch:
        for name in ("busy", "stop"):
            patch.setattr(site.kernel, name, broken)
        with pytest.raises(openai.APIError, match="fell off"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="fell off"):
            site.chat()
        status, health = site.fetch("/health")
        assert (status, health["status"], health["error"]) == (503, "failed", "the card fell off the bus")
        assert site.metric("replicas_ready") == 0
    until(lambda: site.fetch("/health")[0] == 200)
    assert site.chat(max_tokens=2).choices[0].message.content == "xx"


def test_metrics_count_tokens(site):
    names = [f"{kind}_tokens_total" for kind in ("prompt", "cached", "completion")]
    names += ["first_token_seconds_count", "request_seconds_count"]
    site.chat()
    before = [site.metric(name) for name in names]
    site.chat()
    assert [site.metric(name) - old for name, old in zip(names, before, strict=True)] == [10, 9, 6, 1, 1]


def test_the_playground_allows_nothing_from_outside(site):
    with closing(http.client.HTTPConnection("127.0.0.1", site.port)) as connection:
        connection.request("GET", "/")
        policy = connection.getresponse().headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'; script-src 'self';") and "unsafe" not in policy


def test_an_error_keeps_its_fields_on_the_way_from_a_replica():
    error = ApiError("full", "prompt", "code", 429)
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)
