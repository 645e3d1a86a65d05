"""The processes that run transformers' tokenizer.

They keep transformers and PyTorch out of the caller's process, and can be stopped when a chat template runs away.
There are three generations, so that nothing slow is done twice:

    the fork server    imports transformers, once for the caller's process
      a loader         loads one tokenizer
        a worker       answers one request at a time

A process forks when it is sent a socket, which its child then serves. It ends when its own socket closes.
"""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from kogen.errors import KogenError, RequestError
from kogen.io.processes import Channel, ChildProcess, Ended, socket_pair

_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class ProcessEnded(RequestError):
    def __init__(self) -> None:
        super().__init__("the tokenizer's process ended, perhaps for lack of memory; try again")


class Process(Channel):
    """The socket to the fork server, a loader or a worker."""

    def ask(self, *request: Any) -> Any:
        try:
            answer = self.exchange(request)
        except Ended:
            raise ProcessEnded from None
        if isinstance(answer, KogenError):
            raise answer
        return answer

    def fork(self) -> Process:
        ours, theirs = socket_pair()
        with theirs, _socket_of(self.connection) as parent, suppress(OSError):  # Then the first `ask` fails.
            socket.send_fds(parent, [b"f"], [theirs.fileno()])
        return Process(ours)


class _ForkServer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Process | None = None

    def fork(self) -> Process:
        with self._lock:
            if not (self._process and self._process.idle()):
                self._process = self._start()
            return self._process.fork()

    def _start(self) -> Process:
        ours, theirs = socket_pair()
        ChildProcess("kogen.text.fork_server", theirs, _ENVIRONMENT, folder="/").detach()
        return Process(ours)


new_loader = _ForkServer().fork


def serve_forks(connection: Connection, serve: Callable[[Connection], None]) -> None:
    """The other end of `Process.fork`. Each child runs `serve`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Children that end are reaped.
    with _socket_of(connection) as own:
        while descriptors := socket.recv_fds(own, 1, 1)[1]:
            if os.fork() == 0:
                try:
                    own.close()
                    connection.close()
                    serve(Connection(descriptors[0]))
                finally:
                    os._exit(0)
            os.close(descriptors[0])


def _socket_of(connection: Connection) -> socket.socket:
    copy = socket.socket(fileno=os.dup(connection.fileno()))
    copy.setblocking(True)
    return copy
