"""The one thread that drives an engine for all of a server's requests."""

from __future__ import annotations

import logging
import threading
from collections import deque
from contextlib import suppress

from kogen.engine.jobs import Job
from kogen.engine.replies import Piece
from kogen.engine.runner import Runner
from kogen.errors import KogenError
from kogen.runtime.launcher import Sampling
from kogen.serve.refusals import ApiError, shutting_down
from kogen.serve.tickets import Ticket

PROBE_S = 2.0
_log = logging.getLogger("kogen")


class Driver:
    """Requests take the batch slots in order of arrival.

    `fault` is the latest error of the device, until a reply succeeds. A load balancer sends none to a server that
    reports a fault, so an idle driver tries one of its own.
    """

    def __init__(self, runner: Runner) -> None:
        self.fault: str | None = None
        self._runner, self._slots = runner, runner.memory.slots
        self._queue: deque[Ticket] = deque()
        self._running: list[Ticket] = []
        self._lock, self._changed, self._closing = threading.Lock(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="kogen-driver", daemon=True)
        self._thread.start()

    def submit(self, ticket: Ticket) -> None:
        with self._lock:
            if self._closing:
                raise shutting_down()
            self._queue.append(ticket)
        self._changed.set()

    def cancel(self, ticket: Ticket) -> None:
        with self._lock, suppress(ValueError):
            ticket.writer.job.cancelled = True
            self._queue.remove(ticket)
        self._changed.set()

    def close(self) -> None:
        with self._lock:
            self._closing = True
        self._changed.set()
        self._runner.close()
        self._thread.join()

    def _run(self) -> None:
        while True:
            self._changed.clear()
            if self._closing:
                break
            try:
                self._step()
            except Exception as error:  # Whatever it is, no request may be left waiting.
                if not self._closing:
                    self._fail_running(error)
        for ticket in (*self._running, *self._queue):
            ticket.fail(shutting_down())

    def _step(self) -> None:
        for ticket in [ticket for ticket in self._running if ticket.writer.job.cancelled]:
            self._runner.dismiss([ticket.writer.job])
            self._running.remove(ticket)
        with self._lock:
            while self._queue and len(self._running) < self._slots:
                self._running.append(self._queue.popleft())
        if self._running:
            self._runner.wait([ticket.writer.job for ticket in self._running], self._changed)
            self._running = [ticket for ticket in self._running if self._advance(ticket)]
        elif not self._changed.wait(PROBE_S if self.fault else None):
            self._probe()

    def _advance(self, ticket: Ticket) -> bool:
        """Whether it goes on."""
        writer, pieces = ticket.writer, list[Piece]()
        try:
            pieces += writer.pieces()
            if writer.finished:
                self._runner.dismiss([writer.job])
                writer.check()
                self.fault = None
        except KogenError as error:
            ticket.deliver([piece for piece in pieces if not piece.finish_reason])
            ticket.fail(self._note(error))
            return False
        ticket.deliver(pieces)
        return not writer.finished

    def _fail_running(self, error: Exception) -> None:
        failed, self._running, refusal = self._running, [], self._note(error)
        for ticket in failed:
            ticket.fail(refusal)
        with suppress(Exception):  # Most likely the same error.
            self._runner.dismiss([ticket.writer.job for ticket in failed])

    def _note(self, error: Exception) -> ApiError:
        known = isinstance(error, KogenError)
        fault = str(error) if known else f"the engine failed: {error!r}"
        if fault != self.fault:
            _log.error("%s", fault, exc_info=None if known else error)
        self.fault = fault
        return ApiError(fault, code="device_error", status=500)

    def _probe(self) -> None:
        job = Job([0], 2, Sampling(), end_tokens=())
        try:
            self._runner.wait([job])
        finally:
            self._runner.dismiss([job])
        if job.error:
            raise job.error
        self.fault = None
