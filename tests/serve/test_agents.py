"""The official clients, agent frameworks and guidellm, with their defaults, against a live server.

Its kernel is scripted, so each request's grammar is compiled but not needed. In test_real_replies.py it is.
"""

import asyncio
import json
import socket
import subprocess
import sys
from functools import partial

import anthropic
import openai
import pydantic
import pytest
from api_clients import call_text
from servers import REASONING_TEMPLATE, speaking

QUESTION, THOUGHT = "Is it wet in Oslo?", '<think>Perhaps {"city": "Rome"}.</think>'
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Report(pydantic.BaseModel):
    """What the weather is."""

    city: str = pydantic.Field(description="Where.")
    wet: bool
    degrees: list[float] | None = None


REPORT = Report(city="Oslo", wet=True, degrees=[3.5])


def weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"rain in {city}"


def model(prompt):
    """It calls the tool unless it has the result, and then reports: by a tool if one is offered for that."""
    if '"name": "weather"' in prompt and "tool:rain in Oslo" not in prompt:
        return THOUGHT + call_text("weather", city="Oslo")
    reporting = next((name for name in ("final_result", "Report") if f'"name": "{name}"' in prompt), None)
    return THOUGHT + (call_text(reporting, **REPORT.model_dump()) if reporting else REPORT.model_dump_json())


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with speaking(tiny("llama"), tmp_path_factory.mktemp("agents"), REASONING_TEMPLATE) as site:
        yield site


@pytest.fixture
def site(server, monkeypatch):
    """The clients find it through their usual variables. A test fails if one tries another host."""
    others, resolve, connect = [], socket.getaddrinfo, socket.socket.connect

    def check(host):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise OSError("the tests keep to loopback")

    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest, **named: check(host) or resolve(host, *rest, **named)
    )
    monkeypatch.setattr(
        socket.socket, "connect", lambda own, to: (isinstance(to, tuple) and check(to[0])) or connect(own, to)
    )
    urls = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
    for name, value in (QUIET | urls | {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}).items():
        monkeypatch.setenv(name, value)
    server.kernel.say(model, rate=20_000)
    yield server
    assert not others


def assert_one_loop(site):
    first, second = site.kernel.prompts
    assert QUESTION in first and second.startswith(first) and "tool:rain in Oslo" in second


class Weather(pydantic.BaseModel):
    city: str


def test_openais_chat_completions(site):
    messages, tools = [{"role": "user", "content": QUESTION}], [openai.pydantic_function_tool(Weather, name="weather")]
    with openai.OpenAI() as client:
        ask = partial(client.chat.completions.parse, model="m", tools=tools, response_format=Report)
        message = ask(messages=messages).choices[0].message
        (call,) = message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": weather(call.function.parsed_arguments.city)}
        assert ask(messages=[*messages, message, result]).choices[0].message.parsed == REPORT
    assert_one_loop(site)


def test_openais_responses(site):
    items, tools = [{"role": "user", "content": QUESTION}], [openai.pydantic_function_tool(Weather, name="weather")]
    with openai.OpenAI() as client:
        ask = partial(client.responses.parse, model="m", tools=tools, text_format=Report)
        items += ask(input=items).output
        output = weather(items[-1].parsed_arguments.city)
        items.append({"type": "function_call_output", "call_id": items[-1].call_id, "output": output})
        assert ask(input=items).output_parsed == REPORT
    assert_one_loop(site)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner(site, stream):
    request = {"model": "m", "max_tokens": 500, "messages": [{"role": "user", "content": QUESTION}], "stream": stream}
    with anthropic.Anthropic() as client:
        runner = client.beta.messages.tool_runner(**request, tools=[anthropic.beta_tool(weather)], output_format=Report)
        assert runner.until_done().parsed_output == REPORT
    assert_one_loop(site)


@pytest.mark.full
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["responses", "chat"])
def test_the_openai_agents_sdk(site, api, stream):
    agents = pytest.importorskip("agents")

    async def run():
        async with openai.AsyncOpenAI() as client:
            kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
            tools = [agents.function_tool(weather)]
            agent = agents.Agent("a", instructions="Help.", model=kind("m", client), tools=tools, output_type=Report)
            if not stream:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == REPORT
    assert_one_loop(site)
    assert api == "chat" or THOUGHT in site.kernel.prompts[1]


@pytest.mark.full
def test_the_openai_agents_sdk_with_only_a_models_name(site):
    agents = pytest.importorskip("agents")
    agent = agents.Agent("a", model="m", tools=[agents.function_tool(weather)], output_type=Report)
    assert asyncio.run(agents.Runner.run(agent, QUESTION)).final_output == REPORT
    assert_one_loop(site)


LANGCHAIN = {
    "chat": ("openai:m", {}),
    "responses": ("openai:m", {"use_responses_api": True}),
    "messages": ("anthropic:m", {}),
}


@pytest.mark.full
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("api", LANGCHAIN)
def test_langchain(site, api, streaming):
    pytest.importorskip("langchain")
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model
    from langchain_core.exceptions import ContextOverflowError

    name, options = LANGCHAIN[api]
    chat = init_chat_model(name, **options, **({"streaming": True} if streaming else {}))
    result = create_agent(chat, [weather], response_format=Report).invoke({"messages": [("user", QUESTION)]})
    assert result["structured_response"] == REPORT
    assert_one_loop(site)
    assert chat.with_structured_output(Report).invoke(QUESTION) == REPORT
    with pytest.raises(ContextOverflowError):
        chat.invoke("a" * 5000)


@pytest.mark.full
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(site, provider, stream):
    ai = pytest.importorskip("pydantic_ai")

    async def run(prompt, output_type=Report):
        async with ai.Agent(f"{provider}:m", tools=[weather], output_type=output_type) as agent:
            if not stream:
                return (await agent.run(prompt)).output
            async with agent.run_stream(prompt) as result:
                return await result.get_output()

    assert asyncio.run(run(QUESTION)) == REPORT
    assert_one_loop(site)
    assert THOUGHT in site.kernel.prompts[1]
    with pytest.raises(ai.exceptions.ModelContextWindowExceededError):
        asyncio.run(run("a" * 5000))


@pytest.mark.full
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm(site, tmp_path, path):
    pytest.importorskip("guidellm")
    site.kernel.say("x" * 100)
    options = {
        "backend": f"kind=openai_http,target={site.url},request_format={path}",
        "tokenizer": f"kind=huggingface_auto,model={site.kernel.folder}",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=12",
        "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
    }
    command = [sys.executable, "-m", "guidellm", "run", *(f"--{name}={value}" for name, value in options.items())]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and not requests["incomplete"]
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 12
