"""What only `/v1/responses` has."""

import pytest
from api_clients import CITY, Responses, call_text
from servers import HELLO, REASONING_TEMPLATE, speaking

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with speaking(tiny("llama"), tmp_path_factory.mktemp("responses"), REASONING_TEMPLATE) as site:
        yield site


@pytest.fixture
def site(server):
    server.kernel.say("Hello")
    return server


def test_text_as_input_and_the_clients_own_stream_reader(site):
    site.kernel.say(f"<think>Hm.</think>So:{call_text('weather', city='Oslo')}")
    with site.client.responses.stream(model="m", instructions="Obey.", input="Hi", tools=[WEATHER]) as stream:
        reply = stream.get_final_response()
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call"]
    assert (reply.instructions, reply.tools[0].to_dict(), reply.store) == ("Obey.", WEATHER, False)
    assert site.kernel.prompts[0].endswith("system:Obey.;user:Hi;assistant:")
    result = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "rain"}
    assert site.fetch(PATH, {"input": [*HELLO, *(item.model_dump() for item in reply.output), result]})[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_coding_agents_request(site, stream):
    api = Responses(site, stream)
    fields = {
        "instructions": "Code.",
        "tools": [{"type": "namespace", "name": "mcp__maps__", "description": "Maps.", "tools": [WEATHER]}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"installation": "1"},
        "text": None,
    }
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be safe."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text} for text in "ab"]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
    ]
    site.kernel.say(call_text("mcp__maps__weather", city="Oslo"))
    said = api.ask(history, **fields)
    (call,), (prompt,) = said.history, site.kernel.prompts
    assert (call.namespace, call.name) == ("mcp__maps__", "weather")
    assert '"name": "mcp__maps__weather", "description": "Maps."' in prompt
    assert prompt.endswith("system:Code.;system:Be safe.;user:a\nb;assistant:")
    api.ask([*history, call, *api.results({call.call_id: [{"type": "input_text", "text": "rain"}]})], **fields)
    assert site.kernel.prompts[-1] == f"{prompt}{call_text('mcp__maps__weather', city='Oslo')};tool:rain;assistant:"


def test_only_allowed_tools_are_offered(site):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}
    Responses(site, False).ask(HELLO, tools=[WEATHER, {**WEATHER, "name": "secret"}], tool_choice=choice)
    assert "weather" in site.kernel.prompts[0] and "secret" not in site.kernel.prompts[0]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "c"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"text": {"format": {"type": "json_schema", "name": "s"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "great"}}, "reasoning.effort"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1]"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tools": [{**WEATHER, "colour": 1}]}, "tools[0].colour"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input[0].call_id"),
        ({"input": HELLO * 4097}, "input"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_name_their_field(site, fields, param):
    status, body = site.fetch(PATH, {"input": "Hi", **fields})
    assert (status, body["error"]["param"], site.kernel.prompts) == (400, param, [])
