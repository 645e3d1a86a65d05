"""How long instructions take, in cycles, for the count of a kernel's inner loops. docs/design/costs.md has the sources.

It is apart from `Isa` because cards with the same instructions run them at different rates.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rate:
    """Instructions that match `opcodes` keep each of `units` busy for its cycles. Each SIMD has its own units."""

    opcodes: str
    units: tuple[tuple[str, float], ...]
    latency: float = 0  # Until its result is there, unless the compiler allows for that itself.


@dataclass(frozen=True)
class Timing:
    architectures: str  # A pattern.
    issue_cycles: int  # Between two instructions of a warp, at least.
    branch_cycles: int  # What a taken branch adds.
    shared_ports: int  # Of shared memory or LDS. Each serves its own SIMDs.
    shared_bytes_per_cycle: int  # Of one port.
    shared_latency: int  # Of a load, beyond the cycles that its bytes take.
    rates: tuple[Rate, ...]  # The first that matches counts.

    def rate_of(self, opcode: str) -> Rate:
        return next(rate for rate in self.rates if re.match(rate.opcodes, opcode))


def _nvidia(architectures: str, mma: float, fp32: int = 1) -> Timing:
    """A scheduler issues one instruction a cycle. The assembler writes every fixed latency into the code."""

    def rate(opcodes: str, unit: str, cycles: float, latency: float = 0) -> Rate:
        return Rate(opcodes, (("issue", 1), (unit, cycles)), latency)

    rates = (
        rate("[HI]MMA", "matrix", mma, 33),
        # The CUDA guide's table of throughputs, in results a cycle for an SM of four schedulers.
        rate("FADD|FMUL|FFMA", "fp32", fp32),  # 128, or 64.
        rate("IMAD|IDP|VIADD|HADD2|HMUL2|HFMA2", "multiplier", 2),  # 64.
        rate("MUFU|I2F(?!P)|F2I|F2F(?!P)|POPC|FLO|BREV", "special", 8, 18),  # 16.
        rate("SYNCS|ATOMS|SHFL|REDUX|LDS|STS|MEMBAR|FENCE", "memory", 2, 29),
        rate("S2U?R|R2UR|LDC", "memory", 2, 29),  # Assumed to take as long as a load from shared memory.
        rate("BRA|BSSY|BSYNC|BREAK|WARPSYNC|NOP|YIELD", "branch", 1),
        rate("U", "uniform", 2),
        rate("", "integer", 2),  # 64, for logic, shifts, comparisons and packing conversions.
    )
    return Timing(
        architectures,
        issue_cycles=1,
        branch_cycles=10,
        shared_ports=1,
        shared_bytes_per_cycle=128,
        shared_latency=28,
        rates=rates,
    )


def _mfma(shapes: str, cycles: int, vector_cycles: int = 4) -> Rate:
    """Other vector instructions may issue while it runs, once it has read its operands."""
    return Rate(f"v_mfma_.32_({shapes})", (("vector", vector_cycles), ("matrix", cycles)))


# A SIMD has 16 lanes, so a wave issues every fourth cycle. The compiler pads every hazard with `s_nop`.
_CDNA3 = Timing(
    architectures="gfx9",
    issue_cycles=4,
    branch_cycles=16,
    shared_ports=2,
    shared_bytes_per_cycle=64,
    shared_latency=48,
    rates=(
        _mfma("4x4x", 8),
        _mfma("16x16x(16|32)", 16),
        _mfma("", 32),
        Rate(r"v_pk_\w+_[fb]32|v_dot", (("vector", 4), ("matrix", 4))),  # These cannot run beside an MFMA.
        Rate(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_|v_mul_(lo|hi)_[ui]32|v_mad_[ui]64", (("vector", 16),)),
        Rate("v_read(first)?lane|v_cmp", (("vector", 4),), latency=20),  # Until the scalar unit has the result.
        Rate("v_", (("vector", 4),)),
        Rate("s_(waitcnt|nop)", ()),
        Rate("s_", (("scalar", 4),)),
        Rate("", (("memory", 4),)),
    ),
)

# An architecture gets the last one that matches it. `mma` is the cycles of an m16n8k16 with fp32 sums.
TIMINGS = [
    _nvidia("sm_", mma=32),  # Cards for graphics: 512 FLOP a cycle for an SM.
    _nvidia("sm_80", mma=8, fp32=2),  # 2,048.
    _nvidia(r"sm_(9|10)\d", mma=6.4),  # 63% of Hopper's 4,096, which only wgmma reaches. Assumed for sm_100.
    _CDNA3,
    replace(
        _CDNA3,
        architectures="gfx950",
        shared_bytes_per_cycle=128,
        rates=(_mfma("16x16x(32_b?f16|64_i8)", 16, vector_cycles=8), *_CDNA3.rates),
    ),
]


def timing_of(architecture: str) -> Timing:
    return next(timing for timing in reversed(TIMINGS) if re.match(timing.architectures, architecture))
