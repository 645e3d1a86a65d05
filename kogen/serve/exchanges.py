"""The life of a completion request: admitted, read, answered, and ended early if its client or the server leaves."""

from __future__ import annotations

import asyncio
import time
from contextlib import aclosing, suppress
from dataclasses import replace

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kogen.serve.answers import Answer, event
from kogen.serve.backend import Ask, Backend
from kogen.serve.bodies import read_body
from kogen.serve.metrics import Metrics
from kogen.serve.refusals import ApiError, refusal_for, shutting_down
from kogen.serve.schema import ChatCompletion, Completion, TextCompletion, cache_scope
from kogen.serve.settings import Settings

ENDPOINTS: dict[str, type[Completion]] = {"/v1/chat/completions": ChatCompletion, "/v1/completions": TextCompletion}
_DISCONNECTED = 499
SEND_S = 60.0  # A client that takes nothing for this long loses its place.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _Client:
    """The status is sent with the first token, so that any earlier error has its own."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self._streaming = False

    async def send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(SEND_S):
                await self._send(message)
        except OSError:  # The timeout is one too.
            raise ClientDisconnect from None

    async def respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self.send)

    async def stream(self, events: bytes, last: bool) -> None:
        if not self._streaming:
            await self.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._streaming = True
        await self.send({"type": "http.response.body", "body": events, "more_body": not last})

    async def refuse(self, error: ApiError) -> None:
        with suppress(ClientDisconnect):
            await (self.stream(event(error.body()), True) if self._streaming else self.respond(error.response()))

    async def left(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


class Completions:
    """The ASGI app of both endpoints. A request has a place from before its body is read, which bounds memory."""

    def __init__(self, backend: Backend, settings: Settings, metrics: Metrics) -> None:
        self._backend, self._settings, self._metrics = backend, settings, metrics
        self.name = settings.name or backend.about.name
        self._places, self._taken = backend.about.batch * backend.about.replicas + settings.queue, 0
        self._ending = asyncio.Event()

    def end_all(self) -> None:
        self._ending.set()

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

    async def _admit(self, client: _Client) -> None:
        if self._taken >= self._places:
            message = f"the server has {self._places} requests already; try again shortly, or raise --queue"
            raise ApiError(message, code="queue_full", status=429)
        arrival = time.perf_counter()
        self._taken += 1
        try:
            body = await read_body(client.request, self._settings.max_request_bytes)
            asked = ENDPOINTS[client.request.scope["path"]].read(body)
            self.check_model(asked.model)
            ask = replace(asked.ask(), cache_scope=cache_scope(body, client.request.state.key))
            work = asyncio.create_task(self._answer(asked, ask, client, arrival))
            left, ending = asyncio.create_task(client.left()), asyncio.create_task(self._ending.wait())
            try:
                done, _ = await asyncio.wait((work, left, ending), return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in (work, left, ending):
                    task.cancel()
                await asyncio.wait([work])
            if work.cancelled():
                raise ClientDisconnect if left in done else shutting_down()
            last = work.result()
        finally:
            self._taken -= 1
        await (client.stream(last, True) if asked.stream else client.respond(_json(last)))

    async def _answer(self, asked: Completion, ask: Ask, client: _Client, arrival: float) -> bytes:
        """Returns the last bytes unsent: a client that has them may ask again at once, and must find its place free."""
        metrics, chat = self._metrics, isinstance(asked, ChatCompletion)
        shows_ids = asked.return_token_ids or not self._backend.about.has_tokenizer
        answer = Answer(self.name, chat, shows_ids, bool(asked.stream_options and asked.stream_options.include_usage))
        updates = []
        async with aclosing(self._backend.reply(ask)) as reply:
            with metrics.waiting.track_inprogress():
                update = await anext(reply)
            metrics.first_token.observe(time.perf_counter() - arrival)
            metrics.prompt_tokens.inc(update.prompt_tokens)
            metrics.cached_tokens.inc(update.cached_tokens)
            with metrics.running.track_inprogress():
                while True:
                    metrics.completion_tokens.inc(len(update.token_ids))
                    if update.finish_reason:
                        break
                    if not asked.stream:
                        updates.append(update)
                    elif events := answer.events(update):
                        await client.stream(events, last=False)
                    update = await anext(reply)
        metrics.duration.observe(time.perf_counter() - arrival)
        return answer.events(update) if asked.stream else answer.whole([*updates, update])


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json")
