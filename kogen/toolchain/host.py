"""Compiles kernel source, with the simulator's prelude, to a shared library for this machine."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

from kogen.errors import ToolchainError
from kogen.toolchain.cache import Binary, cached, without_banner
from kogen.toolchain.scratch import scratch_folder

# Fibers switch stacks by hand, which stack protectors and shadow stacks would take for an attack.
_OPTIONS = ("-std=c++17", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-semantic-interposition", "-w")
_X86_OPTIONS = ("-fcf-protection=none",)
# A kernel throws nothing, and the compiler need not collect its own garbage. That saves a fifth of its time.
_QUICKER = (
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-fvisibility-inlines-hidden",
    "--param=ggc-min-heapsize=1000000",
)
_TIMEOUT_S = 600


@cache
def _compiler(chosen: str) -> tuple[tuple[str, ...], str]:
    """The command, and the text that identifies the compiler behind it."""
    command = shlex.split(chosen) or [name for name in ("c++", "g++", "clang++") if shutil.which(name)][:1]
    if not command or not shutil.which(command[0]):
        raise ToolchainError(
            f"the simulator needs a C++17 compiler and {chosen or 'c++'} was not found; "
            "install g++ or clang++, or name one in CXX"
        )
    identity = _run([*command, "--version"], Path.cwd()) + " ".join((platform.machine(), *platform.libc_ver()))
    return (*command, *_OPTIONS, *(_X86_OPTIONS if platform.machine() == "x86_64" else ())), identity


def _run(command: list[str], folder: Path) -> str:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_TIMEOUT_S, check=False)
    except (OSError, subprocess.TimeoutExpired) as cause:
        raise ToolchainError(f"{command[0]} did not run to its end: {cause}") from None
    if done.returncode:
        raise ToolchainError(f"{command[0]} failed:\n{done.stderr[:2000].rstrip()}")
    return done.stdout


def compile_simulated(source: str, machine_source: str) -> Binary:
    """The machine is compiled once and linked into each kernel's library, so that libraries share no state."""
    command, identity = _compiler(os.environ.get("CXX", ""))
    source = without_banner(source)

    def build(files: dict[str, bytes], *options: str) -> Binary:
        with scratch_folder(files) as folder:
            log = _run([*command, *options, *files, "-o", "output"], folder)
            return Binary((folder / "output").read_bytes(), log)

    def link() -> Binary:
        compile_machine = ("-O3", "-c")
        machine = cached(
            (identity, *command, *compile_machine, machine_source),
            lambda: build({"machine.cpp": machine_source.encode()}, *compile_machine),
        )
        return build({"kernel.cpp": source.encode(), "machine.o": machine.code}, *options)

    # -O1 compiles for twice as long and gains little, since most of the time is spent in the machine.
    options = ("-Og", *_QUICKER, "-shared", "-Wl,-Bsymbolic")
    return cached((identity, *command, *options, machine_source, source), link)
