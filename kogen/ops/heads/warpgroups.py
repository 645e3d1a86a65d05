"""What the kinds of attention share that multiply with warpgroups in prefill."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kogen.ir.library import Library
from kogen.ir.prefill import Buffer
from kogen.ir.warpgroups import WARPGROUP_WARPS
from kogen.target.schema import Target


class Registers(NamedTuple):
    """Of a thread: at the launch, and once the producer warpgroup has handed its own to the consumers."""

    first: int
    producer: int
    consumer: int

    def faults(self, consumers: int, name: str) -> Iterator[str]:
        if self.producer + consumers * self.consumer > (consumers + 1) * self.first:
            yield f"the consumers of {name} wait for more registers than its producers hand back"


def share_registers(consumers: int, least_producer: int, target: Target) -> Registers:
    step, each = target.isa.register_step, target.compute.registers_per_sm // (WARPGROUP_WARPS * target.compute.lanes)
    first = each // (consumers + 1) // step * step
    most = min((first * (consumers + 1) - least_producer) // consumers, target.compute.max_registers_per_thread)
    consumer = most // step * step
    return Registers(first, min(first, first * (consumers + 1) - consumers * consumer), consumer)


def softmax_registers(positions: int, columns: int) -> int:
    """What a consumer needs for its scores, weights and sums, and for what passes through."""
    return positions // 2 + positions // 4 + columns // 2 + 32


def scales_late(scale: float) -> bool:
    """A positive scale keeps the order of the scores, so it can wait for the multiplication in their exponent."""
    return 1e-9 < scale <= 1


def softmax_library(result: Buffer) -> Library:
    return Library(90, "ops/heads/prefill_softmax.j2", {"attended_panels": result.panels})
