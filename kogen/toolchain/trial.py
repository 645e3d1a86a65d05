"""Tries a compiler on the prelude. It runs in a child process, because a broken ROCm may end the one that calls it."""

from __future__ import annotations

import os
import re
import subprocess
import sys

from kogen.errors import ToolchainError
from kogen.render.support import render_support
from kogen.target.schema import Target
from kogen.toolchain.kernels import compile_source

_TIMEOUT_S = 120


def compile_prelude(target: Target) -> str:
    """Compiles the support kernels, which start with the whole prelude, and returns the compiler's name.

    The text of an error goes on from the compiler's name.
    """
    source = render_support(target.isa.language, target)
    command = [sys.executable, "-P", "-m", __name__, target.architecture]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    failure = f"does not compile the prelude for {target.architecture}"
    try:
        done = subprocess.run(
            command, input=source, env=environment, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise ToolchainError(f"{failure} within {_TIMEOUT_S} s") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"]
        reason = next((line for line in lines if "error" in line.lower()), lines[0])
        raise ToolchainError(f"{failure} ({reason[:300]})")
    return done.stdout.strip()


def _main(architecture: str) -> None:
    try:
        code = compile_source(sys.stdin.read(), architecture).code
    except ToolchainError as error:
        sys.exit(str(error))
    release = re.search(rb"clang version (\d[\w.]*)", code)
    print(f"clang {release[1].decode()}" if release else "compiler")


if __name__ == "__main__":
    _main(sys.argv[1])
