"""Reads NVIDIA's machine code for the count.

The assembler schedules it. Each instruction has 128 bits, of which some that the listing leaves out say how long the
warp stalls after it, which of six scoreboards it sets, and which it waits for.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

from kogen.target.isa import REGISTER_BYTES
from kogen.target.timing import Timing
from kogen.toolchain.check import sass
from kogen.toolchain.check.instructions import Instruction
from kogen.toolchain.loops.steps import Flow, Jump, Role, Step

_LANES, _INSTRUCTION_BYTES, _CONTROL_BIT, _SCOREBOARDS = 32, 16, 105, 6
_ROLES: dict[Role, str] = {
    "product": "[HI]MMA|IDP",
    "release": r"SYNCS\.ARRIVE|ATOMS",
    "load": "LDS",
    "move": r"MOV|IMAD\.MOV",
    "exchange": r"BAR|LDG\S*STRONG",
    "softmax": r"MUFU\.EX2",
}
_SHARED = ("LDS", "STS", "ATOMS", "SYNCS", "SHFL")
_REGISTER = re.compile(r"\bR(\d+)")


@cache
def _role(opcode: str) -> Role:
    return next((role for role, pattern in _ROLES.items() if re.match(pattern, opcode)), "other")


def _words(opcode: str) -> int:
    """That a lane loads or stores."""
    if found := re.match(r"LDSM.*\.(\d)$", opcode):
        return int(found[1])
    return 4 if ".128" in opcode else 2 if ".64" in opcode or ".WIDE" in opcode else 1


class SassReader:
    def __init__(self, text: bytes) -> None:
        """`text` is the section of the binary that the listing shows."""
        self._text = text

    def parse(self, listing: str) -> list[Instruction]:
        return sass.parse(listing)

    def role(self, one: Instruction) -> Role:
        """A wait reads the timer, or calls a function that does. A call to a label is only a jump."""
        calls = one.opcode.startswith("CALL") and ".L_" not in one.operands
        return "timeout" if calls or "SR_GLOBALTIMER" in one.operands else _role(one.opcode)

    def jump(self, one: Instruction) -> Jump | None:
        label = re.search(r"\.L_\w+", one.operands)
        if one.opcode.startswith(("EXIT", "RET", "BRX")):
            return Jump(None, bool(one.guard))
        if not label or not one.opcode.startswith(("BRA", "CALL")) or ".DIV" in one.opcode:  # Warps stay converged.
            return None
        return Jump(label[0], bool(one.guard) or "," in one.operands)

    def flow(self, one: Instruction) -> Flow:
        operands = [operand for operand in one.operands.split(", ") if not re.fullmatch(r"!?U?P[T\d]", operand)]
        sizes = [4, 4, 2, 4] if "MMA" in one.opcode else [_words(one.opcode), *[1] * len(operands)]
        registers = [
            tuple(f"R{int(first) + n}" for first in _REGISTER.findall(operand) for n in range(size))
            for operand, size in zip(operands, sizes, strict=False)
        ]
        if not operands or "[" in operands[0] or "SETP" in one.opcode:
            return Flow((), tuple(registers))
        return Flow(registers[0], (*registers[1:], registers[0]) if one.guard else tuple(registers[1:]))

    def element_bits(self, product: Instruction) -> int:
        return 8 if self.is_integer(product) else 16

    def is_integer(self, product: Instruction) -> bool:
        return product.opcode.startswith("I")

    def steps(self, turn: Sequence[Instruction], timing: Timing) -> list[Step]:
        return [self._step(one, timing) for one in turn]

    def _step(self, one: Instruction, timing: Timing) -> Step:
        control = int.from_bytes(self._text[one.offset : one.offset + _INSTRUCTION_BYTES], "little") >> _CONTROL_BIT
        stall, written, read, waits = control & 15, control >> 5 & 7, control >> 8 & 7, control >> 11
        rate = timing.rate_of(one.opcode)
        shared = _words(one.opcode) * REGISTER_BYTES * _LANES / timing.shared_bytes_per_cycle
        latency = timing.shared_latency if self.role(one) == "load" else rate.latency
        # Its operands have been read when shared memory takes it.
        signals = [(board, after) for board, after in ((written, latency), (read, 0)) if board < _SCOREBOARDS]
        return Step(
            max(stall, timing.issue_cycles),
            rate.units,
            shared if one.opcode.startswith(_SHARED) else 0,
            tuple(board for board in range(_SCOREBOARDS) if waits >> board & 1),
            tuple(signals),
        )
