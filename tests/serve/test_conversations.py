"""What holds in all three chat APIs, whole and streamed. The engine is real and its kernel is scripted."""

import re

import anthropic
import openai
import pytest
from api_clients import APIS, CITY, Said, call_text
from servers import HELLO, REASONING_TEMPLATE, speaking, until

import kogen
from kogen.serve import driver

THOUGHT = "<think>Try {}.</think>"
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with speaking(tiny("llama"), tmp_path_factory.mktemp("apis"), REASONING_TEMPLATE, api_keys=("one", "two")) as site:
        yield site


@pytest.fixture(params=APIS)
def kind(request):
    return APIS[request.param]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def api(server, kind, request):
    server.kernel.say("Hello")
    yield kind(server, request.param)
    until(lambda: not server.server._completions._taken)


@pytest.fixture
def whole(server, kind):
    server.kernel.say("Hello")
    return kind(server, False)


def test_reasoning_comes_apart_from_the_answer_and_is_taken_back(api):
    api.site.kernel.say(f"{THOUGHT}é東\u2028!")
    said = api.ask(HELLO, **api.effort("high"))
    assert said == Said("Try {}.", "é東\u2028!", [], "stop")
    prompt, reply, reasoning = said.usage
    assert api.site.kernel.prompts == ["effort=high;user:Hi;assistant:"] and prompt == 30
    assert reply == len(THOUGHT) + 10 and len("Try {}.") <= reasoning <= len(THOUGHT)
    api.ask([*HELLO, *said.history, *HELLO])
    assert api.site.kernel.prompts[-1].endswith(f"user:Hi;assistant:{THOUGHT}é東\u2028!;user:Hi;assistant:")


def test_a_tool_loop(api):
    calls = [("weather", {"city": "Oslo"}), ("unknown", {"city": "東京"})]
    api.site.kernel.say(f"{THOUGHT}Let me see.\n" + "\n".join(call_text(name, **given) for name, given in calls))
    tools = [api.tool("weather", strict=True, description="It tells.")]
    said = api.ask(HELLO, tools=tools)
    assert said == Said("Try {}.", "Let me see.", calls, "tool_calls") and len(set(said.ids)) == 2
    assert '{"name": "weather", "description": "It tells.", "parameters": {"type"' in api.site.kernel.prompts[0]
    assert "strict" not in api.site.kernel.prompts[0]

    api.site.kernel.say("Wet.")
    first, second = said.ids
    history = [*HELLO, *said.history]
    assert api.ask([*history, *api.results({second: "sun", first: "rain"})], tools=tools).text == "Wet."
    turn = f"{THOUGHT}Let me see." + "".join(call_text(name, **given) for name, given in calls)
    assert api.site.kernel.prompts[0].endswith(f"user:Hi;assistant:{turn};tool:rain;tool:sun;assistant:")
    for wrong in ({first: "rain"}, {first: "rain", "other": "sun"}):
        with pytest.raises(REFUSED, match="answer each call's id once"):
            api.ask([*history, *api.results(wrong)], tools=tools)


def test_one_call_at_most(api):
    api.site.kernel.say(call_text("weather", city="a") + call_text("weather", city="b"))
    said = api.ask(HELLO, tools=[api.tool("weather")], **api.one_call())
    assert said == Said("", "", [("weather", {"city": "a"})], "tool_calls")


@pytest.mark.parametrize("limit", [1, 10, 30, 72, 200])
def test_a_reply_is_taken_back_wherever_it_was_cut(api, limit):
    reply = THOUGHT + call_text("weather", city="Oslo")
    api.site.kernel.say(reply, rate=20_000)
    tools = [api.tool("weather")]
    said = api.ask(HELLO, tools=tools, **{api.LIMIT: limit})
    assert said.finish == ("length" if limit < len(reply) else "tool_calls")
    assert len(said.calls) == (limit > len(reply) or (api.stream and limit == 72))
    assert api.ask([*HELLO, *said.history, *HELLO], tools=tools).calls
    if said.ids:
        assert api.ask([*HELLO, *said.history, *api.results(dict.fromkeys(said.ids, "bad"))], tools=tools).calls


@pytest.mark.parametrize("value", ['"a\\d"', '"line\nline"', '"say "hi" now"', "[[1, 2"], ids=repr)
def test_no_client_can_mend_a_malformed_call_that_a_stream_has_begun(server, kind, value):
    server.kernel.say(f'<tool_call>{{"name": "weather", "arguments": {{"city": "Oslo", "note": {value}', rate=20_000)
    api = kind(server, True)
    tools = [api.tool("weather")]
    if kind is APIS["messages"]:
        with pytest.raises((ValueError, anthropic.APIError), match=r"line 1 column|call of weather is malformed"):
            api.ask(HELLO, tools=tools)
        return
    said = api.ask(HELLO, tools=tools)
    ((_, arguments),) = said.calls
    outside = re.sub(r'"[^"]*"', "", arguments)  # LangChain closes what is open, and gives up on a bracket too many.
    assert '"' not in outside and outside.count("]") > outside.count("[") and value in said.text
    server.kernel.say("Sorry.")
    assert api.ask([*HELLO, *said.history, *api.results({said.ids[0]: "bad"})], tools=tools).text == "Sorry."


def test_arguments_that_are_nested_too_deeply_come_back_as_text(server):
    call = {"id": "a", "function": {"name": "f", "arguments": '{"a":' + "[" * 800 + "]" * 800 + "}"}}
    server.kernel.say("Hello")
    server.chat([*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO])
    assert '{"arguments": "{' in server.kernel.prompts[0]


def test_an_empty_reply_is_taken_back(api):
    api.site.kernel.say("")
    said = api.ask(HELLO)
    assert said == Said("", "", [], "stop") == api.ask([*HELLO, *said.history, *HELLO])
    assert "user:Hi;assistant:;user:Hi" in api.site.kernel.prompts[-1]


def test_an_overlong_prompt_gets_the_error_that_agents_look_for(api):
    with pytest.raises(REFUSED) as refused:
        api.ask([{"role": "user", "content": "a" * 5000}], **api.effort("low"))
    error = refused.value.body.get("error", refused.value.body)
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith("prompt is too long: 5027 tokens > 4095 maximum. This model's maximum context")
    if isinstance(refused.value, openai.APIError):
        assert (error["code"], error["param"]) == ("context_length_exceeded", api.PROMPT)


def test_what_no_grammar_can_hold_is_refused_by_its_place(whole):
    broken = {**CITY, "properties": {"city": {"$ref": "#/nowhere"}}}
    for fields, message in [
        (whole.schema(broken), r"format\.(json_schema\.)?schema: "),
        ({"tools": [whole.tool("weather", broken, strict=True)]}, r"tools\[0\]"),
        ({"tool_choice": whole.REQUIRED}, "tool_choice: a call is required, but there are no tools"),
        ({"tools": [whole.tool("weather")], "tool_choice": whole.forcing("other")}, "no tool is named"),
        ({**whole.schema(CITY), "ignore_eos": True}, "leave out ignore_eos"),
        ({**whole.schema(CITY), "min_tokens": 2}, "leave out min_tokens"),
        ({**whole.schema(CITY), "guided_regex": "a"}, "and guided_regex both"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex: "),
    ]:
        with pytest.raises(REFUSED, match=message):
            whole.ask(HELLO, **fields)
    assert not whole.site.kernel.prompts


def test_a_device_error_ends_a_stream_so_that_its_client_raises(server, kind, monkeypatch):
    def busy():
        if server.kernel._orders and server.server._completions._metrics.running._value.get():
            raise kogen.DeviceError("the card fell off the bus")
        return True

    monkeypatch.setattr(driver, "PROBE_S", 0.02)
    server.kernel.say("x" * 4000, rate=100)
    with monkeypatch.context() as patch, pytest.raises((openai.APIError, anthropic.APIError), match="fell off") as got:
        patch.setattr(server.kernel, "busy", busy)
        kind(server, True).ask(HELLO)
    assert getattr(got.value, "status_code", 200) == 200
    until(lambda: server.fetch("/health")[0] == 200)


def test_only_the_same_user_shares_a_partial_prefix(whole, server):
    server.forget()

    def cached(text, user):
        return whole.ask([{"role": "user", "content": text}], **whole.effort("low"), **whole.user(user)).cached

    shared = len("effort=low;user:pin=4")
    assert [cached("pin=47", "a"), cached("pin=48", "b"), cached("pin=49", "a")] == [0, 0, shared]
    assert [cached("pin=47", ""), cached("pin=48", "")] == [0, 0]


def test_a_known_answer_does_not_give_away_its_reasoning(server):
    api, first = APIS["chat"](server, False), len("user:Hi;assistant:")
    server.kernel.say("<think>pin=4711</think>Yes")

    def cached(thought):
        api.ask(HELLO)
        return api.ask([*HELLO, {"role": "assistant", "content": "Yes", "reasoning": thought}, *HELLO]).cached

    assert [cached(guess) for guess in ("pin=4", "pin=5", "pin=471")] == [first] * 3
    assert cached("pin=4711") == first + len("<think>pin=4711</think>Yes")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "two"}, 200),
        ({"Authorization": "Bearer one"}, 200),
        ({"Authorization": "Bearer stale", "x-api-key": "one"}, 200),
        ({"x-api-key": "on"}, 401),
        ({"x-api-key": ""}, 401),
    ],
    ids=str,
)
def test_a_key_goes_in_either_header(whole, headers, status):
    got, body = whole.site.fetch(whole.PATH, {whole.PROMPT: HELLO}, headers)
    assert got == status and (status == 200 or body["error"]["type"] == "authentication_error")
    assert (body.get("type") == "error") == (status == 401 and whole.PATH == "/v1/messages")


def test_a_key_has_one_scope_in_both_headers(whole):
    def cached(headers):
        whole.site.fetch(whole.PATH, {whole.PROMPT: [{"role": "user", "content": whole.PATH}]}, headers)
        return any(order.position for order, _ in whole.site.kernel._orders.values())

    sent = [{"x-api-key": "one"}, {"x-api-key": "two"}, {"Authorization": "Bearer one"}]
    assert [cached(headers) for headers in sent] == [False, False, True]
