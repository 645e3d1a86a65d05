"""The one thread that drives an engine for all the requests of event loops."""

from __future__ import annotations

import threading
from collections import deque
from contextlib import suppress

from kogen.engine.replies import Piece
from kogen.engine.runner import Runner
from kogen.engine.tickets import Ticket
from kogen.errors import KogenError


class Driver:
    """Requests take the batch slots in order of arrival.

    The thread ends when it has nothing to do, so it keeps no engine alive. Closing the runner fails every request.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._slots = runner, runner.memory.slots
        self._queue: deque[Ticket] = deque()
        self._running: list[Ticket] = []
        self._lock, self._changed = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def submit(self, ticket: Ticket) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="kogen-driver", daemon=True)
                thread.start()
                self._thread = thread
            self._queue.append(ticket)
        self._changed.set()

    def cancel(self, ticket: Ticket) -> None:
        with self._lock, suppress(ValueError):
            ticket.writer.job.cancelled = True
            self._queue.remove(ticket)
        self._changed.set()

    def _rest(self) -> bool:
        """Called when no request is left. It returns whether the thread should stay."""
        return False

    def _note_success(self) -> None:
        """Called when a reply is whole."""

    def _note(self, error: Exception) -> Exception:
        """Called when requests fail. It returns what their readers should get."""
        return error

    def _run(self) -> None:
        while True:
            self._changed.clear()
            try:
                if self._step() or self._rest():
                    continue
            except Exception as error:  # Whatever it is, no request may be left waiting.
                self._fail_running(error)
                continue
            with self._lock:
                if not self._queue:
                    self._thread = None
                    return

    def _step(self) -> bool:
        """Whether there was a request to serve."""
        for ticket in [ticket for ticket in self._running if ticket.writer.job.cancelled]:
            self._runner.dismiss([ticket.writer.job])
            self._running.remove(ticket)
        with self._lock:
            while self._queue and len(self._running) < self._slots:
                self._running.append(self._queue.popleft())
        if not self._running:
            return False
        self._runner.wait([ticket.writer.job for ticket in self._running], self._changed)
        self._running = [ticket for ticket in self._running if self._advance(ticket)]
        return True

    def _advance(self, ticket: Ticket) -> bool:
        """Whether it goes on."""
        writer, pieces = ticket.writer, list[Piece]()
        try:
            pieces += writer.pieces()
            if writer.finished:
                self._runner.dismiss([writer.job])
                writer.check()
                self._note_success()
        except KogenError as error:
            ticket.deliver([piece for piece in pieces if not piece.finish_reason])
            ticket.fail(self._note(error))
            self._runner.dismiss([writer.job])  # It still runs if the error came from decoding its text.
            return False
        ticket.deliver(pieces)
        return not writer.finished

    def _fail_running(self, error: Exception) -> None:
        failed, self._running, noted = self._running, [], self._note(error)
        for ticket in failed:
            ticket.fail(noted)
        with suppress(Exception):  # Most likely the same error.
            self._runner.dismiss([ticket.writer.job for ticket in failed])
