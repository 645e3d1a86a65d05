"""The cycles that each inner loop takes for a stage of weights, beside those in which memory can bring one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import compress

from kogen.ir.geometry import ELEMENT_BYTES, LANE_BYTES, QUAD
from kogen.ir.schedule import Schedule
from kogen.target.isa import Language
from kogen.target.timing import timing_of
from kogen.toolchain import elf
from kogen.toolchain.loops.gcn import GcnReader
from kogen.toolchain.loops.paths import Turn, inner_turns
from kogen.toolchain.loops.sass import SassReader
from kogen.toolchain.loops.steps import Reader, Sharing, Step, busiest_unit_cycles, turn_cycles
from kogen.toolchain.loops.weights import Weights, weights_of

PLAIN, HEAD_FILTER = "16-bit", "int8 head"
_PLAIN_BITS = 8 * ELEMENT_BYTES
_READERS: dict[Language, Callable[[bytes], Reader]] = {
    "cuda": lambda binary: SassReader(max(elf.sections(binary, elf.EXECUTABLE), key=len)),
    "hip": lambda _: GcnReader(),
}


@dataclass(frozen=True)
class InnerLoop:
    """A loop that multiplies `weights`. Its cycles are derived, not measured, and are those of a full stage."""

    weights: str
    offset: int  # In the listing.
    instructions: int  # Of a turn.
    stages: float  # That a turn takes.
    cycles: int
    allowed_cycles: int  # In which memory brings a stage to every block.
    scalar_spills: int  # The instructions of a turn that move scalar registers to or from vector lanes.


@dataclass(frozen=True)
class Counted:
    """A loop's steps, and whether each is a product or a load of the operand."""

    loop: InnerLoop
    steps: tuple[Step, ...]
    multiplies: tuple[bool, ...]
    sharing: Sharing

    def taking_cycles(self) -> float:
        """Of a stage that only moves to registers."""
        taking = tuple(step for step, product in zip(self.steps, self.multiplies, strict=True) if not product)
        return turn_cycles(taking, self.sharing) / self.loop.stages

    def product_cycles(self) -> float:
        """Of a stage that is in registers. Such stages are multiplied with no wait between them."""
        return busiest_unit_cycles(compress(self.steps, self.multiplies), self.sharing) / self.loop.stages


def count_loops(listing: str, binary: bytes, schedule: Schedule) -> Iterator[Counted]:
    reader = _READERS[schedule.target.isa.language](binary)
    for turn in inner_turns(listing, reader):
        roles = set(map(reader.role, turn.code))
        if "release" in roles and not roles & {"exchange", "softmax"} and (weights := weights_of(turn.code, reader)):
            yield _count(turn, weights, reader, schedule)


def _stage_of(weights: Weights, schedule: Schedule) -> tuple[str, int, int]:
    """The name of the kernel's weights that are most like these, and a stage's bytes for a lane and in all."""
    grid, plain = schedule.grid, QUAD * LANE_BYTES
    if weights.integers and any(task.stream and task.stream.filter for _, task in schedule.tasks()):
        return HEAD_FILTER, plain, grid.encoded_stage_bytes(None)
    like = min((None, *grid.encodings), key=lambda one: abs((one.bits if one else _PLAIN_BITS) - weights.bits))
    if like is None:
        return PLAIN, plain, grid.encoded_stage_bytes(None)
    names = " or ".join(dict.fromkeys(one.name for one in grid.encodings if one.bits == like.bits))
    return names, plain * grid.packing(like) * like.bits // _PLAIN_BITS, grid.encoded_stage_bytes(like)


def _count(turn: Turn, weights: Weights, reader: Reader, schedule: Schedule) -> Counted:
    target, grid = schedule.target, schedule.grid
    timing = timing_of(target.architecture)
    sharing = Sharing(grid.warps, target.compute.register_banks, timing.shared_ports)
    name, lane_bytes, stage_bytes = _stage_of(weights, schedule)
    stages = weights.lane_bytes / lane_bytes
    own = (
        replace(step, cycles=step.cycles + timing.branch_cycles) if one in turn.taken else step
        for one, step in zip(turn.code, reader.steps(turn.code, timing), strict=True)
    )
    # The stages that replace these are written to the same shared memory. Each warp is charged its share of that.
    steps = (*own, Step(0, shared_cycles=stages * stage_bytes / grid.warps / timing.shared_bytes_per_cycle))
    multiplies = (reader.role(one) == "product" or one.offset in weights.operand_loads for one in turn.code)
    read_s = schedule.ranks.hosted * grid.blocks * stage_bytes / target.memory.read_bytes_per_s
    loop = InnerLoop(
        weights=name,
        offset=min(one.offset for one in turn.code),
        instructions=len(turn.code),
        stages=stages,
        cycles=round(turn_cycles(steps, sharing) / stages),
        allowed_cycles=max(1, round(read_s * target.compute.clock_mhz * 1e6)),
        scalar_spills=sum(reader.role(one) == "spill" for one in turn.code),
    )
    return Counted(loop, steps, (*multiplies, False), sharing)
