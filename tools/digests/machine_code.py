"""Compares machine code with that of a saved run or another revision, for changes that only rename."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kogen.toolchain import elf
from kogen.toolchain.kernels import compile_source
from tools.digests.outputs import ROOT, Output


def save(outputs: Sequence[Output], folder: Path) -> None:
    for output in outputs:
        (folder / output.name).mkdir(parents=True, exist_ok=True)
        for part, text in output.parts.items():
            (folder / output.name / part).write_text(text)


@contextmanager
def saved_run(name: str, pattern: str) -> Iterator[Path]:
    """The folder `name` if there is one. Otherwise the git revision of that name saves its builds."""
    if os.path.isdir(name):
        yield Path(name)
        return
    with tempfile.TemporaryDirectory(prefix="kogen-") as scratch:
        archive = subprocess.run(["git", "archive", name], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x"], cwd=scratch, input=archive, check=True)
        command = [sys.executable, "-m", "tools.digests", "--save", "saved", "--only", pattern]
        subprocess.run(command, cwd=scratch, env={**os.environ, "PYTHONPATH": scratch}, check=True)
        yield Path(scratch) / "saved"


def same_machine_code(before: str, after: str, architecture: str) -> bool:
    if before == after:
        return True
    # The instructions and constants that reach the GPU, without names and line numbers.
    old, new = (sorted(elf.sections(compile_source(one, architecture).code, elf.ALLOCATED)) for one in (before, after))
    return old == new
