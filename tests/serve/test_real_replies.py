"""Grammars and log-probabilities over HTTP, from a real kernel. Its model is random, so only a grammar makes sense."""

import json
import re

import pytest
from api_clients import APIS, CITY, checked
from checkpoints import copy_with
from runners import split_options
from servers import HELLO, serving
from tokenizer_files import BOS, add_tokenizer

import kogen
from kogen.serve.local import LocalBackend

pytestmark = [
    pytest.mark.filterwarnings("ignore:deprecated"),  # What the client says of /v1/completions.
    pytest.mark.usefixtures("few_blocks"),
]
# The simulator is slow, so a prompt shows little more than the tools' names.
TEMPLATE = (
    "{# <tool_call> tool_calls #}{% for tool in tools or () %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.content }};{% endfor %}"
)
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return add_tokenizer(copy_with(tiny("llama"), tmp_path_factory.mktemp("real") / "m", eos_token_id=BOS), TEMPLATE)


@pytest.fixture(scope="module")
def site(folder, device):
    with serving(LocalBackend.load(*split_options(str(folder), device=device, batch=4))) as site:
        yield site


@pytest.fixture(scope="module")
def engine(folder, device):
    with kogen.load(folder, device=device) as engine:
        yield engine


@pytest.mark.parametrize(
    "name", ["chat", *(pytest.param(name, marks=pytest.mark.full) for name in ("responses", "messages"))]
)
def test_a_forced_call_and_then_an_answer_in_a_schema(site, name):
    api = APIS[name](site, stream=True)
    tools, cities = [api.tool("f"), api.tool("g", strict=True)], [{"city": "Oslo"}, {"city": "東京"}]
    said = api.ask(HELLO, tools=tools, tool_choice=api.forcing("g"), seed=1)
    ((called, arguments),) = said.calls
    assert (called, said.text, said.finish) == ("g", "", "tool_calls") and arguments in cities
    answer = api.ask([*HELLO, *said.history, *api.results({said.ids[0]: "a"})], **api.schema(CITY), seed=1)
    assert json.loads(answer.text) in cities and answer.finish == "stop"


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[a-c]{2}\d"}}, r"[a-c]{2}\d"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [yz]'}}, "x[yz]"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_json": '{"type": "boolean"}'}, r"\s*(true|false)\s*"),
    ],
    ids=str,
)
def test_vllms_fields_hold_every_choice(site, fields, pattern):
    reply = site.complete("a", n=2, seed=0, extra_body=fields)
    assert [bool(re.fullmatch(pattern, one.text)) and one.finish_reason for one in reply.choices] == ["stop"] * 2


def test_choices_have_the_next_seeds_and_the_engines_logprobs(site, engine):
    reply = checked(site.chat(n=2, seed=5, max_tokens=3, logprobs=True, top_logprobs=2, extra_body=IDS))
    for seed, choice in enumerate(reply.choices, 5):
        own = engine.generate(HELLO, max_tokens=3, temperature=1, seed=seed, logprobs=2)
        assert choice.token_ids == own.token_ids
        for sent, entry in zip(choice.logprobs.content, own.logprobs, strict=True):
            assert (bytes(sent.bytes), sent.logprob) == (entry.bytes, entry.logprob)
            assert [other.logprob for other in sent.top_logprobs] == [other.logprob for other in entry.top]
    assert reply.choices[0].token_ids != reply.choices[1].token_ids


def test_an_echo_has_the_prompts_logprobs_whole_and_streamed(site, engine):
    request = {"prompt": "aéb", "echo": True, "logprobs": 1, "temperature": 0, "extra_body": {"guided_regex": "xy"}}
    own = engine.generate("aéb", max_tokens=1, prompt_logprobs=1).prompt_logprobs
    (choice,) = site.complete(**request).choices
    found = choice.logprobs
    assert (choice.text, found.text_offset) == ("aébxy", [0, 0, 1, 1, 2, 3, 4, 5])
    assert found.tokens[1:5] == ["a", r"bytes:\xc3", r"bytes:\xa9", "b"]
    assert found.token_logprobs[:5] == [entry.logprob for entry in own] and found.top_logprobs[0] is None
    assert [max(top.values()) for top in found.top_logprobs[1:5]] == [entry.top[0].logprob for entry in own[1:]]
    chunks = [chunk.choices[0].logprobs.to_dict() for chunk in site.complete(**request, stream=True)]
    assert {key: [item for chunk in chunks for item in chunk[key]] for key in chunks[0]} == found.to_dict()


@pytest.mark.parametrize("stream", [False, True])
def test_the_logprobs_of_a_response_are_those_of_its_text(site, stream):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 3, "guided_regex": "yes"}
    (message,) = APIS["responses"](site, stream).ask(HELLO, **fields).history
    assert [(one.token, len(one.top_logprobs)) for one in message.content[0].logprobs] == [(one, 3) for one in "yes"]


def test_a_stop_token_ends_a_reply_but_not_before_min_tokens(site):
    def reply(**fields):
        (choice,) = site.complete(
            "a", logit_bias={"7": 100}, extra_body={"stop_token_ids": [7], **IDS, **fields}
        ).choices
        return len(choice.token_ids), choice.token_ids.index(7), choice.finish_reason

    assert (reply(), reply(min_tokens=2)) == ((1, 0, "stop"), (3, 2, "stop"))
