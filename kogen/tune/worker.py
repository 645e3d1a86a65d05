"""Checks and times kernels over one copy of the weights. It lives in a process of its own, which a kernel may ruin."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kogen.bench.accuracy import Array
from kogen.errors import DeviceError
from kogen.ir.schedule import Schedule
from kogen.render.abi import Finish
from kogen.runtime.footprint import footprint, require_room
from kogen.runtime.gpu import DRAIN_S
from kogen.runtime.launcher import Order, load_monokernel
from kogen.runtime.memory import ModelMemory
from kogen.runtime.resident import Resident
from kogen.tune.comparison import compare_logits, same_sums
from kogen.tune.harness import Harness
from kogen.tune.outcomes import Failure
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
    """Every kernel starts from a copy of the KV cache as the default filled it, so none has to read a long prompt."""

    _default: TrialKernel
    _cache: dict[int, NDArray[np.uint8]]  # By address.
    _expected: Array
    _default_reply: list[int]
    _default_us: float

    def __init__(self, harness: Harness, workload: Workload) -> None:
        self._harness, self._workload, self._device = harness, workload, harness.open()
        require_room(self._device, footprint([workload.default], workload.context))
        self._memory = ModelMemory([self._device], workload.default, workload.context)
        (self._rank,) = self._memory.ranks
        self._rank.weights.randomise(lambda size: None)
        vocabulary = workload.default.vocabulary
        # The check reads other tokens than the cache was filled with, so a key that is not written shows.
        self._history, self._probe = np.random.default_rng(0).integers(vocabulary, size=(2, workload.context)).tolist()
        self._positions = [position for window in workload.windows for position in window]
        self._logits_at = self._device.allocate(4 * vocabulary * max(map(len, workload.windows)))

    def adopt(self, code: bytes) -> Baseline:
        """Run the default kernel, and keep its results as the reference."""
        self._default = TrialKernel(self._workload.default, code)
        with self._loaded(self._default) as resident:
            self._memory.map_pages(0, 0, self._memory.context)
            state = (self._rank.slot(0), self._rank.cache(0) - self._rank.slot(0))
            extents = [extent for extent in (state, *self._memory.extents(0, self._rank)) if extent[1]]
            for address, size in extents:
                self._device.zero(address, size)
            resident.start(Order(self._history, 0, len(self._history), snapshots=[len(self._history)]))
            resident.outcome()
            self._cache = {address: np.empty(size, np.uint8) for address, size in extents}
            for address, copy in self._cache.items():
                self._device.download(address, copy)
            self._expected = self._logits(resident)
            self._warm(resident)
            _, self._default_reply = self._reply(resident, None)
        start = time.monotonic()
        self._default_us = self.time_default()
        return Baseline(self._default_us, time.monotonic() - start)

    def judge(self, kernel: TrialKernel) -> Timing:
        """Check it, then take the better of two replies over the better of the default's before and after them."""
        workload = self._workload
        exact = same_sums(kernel.schedule, workload.default, workload.position + workload.tokens - 1)
        with self._loaded(kernel) as resident:
            found = self._logits(resident)
            error = compare_logits(found, self._expected, self._positions, kernel.schedule, workload.default)
            self._warm(resident)
            us, reply = self._reply(resident, self._default_reply if exact else None)
            if us < _HOPELESS * self._default_us:
                us = min(us, self._reply(resident, reply)[0])
        before, self._default_us = self._default_us, self.time_default()
        return Timing(us / min(before, self._default_us), us, error, reply)

    def time_kernel(self, kernel: TrialKernel, reply: list[int]) -> float:
        """Microseconds a token. Each kernel is loaded anew, so that none keeps a lucky place in memory."""
        with self._loaded(kernel) as resident:
            self._warm(resident)
            return self._reply(resident, reply)[0]

    def time_default(self) -> float:
        """A kernel that wrote into the weights changes the default's reply, and so is found here."""
        return self.time_kernel(self._default, self._default_reply)

    @contextmanager
    def _loaded(self, kernel: TrialKernel) -> Iterator[Resident]:
        """After an error nothing is freed: the process is about to be ended."""
        loaded = load_monokernel(self._device, kernel.schedule, kernel.code)
        resident = Resident(self._memory, kernel.schedule, [loaded])
        resident.timeout_s = self._harness.timeout_s
        resident.open_filter()
        yield resident
        resident.free()

    def _restore_cache(self) -> None:
        for address, copy in self._cache.items():
            self._device.upload(address, copy)

    def _logits(self, resident: Resident) -> Array:
        self._restore_cache()
        logits = np.empty((len(self._positions), resident.schedule.vocabulary), np.float32)
        for window in self._workload.windows:
            rows = logits[self._positions.index(window.start) :][: len(window)]
            self._device.zero(self._logits_at, rows.nbytes)
            order = _order_from(window.start, self._probe[: window.stop], window.stop + 1)
            resident.start(order, logits=[self._logits_at])
            (token,) = self._tokens(resident, order)
            self._device.download(self._logits_at, rows)
            if not 0 <= token < len(rows[-1]) or rows[-1, token] < rows[-1].max():
                raise Failure("wrong", f"the token after position {window[-1]} is not the one with the highest logit")
        return logits

    def _warm(self, resident: Resident) -> None:
        self._restore_cache()
        order = self._order(1)
        resident.start(order)
        self._tokens(resident, order)

    def _reply(self, resident: Resident, expected: list[int] | None) -> tuple[float, list[int]]:
        order = self._order(self._workload.tokens)
        seconds = self._harness.seconds(resident, order)
        reply = self._tokens(resident, order)
        if expected is not None and reply != expected:
            raise Failure("wrong", "a timed reply has other tokens than it should")
        return seconds / len(reply) * 1e6, reply

    def _order(self, tokens: int) -> Order:
        position = self._workload.position
        return _order_from(position, self._history[: position + 1], position + 1 + tokens)

    def _tokens(self, resident: Resident, order: Order) -> list[int]:
        self._device.wait(DRAIN_S)  # A fault of the device shows here, which leaves `outcome` only waits that expired.
        try:
            finish = resident.outcome().finish
        except DeviceError as error:
            raise Failure("hung", str(error).partition(". ")[0]) from None
        tokens = self._memory.new_tokens(order.slot, len(order.tokens), order.limit)
        if finish == Finish.NOT_FINITE:
            raise Failure("wrong", f"the logits from position {order.position} on are not all finite")
        if finish != Finish.LENGTH or len(order.tokens) + len(tokens) != order.limit:
            raise Failure("wrong", f"the reply from position {order.position} ended early")
        return tokens


def _order_from(position: int, tokens: list[int], limit: int) -> Order:
    """A recurrent state starts from the one snapshot, whatever the position. Kernels need only agree on it."""
    return Order(tokens, position, limit, snapshots=[-position])
