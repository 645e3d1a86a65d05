"""Reads AMD's machine code for the count. The compiler has placed every wait and padded every hazard."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from functools import cache

from kogen.target.isa import REGISTER_BYTES
from kogen.target.timing import Timing
from kogen.toolchain.check import gcn
from kogen.toolchain.check.instructions import Instruction
from kogen.toolchain.loops.steps import Flow, Jump, Role, Step

_LANES = 64
_ROLES: dict[Role, str] = {
    "product": "v_mfma|v_dot4",
    "release": "ds_add_u32",
    "load": "ds_read",
    "move": "v_mov_b(32|64)_e|v_accvgpr|v_pk_mov",
    "spill": "v_readlane|v_writelane",
    "exchange": "buffer_|ds_add_rtn|s_barrier",
    "softmax": "v_exp_",
    "timeout": "s_sleep|s_memrealtime",
}
_REGISTERS = re.compile(r"\b([vas])(?:(\d+)\b|\[(\d+):(\d+)\])|\b(vcc)")
_NO_RESULT = re.compile(r"ds_(write|add_u)|\w+_store|s_(cmp|bitcmp|c?branch)")
_KEEPS_RESULT = re.compile(r"v_(fmac|mac|dot\w+c_|writelane)|.*(UNUSED_PRESERVE|_d16)")


@cache
def _role(opcode: str) -> Role:
    return next((role for role, pattern in _ROLES.items() if re.match(pattern, opcode)), "other")


def _registers(operand: str) -> tuple[str, ...]:
    found = _REGISTERS.search(operand)
    if not found or found[5]:
        return ("vcc",) if found else ()
    return tuple(f"{found[1]}{n}" for n in range(int(found[2] or found[3]), int(found[2] or found[4]) + 1))


def _lane_bytes(opcode: str) -> int:
    """That an instruction of LDS moves. A bank gives a whole word."""
    bits = re.search(r"_[buif](\d+)", opcode)
    each = max(REGISTER_BYTES, int(bits[1]) // 8 if bits else 0)
    return 2 * each if re.match("ds_(read|write)2", opcode) else each


class GcnReader:
    def parse(self, listing: str) -> list[Instruction]:
        return gcn.parse(listing)

    def role(self, one: Instruction) -> Role:
        return _role(one.opcode)

    def jump(self, one: Instruction) -> Jump | None:
        if not one.opcode.startswith(("s_branch", "s_cbranch", "s_setpc", "s_endpgm")):
            return None
        label = re.search(r"\.L\w+", one.operands)
        return Jump(label[0] if label else None, one.opcode.startswith("s_cbranch"), one.opcode.endswith("execz"))

    def flow(self, one: Instruction) -> Flow:
        operands = tuple(map(_registers, one.operands.split(", ")))
        if _NO_RESULT.match(one.opcode):
            return Flow((), (*operands, ("vcc",)) if "vcc" in one.opcode else operands)
        keeps = _KEEPS_RESULT.match(f"{one.opcode} {one.operands}")
        return Flow(operands[0], (*operands[1:], operands[0]) if keeps else operands[1:])

    def element_bits(self, product: Instruction) -> int:
        return 16 if re.search("f16", product.opcode) else 8

    def is_integer(self, product: Instruction) -> bool:
        return "_i32_" in product.opcode

    def steps(self, turn: Sequence[Instruction], timing: Timing) -> list[Step]:
        """LDS answers in order, so `lgkmcnt(n)` waits for the access that has n after it, perhaps of the last turn."""
        accesses = sum(one.opcode.startswith("ds_") for one in turn)
        steps, made = [], 0
        for one in turn:
            rate, flow = timing.rate_of(one.opcode), self.flow(one)
            cycles, shared = timing.issue_cycles, 0.0
            awaits: list[Hashable] = []
            signals: list[tuple[Hashable, float]] = [(name, rate.latency) for name in flow.writes if rate.latency]
            if one.opcode == "s_nop":
                cycles *= int(one.operands, 0) + 1
            elif pending := re.search(r"lgkmcnt\((\d+)\)", one.operands):
                if int(pending[1]) < accesses:
                    awaits.append((made - 1 - int(pending[1])) % accesses)
            elif one.opcode.startswith("s_"):
                awaits += (name for operand in flow.reads for name in operand)
            elif one.opcode.startswith("ds_"):
                signals.append((made, timing.shared_latency))
                shared, made = _lane_bytes(one.opcode) * _LANES / timing.shared_bytes_per_cycle, made + 1
            steps.append(Step(cycles, rate.units, shared, tuple(awaits), tuple(signals)))
        return steps
