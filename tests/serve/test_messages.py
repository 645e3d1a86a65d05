"""What only Anthropic's API has."""

import anthropic
import pytest
from api_clients import CITY, Messages, anthropic_client, call_text, checked
from servers import HELLO, REASONING_TEMPLATE, speaking

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": CITY}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with speaking(tiny("llama"), tmp_path_factory.mktemp("messages"), REASONING_TEMPLATE) as site:
        yield site


@pytest.fixture
def site(server):
    server.kernel.say("Hello")
    return server


def create(site, messages=HELLO, **fields):
    return anthropic_client(site).messages.create(**{"model": "m", "messages": messages, "max_tokens": 500, **fields})


def test_the_events_of_a_stream(site):
    site.kernel.say(f"<think>Hm.</think>So:{call_text('weather', city='Oslo' * 20)}", rate=1000)
    events = list(map(checked, create(site, tools=[WEATHER], stream=True)))
    outline = [getattr(event, "content_block", event).type for event in events if event.type != "content_block_delta"]
    blocks = [name for kind in ("thinking", "text", "tool_use") for name in (kind, "content_block_stop")]
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]
    deltas = [event.delta.type for event in events if event.type == "content_block_delta"]
    assert deltas.count("signature_delta") == 1 and deltas.count("input_json_delta") > 1


def test_why_a_message_stopped(site):
    site.kernel.say("<think>END</think>one END two")
    reply = create(site, stop_sequences=["z", "END"])
    assert (reply.content[-1].text, reply.stop_reason, reply.stop_sequence) == ("one ", "stop_sequence", "END")
    assert create(site, max_tokens=3).stop_reason == "max_tokens"
    assert create(site, [{"role": "user", "content": "a" * 4060}]).stop_reason == "model_context_window_exceeded"


def test_the_assistants_last_text_is_continued(site):
    for last, ending in [("Well,", "assistant:Well,"), ("", "user:Hi;assistant:")]:
        assert create(site, [*HELLO, {"role": "assistant", "content": last}]).content[0].text == "Hello"
        assert site.kernel.prompts[-1].endswith(ending)


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "high"),
        ({"thinking": {"type": "adaptive"}}, "medium"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
    ],
    ids=str,
)
def test_thinking_reaches_the_template(site, fields, thinks):
    create(site, **fields)
    assert site.kernel.prompts == [f"effort={thinks};user:Hi;assistant:" if thinks else "user:Hi;assistant:"]


def test_tokens_are_counted_as_a_reply_would_and_past_the_context(site):
    count, request = anthropic_client(site).messages.count_tokens, {"system": "Obey.", "tools": [WEATHER]}
    counted = count(model="m", messages=HELLO, **request).input_tokens
    long = count(model="m", messages=[{"role": "user", "content": "Hi" + "a" * 5000}], **request).input_tokens
    assert not site.kernel.prompts and long == counted + 5000
    assert Messages(site, False).ask(HELLO, **request).usage[0] == counted


def test_a_coding_agents_request(site):
    hint = {"cache_control": {"type": "ephemeral"}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "No."}], "is_error": True}
    call = {"type": "tool_use", "id": "t", "name": "weather", "input": {}}
    body = {
        "max_tokens": 32000,
        "temperature": 1,
        "system": [{"type": "text", "text": text, **hint} for text in "ab"],
        "messages": [
            *HELLO,
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "opaque"}, call]},
            {"role": "user", "content": [{"type": "text", "text": "Go on.", **hint}, result]},
        ],
        "tools": [{**WEATHER, "input_schema": {"$schema": "http://json-schema.org/draft-07/schema#", **CITY}, **hint}],
        "metadata": {"user_id": "session"},
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert site.fetch(f"{PATH}?beta=true", body, {"anthropic-beta": "any"})[0] == 200
    turns = f"system:a\nb;user:Hi;assistant:{call_text('weather')};tool:Error: No.;user:Go on.;assistant:"
    assert site.kernel.prompts[0].endswith(turns)


def test_models_and_other_routes(site):
    client = anthropic_client(site)
    assert [checked(model).id for model in client.models.list()] == ["m"]
    for ask in (lambda: create(site, model="other"), lambda: client.messages.batches.list()):
        with pytest.raises(anthropic.NotFoundError) as refused:
            ask()
        assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "not_found_error")


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"container": "c"}, "container is unknown"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]: the type 'web_search_2"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice: "),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management.edits[0]: "),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0]: the type 'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "messages[0]: only a message of the"),
        ({"messages": [{"role": "assistant", "content": []}]}, "messages has no message"),
        ({"messages": HELLO * 16385}, "the request has 16,385 content blocks"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_name_their_field(site, fields, start):
    status, body = site.fetch(PATH, {"messages": HELLO, **fields})
    assert (status, body["error"]["type"], site.kernel.prompts) == (400, "invalid_request_error", [])
    assert body["error"]["message"].startswith(start)
