"""Starts a server on loopback, and talks to it."""

from __future__ import annotations

import http.client
import json
import os
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.turns import python
from kogen.errors import KogenError
from kogen.serve.settings import KEY_VARIABLE, KEYS_VARIABLE

_TIMEOUT_S = 300.0


@dataclass
class Received:
    """Two are equal if the replies are. Times count from the sending of the request."""

    status: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    reasoning: str = ""
    calls: str = ""  # Their names and arguments, in order.
    logprobs: list[float | None] = field(default_factory=list)
    later_choices: dict[int, list[int]] = field(default_factory=dict)  # The token ids of each but the first.
    events: int = field(default=0, compare=False)
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    first_s: float = field(default=0.0, compare=False)
    total_s: float = field(default=0.0, compare=False)

    def add(self, data: Mapping[str, Any]) -> None:
        self.events += 1
        self.error = data["error"]["message"] if data.get("error") else self.error
        usage = data.get("usage") or {}
        self.prompt_tokens = usage.get("prompt_tokens", data.get("input_tokens", self.prompt_tokens))
        self.cached_tokens = usage.get("prompt_tokens_details", {}).get("cached_tokens", self.cached_tokens)
        if "choices" not in data:
            return self._add_blocks(data)
        for choice in data["choices"]:
            if choice["index"]:
                self.later_choices.setdefault(choice["index"], []).extend(choice.get("token_ids", ()))
                continue
            message = choice.get("delta") or choice.get("message") or {"content": choice["text"]}
            self.text += message["content"] or ""
            self.reasoning += message.get("reasoning", "")
            self.calls += "".join(text for call in message.get("tool_calls", ()) for text in call["function"].values())
            self.token_ids += choice.get("token_ids", ())
            self.finish_reason = choice["finish_reason"]
            if found := choice["logprobs"]:
                self.logprobs += found.get("token_logprobs", [entry["logprob"] for entry in found.get("content", ())])
        return None

    def _add_blocks(self, data: Mapping[str, Any]) -> None:
        """The answer's text and its ending, from an event or a whole reply of `/v1/messages` or `/v1/responses`."""
        kind = data.get("type", data.get("object"))
        if kind == "message":
            self.text, self.finish_reason = "".join(one.get("text", "") for one in data["content"]), data["stop_reason"]
        elif kind in ("content_block_delta", "message_delta"):
            self.text += data["delta"].get("text", "")
            self.finish_reason = data["delta"].get("stop_reason")
        elif kind == "response":
            parts = (part for item in data["output"] if item["type"] == "message" for part in item["content"])
            self.text, self.finish_reason = "".join(part["text"] for part in parts), data["status"]
        elif kind == "response.output_text.delta":
            self.text += data["delta"]
        elif kind in ("response.completed", "response.incomplete"):
            self.finish_reason = data["response"]["status"]


class Client:
    """One connection, kept open between requests."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_S)

    def send(self, body: Mapping[str, Any] | bytes) -> None:
        """A `path` in the body names the route, if that is not one of the completions."""
        path = "/v1/completions"
        if isinstance(body, Mapping):
            fields = dict(body)
            path = fields.pop("path", "/v1/chat/completions" if "messages" in fields else path)
            body = json.dumps(fields).encode()
        self._connection.request("POST", path, body, {"Content-Type": "application/json"})

    def ask(self, body: Mapping[str, Any] | bytes, most_events: int | None = None) -> Received:
        """After `most_events` of a stream it hangs up."""
        start = time.perf_counter()
        self.send(body)
        with self._connection.getresponse() as response:
            received = Received(response.status)
            if response.headers["Content-Type"] != "text/event-stream":
                received.add(json.load(response))
            for line in response:
                if line.startswith(b"data: {"):
                    received.first_s = received.first_s or time.perf_counter() - start
                    received.add(json.loads(line.removeprefix(b"data: ")))
                    if received.events == most_events:
                        self.close()
                        break
        received.total_s = time.perf_counter() - start
        return received

    def get(self, path: str) -> str:
        self._connection.request("GET", path)
        return self._connection.getresponse().read().decode()

    def card(self) -> dict[str, Any]:
        return dict(json.loads(self.get("/v1/models"))["data"][0])

    def metrics(self) -> dict[str, float]:
        """Those that have no labels."""
        families = text_string_to_metric_families(self.get("/metrics"))
        return {sample.name: sample.value for family in families for sample in family.samples if not sample.labels}

    def close(self) -> None:
        """The next request connects again."""
        self._connection.close()


@contextmanager
def started(*command: str) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """Runs `python -m COMMAND`, a server that prints its address, and gives it with its port."""
    environment = {name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, KEYS_VARIABLE)}
    with subprocess.Popen([*python(), *command], stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            line = next((line for line in server.stdout or () if line.startswith("Serving ")), None)
            if line is None:
                raise KogenError(f"`python -m {' '.join(command)}` ended before it served")
            port = int(line.rpartition(":")[2])
            with closing(Client(port)) as client:
                client.get("/health")
            yield server, port
        finally:
            server.terminate()
            try:
                server.wait(60)
            except subprocess.TimeoutExpired:
                server.kill()
