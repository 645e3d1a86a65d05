"""Prints, as JSON, the CPU time and memory that the server spends on reading large requests, under a memory cap."""

import json
import resource
import time
import tracemalloc

import psutil

from kogen.engine.reuse import CacheScope, ChatTurn
from kogen.serve.apis.endpoints import ENDPOINTS
from kogen.serve.bodies import parse_object
from kogen.serve.refusals import ApiError

HI = {"role": "user", "content": "Hi"}
TEXT = {"type": "text", "text": "x"}
CAP_BYTES = 256 << 20


def tools(count, **more):
    return {"tools": [{"type": "function", "function": {"name": f"f{n}", **more}} for n in range(count)]}


def calls(count, arguments="{}"):
    return [{"id": str(n), "function": {"name": "f", "arguments": arguments}} for n in range(count)]


def answered(count, arguments="{}"):
    results = [{"role": "tool", "tool_call_id": str(n), "content": "x"} for n in reversed(range(count))]
    return {"messages": [{"role": "assistant", "tool_calls": calls(count, arguments)}, *results]}


def nested(levels):
    return [nested(levels - 1)] if levels else 0


# Each is under 2 MiB, and what its refusal must say.
TOO_MUCH = {
    "tools": (lambda: tools(30_000), "30,000 tools, more than the limit of 512"),
    "messages": (lambda: {"messages": [HI] * 60_000}, "60,000 messages, more than the limit of 4,096"),
    "calls": (lambda: {"messages": [{"role": "assistant", "tool_calls": calls(30_000)}]}, "30,000 tool calls"),
    "arrays": (lambda: {"metadata": [[]] * 690_000}, "limit of 100,000"),
    "nested arrays": (lambda: {"metadata": [nested(50)] * 20_000}, "limit of 100,000"),
    "arrays in arguments": (lambda: answered(7, '{"a":[' + "[]," * 99_000 + "0]}"), "limit of 100,000"),
    "arrays after strings": (lambda: {"metadata": [""] * 500_000 + [[]] * 100_000}, "limit of 100,000"),
    "depth": (lambda: {"metadata": [0] * 1_000_000 + [nested(70)]}, "limit of 64 levels"),
    "stops": (lambda: {"stop": ["a"] * 500_000}, "at most 16"),
    "a long stop": (lambda: {"stop": "a" * 2_000_000}, "at most 256"),
    "unknown fields": (lambda: {f"k{n}": 0 for n in range(170_000)}, "k0 is unknown"),
    "unknown fields of a message": (lambda: {"messages": [HI | {f"k{n}": 0 for n in range(170_000)}]}, "k0 is unknown"),
    "choices": (lambda: {"n": 10**9}, "1,000,000,000 choices, more than the limit of 256"),
    "prompts": (lambda: {"path": "/v1/completions", "messages": None, "prompt": [""] * 600_000}, "600,000 choices"),
    "items": (lambda: {"path": "/v1/responses", "messages": None, "input": [HI] * 60_000}, "60,000 items"),
    "blocks": (
        lambda: {"path": "/v1/messages", "messages": [HI | {"content": [TEXT] * 60_000}]},
        "60,000 content blocks",
    ),
}
GROWING = {
    "tools": lambda times: tools(50 * times, parameters={f"p{n}": {"type": "string"} for n in range(20)}),
    "messages": lambda times: {"messages": [HI, {"role": "assistant", "content": "x" * 200}] * 200 * times},
    "calls": lambda times: answered(400 * times),
    "parts": lambda times: {"messages": [HI | {"content": [TEXT] * 4000 * times}]},
    "blocks": lambda times: {"path": "/v1/messages", "messages": [HI | {"content": [TEXT] * 1600 * times}]},
}


def read(body):
    try:
        fields = parse_object(body, "the request")
        chat = ENDPOINTS[fields.pop("path", "/v1/chat/completions")].read(fields).asks()[0].prompt
    except ApiError as error:
        return str(error)
    ChatTurn(CacheScope(), [], chat.messages, chat.tools)
    return None


def cost(fields, repeats):
    body, seconds = json.dumps({"model": "m", "messages": [HI], **fields}, separators=(",", ":")).encode(), []
    for _ in range(repeats):
        start = time.process_time()
        refusal = read(body)
        seconds.append(time.process_time() - start)
    return body, {"body_bytes": len(body), "seconds": min(seconds), "refusal": refusal}


def cost_with_memory(fields):
    body, figures = cost(fields, 3)
    tracemalloc.start()
    read(body)
    figures["peak_bytes"] = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return figures


if __name__ == "__main__":
    cap = psutil.Process().memory_info().vms + CAP_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    refused = {name: cost(make(), 1)[1] for name, (make, _) in TOO_MUCH.items()}
    growing = {name: [cost_with_memory(make(times)) for times in (1, 10)] for name, make in GROWING.items()}
    print(json.dumps({"refused": refused, "growing": growing}, indent=1))
