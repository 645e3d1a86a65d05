"""The server's driver, which also watches the health of the device."""

from __future__ import annotations

import logging

from kogen.engine.driver import Driver
from kogen.engine.jobs import Job
from kogen.engine.runner import Runner
from kogen.errors import KogenError, RequestError
from kogen.grammar.constraints import GrammarError
from kogen.runtime.launcher import Sampling
from kogen.serve.refusals import ApiError, shutting_down

PROBE_S = 2.0
_log = logging.getLogger("kogen")


class ServingDriver(Driver):
    """`fault` is the latest error of the device, until a reply succeeds.

    A load balancer sends no request to a server that reports a fault, so an idle driver tries one of its own.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.fault: str | None = None
        self._closing = False

    def close(self) -> None:
        self._closing = True
        self._changed.set()
        self._runner.close()
        if thread := self._thread:
            thread.join()

    def _rest(self) -> bool:
        if self._closing:
            return False
        if not self._changed.wait(PROBE_S if self.fault else None):
            self._probe()
        return True

    def _note_success(self) -> None:
        self.fault = None

    def _note(self, error: Exception) -> ApiError:
        if self._closing:
            return shutting_down()
        if isinstance(error, RequestError):  # The device is not to blame.
            return ApiError(str(error), error.where if isinstance(error, GrammarError) else None)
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
