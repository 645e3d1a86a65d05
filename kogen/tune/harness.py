"""The compiler, the device and the clock that a sweep uses."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from kogen.errors import DeviceError
from kogen.ir.schedule import Schedule
from kogen.render.kernel import render_kernel
from kogen.runtime.cards import find_card, open_device
from kogen.runtime.device import Device
from kogen.runtime.gpu import DRAIN_S
from kogen.runtime.launcher import Order
from kogen.target.card import Card
from kogen.toolchain.kernels import compile_kernel
from kogen.tune.runs import Runs

_SPIN_S = 10.0


class Harness(Protocol):
    """It is pickled, and used in other processes."""

    timeout_s: ClassVar[float]  # Of the kernel's own waits. A worker gets a few times that before it counts as hung.

    @property
    def name(self) -> str: ...

    def compile(self, schedule: Schedule) -> bytes: ...

    def open(self) -> Device: ...

    def seconds(self, runs: Runs[Any], orders: Sequence[Order]) -> float:
        """Start `orders`, and time them."""


def source_of(schedule: Schedule) -> str:
    """With a banner that names no model, so that equal schedules have equal sources."""
    return render_kernel(schedule, schedule.target.isa.language, "kogen tune")


@dataclass(frozen=True)
class GpuHarness:
    card: Card
    timeout_s: ClassVar[float] = 1.0

    @property
    def name(self) -> str:
        return self.card.name

    def compile(self, schedule: Schedule) -> bytes:
        return compile_kernel(source_of(schedule), schedule).code

    def open(self) -> Device:
        if (card := find_card(self.card.vendor)) is None:  # Finding it starts the driver in this process.
            raise DeviceError(f"{self.card.name} is no longer there; `kogen doctor` says which GPUs are")
        return open_device(card)

    def seconds(self, runs: Runs[Any], orders: Sequence[Order]) -> float:
        """It spins, because the sleeps of `Device.wait` are as long as the differences that a sweep looks for."""
        start, device = time.perf_counter(), runs.launcher.device
        runs.start(orders)
        while device.busy() and time.perf_counter() < start + _SPIN_S:
            pass
        device.wait(DRAIN_S)
        return time.perf_counter() - start
