"""Disassembles a cubin."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

from kogen.errors import ToolchainError
from kogen.extras import reinstall_command
from kogen.toolchain.cache import Binary, cached, file_identity
from kogen.toolchain.nvrtc import SOURCE_NAME
from kogen.toolchain.scratch import scratch_folder

_PACKAGE = "nvidia-cuda-nvdisasm"
_OPTIONS = ("--print-code", "--print-line-info-inline")
_TIMEOUT_S = 300
_LISTING_FORMAT = "sass listing 1"
_ORIGINS = re.compile(r"(?:^[ \t]*//## File .*\n)+", re.M)
_OWN_LINE = re.compile(rf'//## File "{re.escape(SOURCE_NAME)}", line (\d+)')


@cache
def _packaged() -> Path | None:
    try:
        files = metadata.files(_PACKAGE) or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()) for file in files if file.name == "nvdisasm"), None)


def program() -> Path:
    """That of NVIDIA's wheel, else one on PATH."""
    for path in (_packaged(), shutil.which("nvdisasm")):
        if path and os.access(path, os.X_OK):
            return Path(path)
    raise ToolchainError(f"checking a kernel needs nvdisasm, which was not found; run `{reinstall_command(_PACKAGE)}`")


def _run(*arguments: str | Path) -> str:
    try:
        done = subprocess.run((program(), *arguments), capture_output=True, text=True, timeout=_TIMEOUT_S, check=False)
    except (OSError, subprocess.TimeoutExpired) as cause:
        raise ToolchainError(f"nvdisasm did not run to its end: {cause}") from None
    if done.returncode:
        raise ToolchainError(f"{program()} failed ({done.stderr[:500].strip()}); run `{reinstall_command(_PACKAGE)}`")
    return done.stdout


def version() -> str:
    return "nvdisasm " + _run("--version").partition(", V")[2].partition("\n")[0]


def disassemble(code: bytes) -> str:
    """The code. A comment `// line 90 < 675` says that what follows comes from source line 90, inlined at 675."""

    def run() -> Binary:
        with scratch_folder({"kernel.cubin": code}) as folder:
            return Binary(_shorten(_run(*_OPTIONS, folder / "kernel.cubin")).encode(), "")

    key = (_LISTING_FORMAT, file_identity(program()), *_OPTIONS, hashlib.sha256(code).hexdigest())
    return cached(key, run).code.decode()


def by_kernel(listing: str) -> dict[str, str]:
    _, *parts = re.split(r"(?m)^\.text\.(\w+):$", listing)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _shorten(listing: str) -> str:
    """nvdisasm takes a line, with two file names, for each level of inlining."""
    return _ORIGINS.sub(lambda chain: f"        // line {' < '.join(_OWN_LINE.findall(chain[0])) or '?'}\n", listing)
