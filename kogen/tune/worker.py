"""Checks and times kernels over one copy of the weights. It lives in a process of its own, which a kernel may ruin."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.bench.accuracy import Array
from kogen.ir.schedule import Schedule
from kogen.runtime.footprint import footprint, require_room
from kogen.runtime.launcher import Order, load_monokernel
from kogen.runtime.memory import ModelMemory
from kogen.tune.comparison import compare_logits, same_sums
from kogen.tune.harness import Harness
from kogen.tune.outcomes import Failure
from kogen.tune.runs import Runs, open_runs
from kogen.tune.saved import Saved, cache_extents, weight_extents
from kogen.tune.workload import Workload

_HOPELESS = 1.1  # A first reply that is this much slower than the default's needs no second.


@dataclass(frozen=True)
class TrialKernel:
    schedule: Schedule
    code: bytes


@dataclass(frozen=True)
class Baseline:
    """`turn_s` is what one timed reply of the default costs in all, with loading its kernel."""

    us_per_token: float
    turn_s: float


@dataclass(frozen=True)
class Timing:
    ratio: float
    us_per_token: float
    error: float
    reply: list[int]


class Worker:
    """Every kernel starts from a copy of the KV cache as the default filled it, so none has to read a long prompt.

    Another order of sums settles a router's near-ties differently. So a kernel that has one is checked with the
    routers' matrices at zero, where every kernel takes the same experts.
    """

    _default: TrialKernel
    _expected: Array
    _expected_unrouted: Array
    _default_reply: list[int]
    _default_us: float

    def __init__(self, harness: Harness, workload: Workload) -> None:
        self._harness, self._workload, self._device = harness, workload, harness.open()
        default = workload.default
        require_room(self._device, footprint([default], workload.context))
        self._memory = ModelMemory([self._device], default, workload.context)
        for rank in self._memory.ranks:
            rank.weights.randomise(lambda size: None)
        self._cache = Saved(self._device, cache_extents(self._memory))
        self._routers = Saved(self._device, weight_extents(self._memory, default, workload.routers))
        # The check reads other tokens than the cache was filled with, so a key that is not written shows.
        shape = (2, default.slots, workload.context)
        self._histories, self._probes = np.random.default_rng(0).integers(default.vocabulary, size=shape).tolist()

    def adopt(self, code: bytes) -> Baseline:
        """Run the default kernel, and keep its results as the reference."""
        self._default = TrialKernel(self._workload.default, code)
        with self._loaded(self._default) as runs:
            self._cache.zero()
            last = self._memory.context - 1
            filling = enumerate(self._histories)
            runs.start([Order(tokens[:last], 0, last + 1, slot=slot, snapshots=[last]) for slot, tokens in filling])
            runs.outcomes()
            self._cache.save()
            self._routers.save()
            self._expected, _ = self._logits(runs)
            self._expected_unrouted = self._unrouted_logits(runs)[0] if self._workload.routers else self._expected
            self._warm(runs)
            _, self._default_reply = self._reply(runs, None)
        start = time.monotonic()
        self._default_us = self.time_default()
        return Baseline(self._default_us, time.monotonic() - start)

    def judge(self, kernel: TrialKernel) -> Timing:
        """Check it, then take the better of two replies over the better of the default's before and after them."""
        workload, schedule = self._workload, kernel.schedule
        exact = same_sums(schedule, workload.default, workload.position + workload.tokens - 1)
        with self._loaded(kernel) as runs:
            if workload.routers and not same_sums(schedule, workload.default, workload.context - 1):
                (found, positions), expected = self._unrouted_logits(runs), self._expected_unrouted
            else:
                (found, positions), expected = self._logits(runs), self._expected
            error = compare_logits(found, expected, positions, schedule, workload.default)
            self._warm(runs)
            us, reply = self._reply(runs, self._default_reply if exact else None)
            if us < _HOPELESS * self._default_us:
                us = min(us, self._reply(runs, reply)[0])
        before, self._default_us = self._default_us, self.time_default()
        return Timing(us / min(before, self._default_us), us, error, reply)

    def time_kernel(self, kernel: TrialKernel, reply: list[int]) -> float:
        """Microseconds a token. Each kernel is loaded anew, so that none keeps a lucky place in memory."""
        with self._loaded(kernel) as runs:
            self._warm(runs)
            return self._reply(runs, reply)[0]

    def time_default(self) -> float:
        """A kernel that wrote into the weights changes the default's reply, and so is found here."""
        return self.time_kernel(self._default, self._default_reply)

    @contextmanager
    def _loaded(self, kernel: TrialKernel) -> Iterator[Runs[Any]]:
        """After an error nothing is freed: the process is about to be ended."""
        runs = open_runs(self._memory, kernel.schedule, load_monokernel(self._device, kernel.schedule, kernel.code))
        runs.launcher.timeout_s = self._harness.timeout_s
        yield runs
        runs.launcher.free()

    def _logits(self, runs: Runs[Any]) -> tuple[Array, list[int]]:
        self._cache.restore()
        found = [runs.logits(_orders(self._probes, window.start, window.stop, 1)) for window in self._workload.windows]
        return np.concatenate([rows for rows, _ in found]), [one for _, positions in found for one in positions]

    def _unrouted_logits(self, runs: Runs[Any]) -> tuple[Array, list[int]]:
        self._routers.zero()
        found = self._logits(runs)
        self._routers.restore()
        return found

    def _warm(self, runs: Runs[Any]) -> None:
        self._cache.restore()
        runs.start(orders := self._decoding(1))
        runs.tokens(orders)

    def _reply(self, runs: Runs[Any], expected: list[int] | None) -> tuple[float, list[int]]:
        orders = self._decoding(self._workload.tokens)
        seconds = self._harness.seconds(runs, orders)
        reply = runs.tokens(orders)
        if expected is not None and reply != expected:
            raise Failure("wrong", "a timed reply has other tokens than it should")
        return seconds / self._workload.tokens * 1e6, reply

    def _decoding(self, tokens: int) -> list[Order]:
        return _orders(self._histories, self._workload.position, self._workload.position + 1, tokens)


def _orders(histories: list[list[int]], start: int, known: int, tokens: int) -> list[Order]:
    """A recurrent state starts from the one snapshot, whatever the position. Kernels need only agree on it."""
    return [
        Order(history[:known], start, known + tokens, slot=slot, snapshots=[-start])
        for slot, history in enumerate(histories)
    ]
