"""A temporary folder for the files that a compiler or the loader needs on disk."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kogen.errors import ToolchainError


@contextmanager
def scratch_folder(files: Mapping[str, bytes]) -> Iterator[Path]:
    """It starts with `files`, and is removed afterwards."""
    try:
        with tempfile.TemporaryDirectory(prefix="kogen-") as name:
            for file, content in files.items():
                Path(name, file).write_bytes(content)
            yield Path(name)
    except OSError as cause:
        raise ToolchainError(
            f"cannot write a temporary file: {cause.strerror}; set TMPDIR to a folder with free space, or raise the "
            "limit on the size of a file (ulimit -f)"
        ) from None
