"""Listens, and shuts down in order."""

from __future__ import annotations

import asyncio
import logging
import socket
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from kogen.errors import KogenError
from kogen.serve import completions
from kogen.serve.app import create_app
from kogen.serve.backend import Backend
from kogen.serve.connections import KEEP_ALIVE_S, Connections, connection_limit, tracking_requests
from kogen.serve.settings import ServerSettings

_LAST_WORDS_S = 2  # For the errors of the requests that were ended to reach their clients.
_BACKLOG = 2048
_UNQUEUED = 32  # Connections that a full queue leaves, for /health and for refusals.
_log = logging.getLogger("kogen")


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as cause:
        reason = getattr(cause, "strerror", None) or str(cause)
        raise KogenError(
            f"cannot listen on {host!r}, port {port}: {reason.partition(' (')[0]}; choose another --host or --port"
        ) from None
    # Connections inherit this. Without it, a small event can wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Closing a connection waits for its client to read what was sent. This ends one that never does.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * completions.SEND_S))
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """After a signal, requests have a time of grace, which a second signal ends. Then they get an error."""

    def __init__(self, backend: Backend, settings: ServerSettings) -> None:
        wanted = backend.about.batch * backend.about.replicas + settings.queue
        limit = connection_limit(wanted)
        places = min(wanted, limit - min(limit // 2, _UNQUEUED))
        if places < wanted:
            _log.warning("only %d requests can run or wait, not %d; raise `ulimit -n`", places, wanted)
        app = create_app(backend, settings, places)
        self._connections = Connections(limit, settings.max_request_bytes, self._speak_http)
        self._completions, self._grace_s = app.state.completions, settings.grace_s
        config = uvicorn.Config(
            tracking_requests(app),
            lifespan="off",
            ws="none",
            log_level="error",  # It warns of each malformed request.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=int(settings.grace_s) + 1 + _LAST_WORDS_S,
        )
        super().__init__(config)

    def _speak_http(self, state: dict[str, Any]) -> H11Protocol:
        """With h11 even if httptools is installed, which sets no limit on the size of headers."""
        return H11Protocol(self.config, self.server_state, state)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        for listener in sockets or ():
            self._connections.listen(listener)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._grace_s = 0.0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._connections.stop_listening()
        loop, closing = asyncio.get_running_loop(), asyncio.create_task(super().shutdown(sockets))
        start = loop.time()
        while not closing.done() and loop.time() < start + self._grace_s:
            await asyncio.wait([closing], timeout=0.05)
        self._completions.end_all()
        await asyncio.wait([closing], timeout=_LAST_WORDS_S)
        self._connections.drop_all()
        await closing
