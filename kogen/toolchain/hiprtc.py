"""Compiles HIP source to a code object. It needs no GPU and no driver."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from kogen.errors import ToolchainError
from kogen.extras import install_command
from kogen.toolchain.cache import Binary, cached, file_identity, without_banner
from kogen.toolchain.rocm import require_rocm

ISA_PREFIX = "amdgcn-amd-amdhsa--"
OPTIONS = (
    # As for NVRTC: no contraction into FMAs, and division and square roots without their slow, exact forms.
    *("-O3", "-std=c++17", "-ffp-contract=off", "-fno-hip-fp32-correctly-rounded-divide-sqrt"),
    # That pass moves every task's constants and buffer descriptors ahead of the loop over tokens, where they spill.
    *("-mllvm", "-disable-machine-licm"),
    # One lane adds to a barrier's counter, so there is nothing to gain by counting the active lanes first.
    *("-mllvm", "-amdgpu-atomic-optimizer-strategy=None"),
)


def _call(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise ToolchainError(f"hiprtc failed: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def _libraries() -> tuple[Path, Path]:
    """The files of hiprtc and of the compiler behind it. A process loads them once, so this is settled once."""
    rocm = require_rocm()
    try:
        from rocm.bindings import amd_comgr, hiprtc
    except ImportError as cause:
        raise ToolchainError(f"cannot import hip-python ({cause}); run `{install_command('rocm')}`") from None
    try:
        _call(hiprtc.hiprtcVersion())
        amd_comgr.amd_comgr_get_version()
    except (RuntimeError, OSError) as cause:
        raise ToolchainError(f"cannot load the ROCm in {rocm.folder} ({cause}); {rocm.way_out}") from None
    return library_file("hiprtc").resolve(), library_file("amd_comgr").resolve()


def library_file(name: str) -> Path:
    """Where hip-python loads one of ROCm's libraries from."""
    from rocm.bindings.util.paths import get_library_path

    return Path(os.fsdecode(get_library_path(name)))


def version() -> str:
    """HIP's release, which is in the library's name. `hiprtcVersion` gives the same answer in every release."""
    found = re.search(r"\.so\.(\d+(\.\d+)*)", _libraries()[0].name)
    return f"hiprtc {found[1]}" if found else "hiprtc"


def identity() -> str:
    """Differs between any two builds of the compiler."""
    front, back = _libraries()
    llvm = sorted({file.resolve() for file in back.parent.glob("libLLVM*.so*")})
    return " ".join(file_identity(file) for file in (front, back, *llvm))


@cache
def architectures() -> tuple[str, ...]:
    _libraries()
    from rocm.comgr import comgr

    return tuple(name.removeprefix(ISA_PREFIX) for name in comgr.get_isa_names())


def release() -> int | None:
    """The first number of the version, if the library's name has one."""
    found = re.search(r"\d+", version())
    return int(found[0]) if found else None


def compile_hip(source: str, architecture: str) -> Binary:
    options = (f"--offload-arch={architecture}", *OPTIONS)
    if architecture not in architectures():  # hiprtc would crash the process.
        known = ", ".join(name for name in architectures() if re.fullmatch(r"gfx9[4-9].", name))
        raise ToolchainError(
            f"{version()} does not know {architecture} (of that family it knows {known or 'none'}); "
            "use a ROCm that does (from pip, or else named by ROCM_PATH), or correct the target's architecture"
        )
    source = without_banner(source)
    return cached((identity(), *options, source), lambda: _compile(source, options))


def _compile(source: str, options: tuple[str, ...]) -> Binary:
    from rocm.bindings import hiprtc

    program = _call(hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.hip", 0, [], []))
    try:
        (status,) = hiprtc.hiprtcCompileProgram(program, len(options), [option.encode() for option in options])
        raw = bytearray(_call(hiprtc.hiprtcGetProgramLogSize(program)))
        if raw:
            _call(hiprtc.hiprtcGetProgramLog(program, raw))
        log = re.sub(r"\S*/input/", "", raw.replace(b"\0", b"").decode(errors="replace"))  # A temporary folder.
        if status:
            raise ToolchainError(f"hiprtc could not compile the kernel with {options[0]}:\n{log[:2000].rstrip()}")
        code = bytearray(_call(hiprtc.hiprtcGetCodeSize(program)))
        _call(hiprtc.hiprtcGetCode(program, code))
        return Binary(bytes(code), log)
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())
