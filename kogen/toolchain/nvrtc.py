"""Compiles CUDA source to a cubin. It needs no GPU and no driver."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from kogen.errors import ToolchainError
from kogen.extras import reinstall_command
from kogen.toolchain.cache import Binary, cached, file_identity, without_banner
from kogen.toolchain.usage import Usage

PACKAGE = "nvidia-cuda-nvrtc"
# No contraction into FMAs, so that kernels that differ in their knobs round alike. Division and square roots are
# within 2 ulp, which spares them a call to a slow path.
_OPTIONS = ("--std=c++17", "--fmad=false", "--prec-div=false", "--prec-sqrt=false", "--ptxas-options=-v")
# Line tables leave the code as it is. The file's name goes into them, and the working folder too if that is relative.
_LINE_TABLES = "--generate-line-info"
SOURCE_NAME = "/kernel.cu"


def _call(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise ToolchainError(f"NVRTC failed: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def version() -> str:
    try:
        major, minor = _call(nvrtc.nvrtcVersion())
    except (RuntimeError, OSError) as cause:
        reason = str(cause).splitlines()[0]
        raise ToolchainError(f"cannot load NVRTC ({reason}); run `{reinstall_command(PACKAGE)}`") from None
    return f"NVRTC {major}.{minor}"


@cache
def _identity() -> str:
    """The version has no patch level, so the library's file stands for that."""
    release, library = version(), load_nvidia_dynamic_lib("nvrtc").abs_path
    return f"{release} {file_identity(Path(library))}" if library else release


def compile_cuda(source: str, architecture: str) -> Binary:
    options = (f"--gpu-architecture={architecture}", *_OPTIONS, _LINE_TABLES)
    source = without_banner(source)
    return cached((_identity(), *options, source), lambda: _compile(source, options))


def _compile(source: str, options: tuple[str, ...]) -> Binary:
    program = _call(nvrtc.nvrtcCreateProgram(source.encode(), SOURCE_NAME.encode(), 0, [], []))
    try:
        # The driver's own cache would answer without the resource report.
        arguments = [option.encode() for option in (*options, "--no-cache")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        raw = bytearray(_call(nvrtc.nvrtcGetProgramLogSize(program)))
        _call(nvrtc.nvrtcGetProgramLog(program, raw))
        log = raw.replace(b"\0", b"").decode(errors="replace").replace(SOURCE_NAME, SOURCE_NAME.lstrip("/"))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise ToolchainError(f"NVRTC could not compile the kernel with {options[0]}:\n{log[:2000].rstrip()}")
        code = bytearray(_call(nvrtc.nvrtcGetCUBINSize(program)))
        _call(nvrtc.nvrtcGetCUBIN(program, code))
        return Binary(bytes(code), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def usage(binary: Binary) -> Usage:
    def figure(pattern: str) -> int:
        found = re.findall(pattern, binary.log)
        if not found:
            raise ToolchainError(f"the compiler's report lacks {pattern!r}:\n{binary.log}")
        return max(map(int, found))

    spills = figure(r"(\d+) bytes spill stores") + figure(r"(\d+) bytes spill loads")
    shared = max(map(int, re.findall(r"(\d+) bytes smem", binary.log)), default=0)
    return Usage(version(), figure(r"Used (\d+) registers"), figure(r"(\d+) bytes stack frame"), spills, shared)


def usages(binary: Binary) -> dict[str, Usage]:
    """Each kernel's own figures."""
    _, *parts = re.split(r"Compiling entry function '(\w+)'", binary.log)
    return {name: usage(Binary(binary.code, log)) for name, log in zip(parts[::2], parts[1::2], strict=True)}


def serialised(binary: Binary, kernel: str) -> tuple[str, ...]:
    """The assembler only warns when it has to wait after each wgmma, which halves their rate."""
    reasons = re.findall(
        rf"instructions are serialized due to (.*?) (?:in|for) (?:the )?function '{kernel}'", binary.log
    )
    return tuple(f"its wgmma are serialised due to {why}; touch their registers only after a wait" for why in reasons)
