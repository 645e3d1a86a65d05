"""Compiles for either vendor. `compile_kernel` and `compile_prefill` also disassemble and check the result."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import astuple, dataclass

from kogen.errors import SpillError, ToolchainError
from kogen.schedule.phases import Prefill
from kogen.schedule.program import Schedule
from kogen.toolchain import code_object, hiprtc, nvdisasm, nvrtc
from kogen.toolchain.cache import Binary
from kogen.toolchain.check import gcn, limits, phases, sass
from kogen.toolchain.usage import Usage


@dataclass(frozen=True)
class Compiled:
    code: bytes
    usage: Usage
    listing: str


def compile_source(source: str, architecture: str) -> Binary:
    compile_for = hiprtc.compile_hip if architecture.startswith("gfx") else nvrtc.compile_cuda
    return compile_for(source, architecture)


def compile_kernel(source: str, schedule: Schedule) -> Compiled:
    """Raises ToolchainError, with every fault, unless the binary passes the check."""
    target, fenced_steps = schedule.target, len(schedule.models) * schedule.shares_pages
    binary = compile_source(source, target.architecture)
    if target.vendor == "amd":
        described = code_object.metadata(binary.code)
        usage, listing = described.usage, code_object.disassemble(binary.code, target.architecture)
        faults = list(gcn.metadata_faults(described, target))
        faults += gcn.faults(source, listing, schedule.stream.stage_loads, bool(schedule.links), fenced_steps)
    else:
        usage, listing = nvrtc.usage(binary), nvdisasm.disassemble(binary.code)
        faults = list(sass.faults(listing, source, fenced_steps))
    if faults := [*limits.faults(usage, schedule), *faults]:
        error = SpillError if usage.spill_bytes else ToolchainError
        raise error("\n  - ".join([f"the kernel for {target.name} fails the binary check:", *faults]))
    return Compiled(binary.code, usage, listing)


def compile_prefill(source: str, prefill: Prefill) -> Compiled:
    """As `compile_kernel`, for every phase. Each figure of the usage is the highest of any phase."""
    target = prefill.schedule.target
    binary = compile_source(source, target.architecture)
    faults: list[str] = []
    if target.vendor == "amd":
        described = code_object.kernels(binary.code)
        usages = {name: kernel.usage for name, kernel in described.items()}
        listings = {name: code_object.disassemble(binary.code, target.architecture, name) for name in described}
        listing = "\n".join(listings.values())
        faults += (f"{name}: {fault}" for name in described for fault in gcn.metadata_faults(described[name], target))
    else:
        usages, listing = nvrtc.usages(binary), nvdisasm.disassemble(binary.code)
        listings = nvdisasm.by_kernel(listing)
    if faults := [*faults, *phases.faults(prefill, usages, listings)]:
        error = SpillError if any(usage.spill_bytes for usage in usages.values()) else ToolchainError
        raise error("\n  - ".join([f"the prefill kernels for {target.name} fail the binary check:", *faults]))
    return Compiled(binary.code, _highest(usages.values()), listing)


def _highest(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(max, zip(*map(astuple, usages), strict=True)))
