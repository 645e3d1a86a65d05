"""Accepts connections, and drops those that are idle, stalled or in the way.

Uvicorn speaks HTTP on them. By itself it accepts until the process has no file descriptor left, and waits without
end for a request's headers.
"""

from __future__ import annotations

import asyncio
import logging
import math
import resource
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import h11
from starlette.types import ASGIApp, Receive, Scope, Send

HEADERS_S = 10.0
KEEP_ALIVE_S = 75  # Longer than clients keep theirs, so none sends on a connection as it closes.
SPARE_CONNECTIONS = 1024  # Beyond one for each request that runs or waits.
_SPARE_FILES = 64  # For the server's own use, and for dropped sockets, which close a moment later.
_ACCEPTS, _RETRY_S = 16, 0.02
_YOUNG_S = 0.1  # Nothing displaces a connection that has had less time than this to send its request.
# A body in chunks of a few bytes is slow to decode. Short reads let others in between, and its CPU time has a limit.
_READ_BYTES = 16 << 10
_DECODE_S, _DECODE_BYTES_PER_S = 0.4, 20e6
_log = logging.getLogger("kogen")


def connection_limit(requests: int) -> int:
    """How many connections may be open. It raises the soft limit on open files, if it must and can."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    others, wanted = len(list(Path("/proc/self/fd").iterdir())) + _SPARE_FILES, requests + SPARE_CONNECTIONS
    if soft < others + wanted:
        soft = min(others + wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(2, min(wanted, soft - others))


class Connections:
    """At the limit, a new one displaces the one that has been longest without a place in the queue."""

    def __init__(self, limit: int, max_request_bytes: int, speak_http: Callable[[dict[str, Any]], Any]) -> None:
        """`speak_http` makes the protocol of a connection, from the `state` that its requests get."""
        self._limit, self.speak_http = limit, speak_http
        self.decode_s = _DECODE_S + max_request_bytes / _DECODE_BYTES_PER_S
        self.buffer = memoryview(bytearray(_READ_BYTES))
        self.open: set[Connection] = set()
        self.droppable: dict[Connection, float] = {}  # Each with the time since when; the oldest is first.
        self._starting: set[asyncio.Task[None]] = set()
        self._listeners: list[socket.socket] = []
        self._warned = False

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._watch(listener)

    def stop_listening(self) -> None:
        while self._listeners:
            asyncio.get_running_loop().remove_reader(self._listeners.pop())

    def drop_all(self) -> None:
        for connection in list(self.open):
            connection.drop()

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_ACCEPTS):
            full = len(self.open) >= self._limit
            if full and loop.time() - next(iter(self.droppable.values()), math.inf) < _YOUNG_S:
                return self._pause(listener)
            try:
                accepted, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                break
            except OSError as cause:  # Something else has used up the descriptors or the memory.
                if not self._warned:
                    _log.warning("cannot accept a connection: %s; dropping idle ones", cause.strerror)
                self._warned = True
                self._drop_oldest(_ACCEPTS)
                return self._pause(listener)
            if full:
                self._drop_oldest(1)
            connection = Connection(self)
            self.open.add(connection)
            task = loop.create_task(self._start(connection, accepted))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)
        return None

    def _pause(self, listener: socket.socket) -> None:
        """New connections wait in the listener's backlog."""
        loop = asyncio.get_running_loop()
        loop.remove_reader(listener)
        loop.call_later(_RETRY_S, self._watch, listener)

    async def _start(self, connection: Connection, accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted)
        except OSError:
            accepted.close()
            self.open.discard(connection)

    def _drop_oldest(self, count: int) -> None:
        for _ in range(min(count, len(self.droppable))):
            next(iter(self.droppable)).drop()


class Connection(asyncio.BufferedProtocol):
    """It stands between a socket and uvicorn's protocol. Requests find it in their `state`."""

    def __init__(self, connections: Connections) -> None:
        self._all, self._http = connections, connections.speak_http({"connection": self})
        self.blocked_at: float | None = None  # Since when the client has left too much unread.
        self._transport: asyncio.Transport | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._lost = asyncio.Event()
        self._requests, self._decoding_s, self._kept_alive = 0, 0.0, False

    def drop(self) -> None:
        if self._transport:
            self._forget()
            self._transport.abort()

    async def drop_and_wait(self) -> None:
        """Uvicorn logs an error for a response that ends early, unless it has seen the connection close."""
        self.drop()
        await self._lost.wait()

    @contextmanager
    def in_request(self) -> Iterator[None]:
        """From a request's headers to its response. The next may begin just before this ends."""
        self._requests, self._kept_alive = self._requests + 1, False
        self._drop_in(None)
        self._to_the_back()
        try:
            yield
        finally:
            self._requests, self._decoding_s = self._requests - 1, 0.0
            if not self._requests and self in self._all.open:
                self._kept_alive = True
                self._drop_in(KEEP_ALIVE_S)

    @contextmanager
    def in_queue(self) -> Iterator[None]:
        """While its request waits or runs, no other connection displaces it."""
        self._all.droppable.pop(self, None)
        try:
            yield
        finally:
            self._to_the_back()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)
        self._to_the_back()
        self._drop_in(HEADERS_S)

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        self._lost.set()
        self._http.connection_lost(error)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._all.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._kept_alive:  # These begin the next request, or are the rest of a body that was refused.
            self._kept_alive = False
            self._drop_in(HEADERS_S)
        start = time.thread_time()
        try:
            self._http.data_received(bytes(self._all.buffer[:nbytes]))
        except h11.LocalProtocolError:  # Bad HTTP came after the response had begun.
            self.drop()
        self._decoding_s += time.thread_time() - start
        if self._decoding_s > self._all.decode_s:
            self.drop()

    def pause_writing(self) -> None:
        self.blocked_at = time.monotonic()
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self.blocked_at = None
        self._http.resume_writing()

    def _to_the_back(self) -> None:
        self._all.droppable.pop(self, None)
        if self in self._all.open:
            self._all.droppable[self] = asyncio.get_running_loop().time()

    def _drop_in(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self.drop)

    def _forget(self) -> None:
        self._all.open.discard(self)
        self._all.droppable.pop(self, None)
        self._drop_in(None)


def tracking_requests(app: ASGIApp) -> ASGIApp:
    """Tells each connection when it has a request."""

    async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        with connection.in_request():
            with suppress(h11.LocalProtocolError):  # Uvicorn has answered bad HTTP with a response of its own.
                return await app(scope, receive, send)
            await connection.drop_and_wait()

    return tracked
