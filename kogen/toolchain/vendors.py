"""Each vendor's compiler and disassembler behind one interface. An `Isa` names its toolchain by its language."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from kogen.errors import ToolchainError
from kogen.extras import install_command, missing_modules
from kogen.ir.schedule import Schedule
from kogen.target.isa import BinaryRules, Isa, Language
from kogen.target.schema import Target
from kogen.toolchain import clang, code_object, hiprtc, nvdisasm, nvrtc
from kogen.toolchain.cache import Binary
from kogen.toolchain.check import gcn, sass
from kogen.toolchain.check.instructions import Instruction
from kogen.toolchain.usage import Usage

_FIRST_ROCM = 7  # That supports the architectures of clang.py.


@dataclass(frozen=True)
class Disassembled:
    """One kernel of a binary. `faults` are those that its metadata shows."""

    usage: Usage
    listing: str
    faults: tuple[str, ...] = ()


class Toolchain(Protocol):
    def compile(self, source: str, architecture: str) -> Binary: ...

    def only_kernel(self, binary: Binary, target: Target) -> Disassembled: ...

    def every_kernel(self, binary: Binary, target: Target) -> tuple[dict[str, Disassembled], str]:
        """The kernels by name, and the listing of the whole binary."""

    def parse(self, listing: str) -> list[Instruction]: ...

    def code_faults(self, code: Sequence[Instruction], rules: BinaryRules) -> Iterable[str]:
        """By the rules for a kernel whose blocks exchange nothing."""

    def persistent_faults(self, source: str, listing: str, schedule: Schedule) -> Iterable[str]:
        """By the rules for the persistent kernel, which include those on its polls, publishes and weight loads."""


def _fenced_steps(schedule: Schedule) -> int:
    return len(schedule.models) if schedule.fence_period else 0


class _Cuda:
    def compile(self, source: str, architecture: str) -> Binary:
        return nvrtc.compile_cuda(source, architecture)

    def only_kernel(self, binary: Binary, target: Target) -> Disassembled:
        return Disassembled(nvrtc.usage(binary), nvdisasm.disassemble(binary.code))

    def every_kernel(self, binary: Binary, target: Target) -> tuple[dict[str, Disassembled], str]:
        usages, whole = nvrtc.usages(binary), nvdisasm.disassemble(binary.code)
        listings = nvdisasm.by_kernel(whole)
        names = [name for name in usages if name in listings]
        return {n: Disassembled(usages[n], listings[n], nvrtc.serialised(binary, n)) for n in names}, whole

    def parse(self, listing: str) -> list[Instruction]:
        return sass.parse(listing)

    def code_faults(self, code: Sequence[Instruction], rules: BinaryRules) -> Iterable[str]:
        return sass.code_faults(code, rules)

    def persistent_faults(self, source: str, listing: str, schedule: Schedule) -> Iterable[str]:
        return sass.faults(listing, source, schedule.target.isa.binary, _fenced_steps(schedule))


def takes_clang(architecture: str) -> bool:
    """Whether the fetched clang stands in for ROCm, which it does only where there is no ROCm that can build this."""
    if architecture not in clang.ARCHITECTURES:
        return False
    try:
        if architecture in hiprtc.architectures() and (hiprtc.release() or _FIRST_ROCM) >= _FIRST_ROCM:
            return False
        found = f"this ROCm has {hiprtc.version()}"
    except ToolchainError:
        found = "no working ROCm was found"
    if clang.is_fetched():
        return True
    commands = [install_command("rocm")] if missing_modules("rocm") else []
    raise ToolchainError(
        f"{architecture} needs ROCm {_FIRST_ROCM} or later, but {found}; set ROCM_PATH to one, or to build without the "
        f"card, run `{' && '.join([*commands, clang.setup_command()])}`"
    )


class _Hip:
    def compile(self, source: str, architecture: str) -> Binary:
        return (clang.compile_hip if takes_clang(architecture) else hiprtc.compile_hip)(source, architecture)

    def only_kernel(self, binary: Binary, target: Target) -> Disassembled:
        return self._disassemble(binary, code_object.only_kernel(self._kernels(binary, target)), target)

    def every_kernel(self, binary: Binary, target: Target) -> tuple[dict[str, Disassembled], str]:
        described = self._kernels(binary, target)
        kernels = {name: self._disassemble(binary, metadata, target) for name, metadata in described.items()}
        return kernels, "\n".join(kernel.listing for kernel in kernels.values())

    def parse(self, listing: str) -> list[Instruction]:
        return gcn.parse(listing)

    def code_faults(self, code: Sequence[Instruction], rules: BinaryRules) -> Iterable[str]:
        return gcn.code_faults(code)

    def persistent_faults(self, source: str, listing: str, schedule: Schedule) -> Iterable[str]:
        rules, loads = schedule.target.isa.binary, schedule.stream.stage_loads
        return gcn.faults(source, listing, rules, loads, bool(schedule.links), _fenced_steps(schedule))

    def _kernels(self, binary: Binary, target: Target) -> dict[str, code_object.Metadata]:
        return (clang.kernels if takes_clang(target.architecture) else code_object.kernels)(binary.code)

    def _disassemble(self, binary: Binary, metadata: code_object.Metadata, target: Target) -> Disassembled:
        disassemble = clang.disassemble if takes_clang(target.architecture) else code_object.disassemble
        listing = disassemble(binary.code, target.architecture, metadata.kernel)
        return Disassembled(metadata.usage, listing, tuple(gcn.metadata_faults(metadata, target)))


_TOOLCHAINS: dict[Language, Toolchain] = {"cuda": _Cuda(), "hip": _Hip()}


def toolchain_of(isa: Isa) -> Toolchain:
    return _TOOLCHAINS[isa.language]
