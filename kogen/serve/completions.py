"""The life of a completion request: admitted, read, answered, and ended early if its client or the server leaves."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kogen.serve.apis.endpoints import ENDPOINTS
from kogen.serve.apis.messages import CountTokens
from kogen.serve.apis.request import ApiRequest
from kogen.serve.backend import Ask, Backend
from kogen.serve.bodies import Bodies
from kogen.serve.connections import Connection
from kogen.serve.merging import merged_replies
from kogen.serve.metrics import Metrics
from kogen.serve.refusals import ApiError, refusal_for, shutting_down
from kogen.serve.settings import ServerSettings
from kogen.serve.whole_replies import WholeReply

_DISCONNECTED = 499
SEND_S = 60.0  # A client that takes nothing for this long is dropped.
_FEWEST_BODIES = 8
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _Client:
    """The status is sent with the first token, so that any earlier error has its own."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self.connection: Connection = scope["state"]["connection"]
        self._streaming, self._unsent = False, bytearray()
        self.failure: Callable[[ApiError], bytes] | None = None  # How an error ends the stream, once there is one.

    async def send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(SEND_S):
                await self._send(message)
        except OSError:  # The timeout is one too.
            await self.connection.drop_and_wait()
            raise ClientDisconnect from None

    async def respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self.send)

    async def stream(self, events: bytes, last: bool) -> None:
        """Events that the client is not ready for are kept, so its reply ends, and leaves the queue, on time."""
        if not last and (blocked_at := self.connection.blocked_at) is not None:
            if time.monotonic() - blocked_at > SEND_S:
                await self.connection.drop_and_wait()
                raise ClientDisconnect
            self._unsent += events
            return
        if self._unsent:
            events, self._unsent = bytes(self._unsent + events), bytearray()
        if not self._streaming:
            await self.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._streaming = True
        await self.send({"type": "http.response.body", "body": events, "more_body": not last})

    async def refuse(self, error: ApiError) -> None:
        with suppress(ClientDisconnect):
            if self._streaming and self.failure:
                await self.stream(self.failure(error), last=True)
            else:
                await self.respond(error.response(self.request.scope["path"]))

    async def left(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


class Completions:
    """The ASGI app of all endpoints. A request takes one place in the queue, and only once it is whole and valid."""

    def __init__(self, backend: Backend, settings: ServerSettings, metrics: Metrics, places: int) -> None:
        self._backend, self._metrics = backend, metrics
        self.name = settings.name or backend.about.name
        self._places, self._taken = places, 0
        self.bodies = Bodies(settings.max_request_bytes, max(places, _FEWEST_BODIES))
        self._ending = asyncio.Event()

    @property
    def full(self) -> bool:
        return self._taken >= self._places

    def end_all(self) -> None:
        self._ending.set()
        self.bodies.refuse_all(shutting_down)

    def check_model(self, name: str) -> None:
        if name != self.name:
            raise ApiError(f"this server has {self.name!r}, not {name[:100]!r}", "model", "model_not_found", 404)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, status = _Client(scope, receive, send), 200
        try:
            await self._admit(client)
        except ClientDisconnect:
            status = _DISCONNECTED
        except Exception as cause:
            error = refusal_for(cause)
            status = error.status
            await client.refuse(error)
        self._metrics.requests.labels(scope["path"], status).inc()

    def _check_room(self) -> None:
        if self.full:
            message = f"the server has {self._places} requests already; try again shortly, or raise --queue"
            raise ApiError(message, code="queue_full", status=429)

    async def _admit(self, client: _Client) -> None:
        request, arrival = client.request, time.perf_counter()

        def validate(body: dict[str, Any], size: int) -> tuple[ApiRequest, list[Ask]]:
            asked = ENDPOINTS[request.scope["path"]].read(body)
            self.check_model(asked.model)
            scope = asked.cache_scope(body, request.state.key)
            return asked, [replace(ask, cache_scope=scope, body_bytes=size) for ask in asked.asks()]

        self._check_room()  # This one only saves reading the body.
        asked, asks = await self.bodies.read(request, validate)
        self._check_room()
        self._taken += 1
        try:
            with client.connection.in_queue():
                last = await self._unless_ended(self._answer(asked, asks, client, arrival), client)
        finally:
            self._taken -= 1
        await (client.stream(last, True) if asked.stream else client.respond(_json(last)))

    async def _unless_ended(self, answer: Coroutine[Any, Any, bytes], client: _Client) -> bytes:
        work = asyncio.create_task(answer)
        left, ending = asyncio.create_task(client.left()), asyncio.create_task(self._ending.wait())
        try:
            done, _ = await asyncio.wait((work, left, ending), return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (work, left, ending):
                task.cancel()
            await asyncio.wait([work])
        if work.cancelled():
            raise ClientDisconnect if left in done else shutting_down()
        return work.result()

    async def _answer(self, asked: ApiRequest, asks: list[Ask], client: _Client, arrival: float) -> bytes:
        """Returns the last bytes unsent: a client that has them may ask again at once, and must find its place free."""
        metrics = self._metrics
        if isinstance(asked, CountTokens):
            with metrics.waiting.track_inprogress():
                return json.dumps({"input_tokens": sum(await self._backend.count(asks))}).encode()
        answer = asked.answer(self.name, self._backend.about)
        client.failure = answer.failure
        whole, begun, unfinished = WholeReply(), set[int](), len(asks)
        async with aclosing(merged_replies(self._backend, asks)) as reply:
            with metrics.waiting.track_inprogress():
                update = await anext(reply)
            metrics.first_token.observe(time.perf_counter() - arrival)
            with metrics.running.track_inprogress():
                while True:
                    if update.choice not in begun:
                        begun.add(update.choice)
                        metrics.prompt_tokens.inc(update.prompt_tokens)
                        metrics.cached_tokens.inc(update.cached_tokens)
                    metrics.completion_tokens.inc(len(update.token_ids))
                    if not asked.stream:
                        whole.add(update)
                    if update.finish_reason and not (unfinished := unfinished - 1):
                        break
                    if asked.stream and (events := answer.events(update)):
                        await client.stream(events, last=False)
                    update = await anext(reply)
        metrics.duration.observe(time.perf_counter() - arrival)
        return answer.events(update) if asked.stream else await whole.body(answer)


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json")
