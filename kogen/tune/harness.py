"""The compiler, the device and the clock that a sweep uses."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import ClassVar, Protocol

from kogen.errors import DeviceError
from kogen.ir.schedule import Schedule
from kogen.render.kernel import render_kernel
from kogen.runtime.cards import find_card, open_device
from kogen.runtime.device import Device
from kogen.runtime.gpu import DRAIN_S
from kogen.runtime.launcher import Order
from kogen.runtime.resident import Resident
from kogen.target.card import Card
from kogen.toolchain.kernels import compile_kernel

_SPIN_S = 10.0


class Harness(Protocol):
    """It is pickled, and used in other processes."""

    timeout_s: ClassVar[float]  # Of the kernel's own waits. A worker gets a few times that before it counts as hung.

    @property
    def name(self) -> str: ...

    def compile(self, schedule: Schedule) -> bytes: ...

    def open(self) -> Device: ...

    def seconds(self, resident: Resident, order: Order) -> float:
        """Start `order`, and time it."""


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

    def seconds(self, resident: Resident, order: Order) -> float:
        """It spins, because the sleeps of `Device.wait` are as long as the differences that a sweep looks for."""
        start = time.perf_counter()
        resident.start(order)
        while resident.device.busy() and time.perf_counter() < start + _SPIN_S:
            pass
        resident.device.wait(DRAIN_S)
        return time.perf_counter() - start
