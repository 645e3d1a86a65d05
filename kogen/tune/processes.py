"""The processes of a sweep: several that compile, and one on the GPU. Each is replaced when it fails."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from kogen.errors import DeviceError, KogenError, ToolchainError
from kogen.ir.schedule import Schedule
from kogen.tune.child import Child
from kogen.tune.harness import Harness
from kogen.tune.outcomes import Failure
from kogen.tune.worker import Baseline, TrialKernel, Worker
from kogen.tune.workload import Workload

_Result = TypeVar("_Result")
_COMPILE_S = 180.0
_START_S = 300.0
_COMPILER_NICENESS = 10
_SLOWEST_TURNS = 40  # A call takes about four turns of the default. A kernel that needs ten times that has hung.
_TIMEOUTS = 5
_CALLS_A_WORKER = 500  # Loaded kernels stay on the device until the process ends.


class Processes:
    """Each process has a thread that waits for it, so both methods return at once. They start on the default."""

    def __init__(self, harness: Harness, workload: Workload, jobs: int) -> None:
        self._harness, self._workload = harness, workload
        self._compiling, self._running = ThreadPoolExecutor(jobs), ThreadPoolExecutor(1)
        self._lock, self._closed = threading.Lock(), False
        self._children: dict[int, Child[Any]] = {}  # By the thread that calls it.
        self._calls, self._limit_s = 0, _START_S
        self._default = self.compile(workload.default)
        self.baseline = self._running.submit(self._start_worker)

    def compile(self, schedule: Schedule) -> Future[TrialKernel]:
        return self._compiling.submit(self._compile, schedule)

    def run(self, method: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        """A method of `Worker`. The future raises Failure for a kernel's fault, and KogenError if none can run."""
        return self._running.submit(self._run, method, *arguments)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._children.values():
                child.kill()
        for pool in (self._compiling, self._running):
            pool.shutdown(cancel_futures=True)
        for child in self._children.values():
            child.close()

    def _child(self, build: Callable[[], Any], niceness: int = 0) -> Child[Any]:
        with self._lock:
            if self._closed:
                raise CancelledError
            if threading.get_ident() not in self._children:
                self._children[threading.get_ident()] = Child(build, niceness)
            return self._children[threading.get_ident()]

    def _dismiss(self) -> None:
        with self._lock:
            child = self._children.pop(threading.get_ident())
        child.close()

    def _compile(self, schedule: Schedule) -> TrialKernel:
        child = self._child(partial(_itself, self._harness), _COMPILER_NICENESS)
        try:
            return TrialKernel(schedule, child.call(_COMPILE_S, type(self._harness).compile, schedule))
        except KogenError as error:
            raise Failure("not_compiled", str(error)) from None
        except Failure as failure:
            self._dismiss()
            raise Failure("not_compiled", failure.detail) from None

    def _worker(self) -> Child[Worker]:
        return self._child(partial(Worker, self._harness, self._workload))

    def _start_worker(self) -> Baseline:
        try:
            self._worker().call(_START_S, bool)  # The weights are made while the default compiles.
            baseline = self._worker().call(_START_S, Worker.adopt, self._default.result(2 * _COMPILE_S).code)
        except Failure as failure:
            if failure.outcome == "not_compiled":
                raise ToolchainError(f"the default kernel does not compile: {failure.detail}") from None
            raise DeviceError(f"the default kernel fails on the {self._harness.name}: {failure.detail}") from None
        self._calls = _CALLS_A_WORKER
        self._limit_s = _TIMEOUTS * self._harness.timeout_s + _SLOWEST_TURNS * baseline.turn_s
        return baseline

    def _run(self, method: Callable[..., _Result], *arguments: Any) -> _Result:
        if not self._calls:
            self._start_worker()
        calls, self._calls = self._calls - 1, 0
        try:
            result = self._worker().call(self._limit_s, method, *arguments)
            self._calls = calls
            return result
        except KogenError as error:
            raise Failure("crashed", str(error)) from None
        finally:
            if not self._calls:  # A kernel that failed in any way may have written anywhere.
                self._dismiss()


def _itself(harness: Harness) -> Harness:
    return harness
