"""The requests of the soak, each with the reply that it gets alone."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

from benchmarks.serving.client import Client, Received
from kogen.errors import KogenError

_WORDS = "the a moon river why how count write name seven café naïve 東京 story code quickly".split()  # noqa: SIM905
_SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "maxLength": 12},
        "count": {"type": "integer"},
        "odd": {"type": "boolean"},
    },
    "required": ["word", "count", "odd"],
    "additionalProperties": False,
}
# What agents add to a request. Each form of prompt gets those that the model takes.
_EXTRAS: dict[str, list[dict[str, Any]]] = {
    "prompt": [
        {"n": 2},
        {"logprobs": 2},
        {"logprobs": 1, "echo": True},
        {"structured_outputs": {"regex": "([a-z]{1,8} )+end"}},
    ],
    "messages": [
        {"n": 3},
        {"n": 2, "response_format": {"type": "json_object"}},
        {"logprobs": True, "top_logprobs": 3},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "note", "schema": _SCHEMA}}},
        {"tools": [{"type": "function", "function": {"name": "note"}}], "tool_choice": "required"},
    ],
}
_EXTRA_FIELDS = {name for listed in _EXTRAS.values() for extra in listed for name in extra}
_FORMAT = {"type": "json_schema", "schema": _SCHEMA}
# The other APIs, with their way to ask for a schema.
_SCHEMA_AT = {
    "/v1/messages": {"output_config": {"format": _FORMAT}},
    "/v1/responses": {"text": {"format": {**_FORMAT, "name": "note"}}},
}
_OTHER_API_SHARE = 0.3  # Of the chats.
_EXTRA_SHARE = 0.4


@dataclass(frozen=True)
class Case:
    body: dict[str, Any]
    alone: Received


def make_cases(client: Client, count: int, vocabulary: int, tokens: int, draw: random.Random) -> list[Case]:
    """Some go on from an earlier one and its reply. Text and chats are among them if the model takes those."""
    card, cases = client.card(), list[Case]()
    room = card["max_model_len"] - tokens - 1
    trials: dict[str, dict[str, Any]] = {
        "text": {"prompt": "a"},
        "chat": {"messages": [{"role": "user", "content": "a"}]},
    }
    short = {"model": card["id"], "max_tokens": 1}
    forms = [form for form, body in trials.items() if not client.ask(body | short).error]
    probes = {"prompt": {"prompt": [1]}, "messages": trials["chat"]}
    extras = {
        field: [one for one in listed if not client.ask({**probes[field], **one, **short}).error]
        for field, listed in _EXTRAS.items()
    }
    while len(cases) < count:
        body = {"model": card["id"], "max_tokens": draw.randint(1, tokens), "return_token_ids": True}
        body |= draw.choice([{"temperature": 0}, {"temperature": 0.9}, {"top_k": 40}, {"top_p": 0.8}])
        body["seed"] = draw.getrandbits(32)
        form, words = draw.choice(["ids", "turn", *forms]), " ".join(draw.choices(_WORDS, k=1 + tokens // 8))
        earlier = [case for case in cases if isinstance(case.body.get("prompt"), list)]
        if form == "text":
            body |= {"prompt": words, "stop": draw.sample("etaoin", 2)}
        elif form == "chat":
            body["messages"] = [{"role": "user", "content": words}]
        else:
            last = draw.choice(earlier) if form == "turn" and earlier else None
            history = last.body["prompt"] + last.alone.token_ids if last else []
            body["prompt"] = (history + draw.choices(range(vocabulary), k=draw.randint(1, tokens)))[: max(room, 1)]
        if form == "chat" and draw.random() < _OTHER_API_SHARE:
            constrains = any("response_format" in one for one in extras["messages"]) and draw.random() < _EXTRA_SHARE
            body = _for_api(draw.choice(list(_SCHEMA_AT)), body, constrains)
        elif (usable := extras["messages" if form == "chat" else "prompt"]) and draw.random() < _EXTRA_SHARE:
            body |= draw.choice(usable)
        alone = client.ask(body)
        if alone.error:
            raise KogenError(f"a request failed alone: {alone.error}")
        cases.append(Case(body, alone))
    return cases


def _for_api(path: str, chat: dict[str, Any], constrains: bool) -> dict[str, Any]:
    names = {"messages": "input", "max_tokens": "max_output_tokens"} if path == "/v1/responses" else {}
    body = {names.get(name, name): value for name, value in chat.items() if name != "return_token_ids"}
    return {"path": path, **body, **(_SCHEMA_AT[path] if constrains else {})}


def features_of(case: Case) -> list[str]:
    """Its fields and its route, as far as a plain request lacks them."""
    routes = [case.body["path"]] if "path" in case.body else []
    return [*routes, *(name for name in case.body if name in _EXTRA_FIELDS)]
