"""A streamed reply under a JSON schema, against a free one of the same length."""

from __future__ import annotations

import json
import statistics
from contextlib import closing
from typing import Any

from benchmarks.serving.client import Client, Received, started
from kogen.errors import KogenError


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_TEXT = {"type": "string"}
SCHEMA = _record(
    name=_TEXT,
    age={"type": "integer", "minimum": 0, "maximum": 120},
    occupation=_TEXT,
    employed={"type": "boolean"},
    education={"enum": ["school", "college", "university"]},
    address=_record(street=_TEXT, city=_TEXT, country=_TEXT),
    hobbies={"type": "array", "items": _TEXT, "minItems": 2, "maxItems": 4},
    biography={"type": "string", "maxLength": 300},
)
_PROMPT = f"Invent a person, and describe them in JSON with these keys: {', '.join(SCHEMA['properties'])}."


def _response_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": schema, "strict": True}}
    }


def _ask(client: Client, body: dict[str, Any]) -> Received:
    if (reply := client.ask(body)).error:
        raise KogenError(reply.error)
    return reply


def _compare(client: Client, body: dict[str, Any], schemas: list[dict[str, Any]]) -> dict[str, Any]:
    """The two take turns. Each is timed from its request's first byte to its reply's last."""
    pairs = []
    for seed, schema in enumerate(schemas):
        bound = _ask(client, {**body, "seed": seed, **_response_format(schema)})
        if bound.finish_reason == "stop" and list(json.loads(bound.text)) != SCHEMA["required"]:
            raise KogenError(f"a reply does not meet the schema: {bound.text}")
        free = _ask(client, {**body, "seed": seed, "max_tokens": len(bound.token_ids), "ignore_eos": True})
        pairs.append((bound, free))
    return {
        "tokens": statistics.median(len(bound.token_ids) for bound, _ in pairs),
        "tokens_per_s": statistics.median(len(bound.token_ids) / bound.total_s for bound, _ in pairs),
        "free_tokens_per_s": statistics.median(len(free.token_ids) / free.total_s for _, free in pairs),
        "share": statistics.median(free.total_s / bound.total_s for bound, free in pairs),
        "least_share": min(free.total_s / bound.total_s for bound, free in pairs),
        "first_token_ms": 1e3 * statistics.median(bound.first_s for bound, _ in pairs),
        "free_first_token_ms": 1e3 * statistics.median(free.first_s for _, free in pairs),
    }


def under_a_schema(model: str, device: str, most_tokens: int, repeats: int) -> dict[str, Any]:
    """The model needs a chat template. A `new_schema` is compiled for its request, and finds no lexer built."""
    with started("kogen", "serve", model, "--port=0", f"--device={device}") as (_, port), closing(Client(port)) as one:
        card = one.card()
        greedy = {"model": card["id"], "messages": [{"role": "user", "content": _PROMPT}], "temperature": 0}
        greedy |= {"max_tokens": most_tokens, "stream": True, "return_token_ids": True}
        first = _ask(one, {**greedy, **_response_format(SCHEMA)})
        return {
            "device": card["device"],
            "first_request_s": first.total_s,
            "reply": first.text,
            "greedy": _compare(one, greedy, [SCHEMA] * repeats),
            "sampled": _compare(one, {**greedy, "temperature": 0.7, "top_k": 50, "top_p": 0.9}, [SCHEMA] * repeats),
            "new_schema": _compare(one, greedy, [{**SCHEMA, "title": f"Person {n}"} for n in range(repeats)]),
        }
