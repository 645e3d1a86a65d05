"""Starts, questions and ends child processes, in which work may crash or hang without harm to the caller.

Parent and child exchange pickled values over a socket, which the child gets as its standard input.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any

_EXIT_S = 30.0
_WATCH_S = 0.2


class Ended(Exception):
    """The process at the other end has gone."""


class NoAnswer(Exception):
    """The process at the other end did not answer in time."""


class Channel:
    """The caller's end of the socket to one process. One thread uses it at a time. Dropping it closes the socket."""

    def __init__(self, end: socket.socket) -> None:
        self.connection, self._owner = Connection(end.detach()), os.getpid()

    def idle(self) -> bool:
        """False if the process has ended, or belongs to the process from which this one was forked."""
        return self._owner == os.getpid() and not self.connection.poll()

    def exchange(self, request: Any, limit_s: float | None = None) -> Any:
        """Sends `request` and returns the answer. Without `limit_s`, the other process must bound its own time."""
        try:
            self.connection.send(request)
            if limit_s is not None and not self.connection.poll(limit_s):
                raise NoAnswer
            return self.connection.recv()
        except (EOFError, OSError):
            raise Ended from None


class ChildProcess:
    """`python -m module`, with the caller's import path. It serves `end`, which it gets from `parent_connection`.

    It leads a session of its own, so Ctrl-C reaches only the parent, and a kill takes its own children along.
    """

    def __init__(
        self,
        module: str,
        end: socket.socket,
        environment: Mapping[str, str],
        arguments: Sequence[str] = (),
        output: IO[bytes] | int = subprocess.DEVNULL,
        folder: str | None = None,
    ) -> None:
        self._lock = threading.Lock()
        with end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=end.fileno(),
                stdout=output,
                stderr=output,
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                cwd=folder,
                start_new_session=True,
            )

    def kill(self) -> None:
        """Any thread may call it, at any time."""
        with self._lock:
            if self._process.returncode is None:  # Until it is waited for, its id cannot pass to another process.
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_S)

    def detach(self) -> None:
        """For a process that is never killed, because it ends when its socket closes. A thread reaps it."""
        threading.Thread(target=self._process.wait, name="kogen-reaper", daemon=True).start()

    def ending(self) -> str:
        """The signal or the status with which it ended."""
        code = self._process.returncode or 0
        return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"


def socket_pair(transfer_s: int = 0) -> tuple[socket.socket, socket.socket]:
    """The caller's end and the child's. Both block, whatever default timeout the program has set for sockets.

    With `transfer_s`, the caller gives up on a message that has been stalled for that long.
    """
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", transfer_s, 0))
    return ours, theirs


def parent_connection() -> Connection:
    """In a child: its socket. Standard input becomes empty, so that programs which the child runs cannot read it."""
    connection = Connection(os.dup(0))
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    return connection


def end_with_parent(parent: int) -> None:
    """In a child: a thread kills it and its own children once `parent` has gone, even in the middle of a call."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_S)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
