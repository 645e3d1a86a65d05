"""Rules on each phase of prefill, for both vendors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from kogen.ir.prefill import Prefill, PrefillPhase
from kogen.toolchain.check.limits import register_limit
from kogen.toolchain.usage import Usage
from kogen.toolchain.vendors import Disassembled, toolchain_of

_WAY_OUT = "read the prompt through the decode kernel, and report this with the model's config"


def faults(prefill: Prefill, kernels: Mapping[str, Disassembled]) -> Iterator[str]:
    for phase in prefill.phases:
        if phase.name not in kernels:
            yield f"{phase.name}: the binary has no such kernel; render the source from this plan"
        else:
            kernel = kernels[phase.name]
            found = (
                *kernel.faults,
                *_limit_faults(prefill, phase, kernel.usage),
                *_code_faults(prefill, phase, kernel.listing),
            )
            yield from (f"{phase.name}: {fault}" for fault in found)


def _limit_faults(prefill: Prefill, phase: PrefillPhase, usage: Usage) -> Iterator[str]:
    target = prefill.schedule.target
    if usage.spill_bytes:
        yield f"it spills {usage.spill_bytes:,} bytes and the limit is 0; {_WAY_OUT}"
    elif usage.stack_bytes:
        yield f"a thread takes {usage.stack_bytes:,} bytes of stack and the limit is 0; {_WAY_OUT}"
    if usage.registers > (limit := register_limit(target.compute, phase.threads)):
        yield (
            f"a thread takes {usage.registers} registers, but {target.name} has {limit} for each of "
            f"{phase.threads} threads; correct the target's register figures"
        )
    if (taken := phase.shared_bytes + usage.static_shared_bytes) > (allowed := target.compute.shared_bytes_per_block):
        yield f"a block takes {taken:,} bytes of shared memory, but {target.name} allows {allowed:,}; declare none"


def _code_faults(prefill: Prefill, phase: PrefillPhase, listing: str) -> Iterator[str]:
    isa = prefill.schedule.target.isa
    toolchain, matrix = toolchain_of(isa), isa.binary.matrix_opcode
    code = toolchain.parse(listing)
    yield from toolchain.code_faults(code, isa.binary)
    products = (matrix, isa.binary.warpgroup_opcode or matrix)
    if phase.multiplies and not any(one.opcode.startswith(products) for one in code):
        yield f"it has no {matrix} instruction; multiply through the prelude's mma_product"
    if (wait := isa.binary.early_launch_opcode) and not any(one.opcode.startswith(wait) for one in code):
        yield f"it has no {wait} instruction, so it may run ahead of the phase before it; begin it with a Block"
