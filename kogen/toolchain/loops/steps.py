"""What the count needs to know of an instruction, whichever vendor's it is, and the count itself."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

from kogen.ir.geometry import ceil_div
from kogen.target.timing import Timing
from kogen.toolchain.check.instructions import Instruction

# `release` frees a stage of the ring. `timeout` runs only after a poll has failed. `exchange` and `softmax` show that a
# loop does more than multiply weights.
Role = Literal["product", "release", "load", "move", "spill", "timeout", "exchange", "softmax", "other"]
_FIRST_TURNS, _COUNTED_TURNS = 2, 4


class Jump(NamedTuple):
    """Where an instruction may go besides the next. A `masked` jump only skips code that no lane has to run."""

    label: str | None
    falls_through: bool
    masked: bool = False


class Flow(NamedTuple):
    """The registers that an instruction writes, and those of each operand that it reads."""

    writes: tuple[str, ...]
    reads: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Step:
    """A warp issues it once all that it `awaits` has come and its `units` are free, and the next `cycles` later.

    It then queues for `shared_cycles` of shared memory, and each of its `signals` comes so long after that.
    """

    cycles: float
    units: tuple[tuple[str, float], ...] = ()
    shared_cycles: float = 0
    awaits: tuple[Hashable, ...] = ()
    signals: tuple[tuple[Hashable, float], ...] = ()


class Reader(Protocol):
    """Reads one vendor's machine code."""

    def parse(self, listing: str) -> list[Instruction]: ...

    def role(self, one: Instruction) -> Role: ...

    def jump(self, one: Instruction) -> Jump | None: ...

    def flow(self, one: Instruction) -> Flow: ...

    def element_bits(self, product: Instruction) -> int: ...

    def is_integer(self, product: Instruction) -> bool: ...

    def steps(self, turn: Sequence[Instruction], timing: Timing) -> list[Step]:
        """One for each instruction of a turn of a loop, without what taken branches add."""


class Sharing(NamedTuple):
    """The warps are spread evenly over an SM's SIMDs, and over the ports of its shared memory."""

    warps: int
    simds: int
    ports: int


@lru_cache(maxsize=64)  # Many tasks have the same loop.
def turn_cycles(steps: tuple[Step, ...], sharing: Sharing) -> float:
    """The cycles of a turn, once warps that begin together have settled."""
    warps, simds, ports = sharing
    free: list[dict[str, float]] = [defaultdict(float) for _ in range(simds)]
    comes: list[dict[Hashable, float]] = [defaultdict(float) for _ in range(warps)]
    first, last = (len(steps) * turns for turns in (_FIRST_TURNS, _FIRST_TURNS + _COUNTED_TURNS))
    shared_free, total, running = [0.0] * ports, 0.0, warps
    queue = [(0.0, 0, warp) for warp in range(warps)]  # Of two warps that are ready, the one that lags goes first.
    while running:
        now, issued, warp = queue[0]
        step, units, signals = steps[issued % len(steps)], free[warp % simds], comes[warp]
        start = max([now, *(signals[name] for name in step.awaits), *(units[unit] for unit, _ in step.units)])
        if start > now:
            heapq.heapreplace(queue, (start, issued, warp))
            continue
        for unit, cycles in step.units:
            units[unit] = now + cycles
        done = now
        if step.shared_cycles:
            done = shared_free[warp % ports] = max(now, shared_free[warp % ports]) + step.shared_cycles
        for name, latency in step.signals:
            signals[name] = max(signals[name], done + latency)
        total += now * ((issued == last) - (issued == first))
        running -= issued == last
        heapq.heapreplace(queue, (now + step.cycles, issued + 1, warp))
    return total / (warps * _COUNTED_TURNS)


def busiest_unit_cycles(steps: Iterable[Step], sharing: Sharing) -> float:
    """The cycles of `steps` if none of them has to wait for a result."""
    busy: dict[str, float] = defaultdict(float)
    for step in steps:
        busy["shared"] += step.shared_cycles * ceil_div(sharing.warps, sharing.ports)
        for unit, cycles in step.units:
            busy[unit] += cycles * ceil_div(sharing.warps, sharing.simds)
    return max(busy.values())
