"""Opens one side of a diff: a build folder or a folder of them, on disk or in a git revision."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from kogen.compiler.folder import COMMITTED, COMPILER, RESOURCES, SCHEDULE, Contents, NewerFormat, read_folder
from kogen.errors import KogenError
from kogen.io.text_files import MAX_BYTES
from kogen.review.outline import read_outline

_MAX_DEPTH = 3


def open_side(name: str) -> dict[str, Contents]:
    """Builds by their path below `name`, which is empty if `name` is itself a build."""
    if os.path.isdir(name):
        return _read_builds(Path(name), name)
    if os.path.exists(name):
        raise KogenError(f"{name} is a file; give the build folder")
    if ":" not in name:
        raise KogenError(f"{name}: no such folder; give a build folder, or REV:path for one in git")
    with tempfile.TemporaryDirectory(prefix="kogen-") as scratch:
        try:
            _extract(name, Path(scratch))
            return _read_builds(Path(scratch), name)
        except KogenError as error:
            raise KogenError(str(error).replace(scratch, name.rstrip("/"))) from None
        except OSError as cause:
            raise KogenError(f"{name}: cannot copy it to a temporary folder: {cause.strerror}") from None


def _build_folders(folder: Path, depth: int = 0) -> Iterator[Path]:
    if any(os.path.exists(folder / name) for name in (RESOURCES, SCHEDULE)):
        yield folder
    elif depth < _MAX_DEPTH:
        for child in subfolders(folder):
            yield from _build_folders(child, depth + 1)


def subfolders(folder: Path) -> list[Path]:
    """Without the hidden ones."""
    try:
        return sorted(child for child in folder.iterdir() if os.path.isdir(child) and not child.name.startswith("."))
    except OSError as cause:
        raise KogenError(f"{folder}: cannot read it: {cause.strerror}") from None


def _read_builds(root: Path, shown: str) -> dict[str, Contents]:
    builds = {}
    for folder in _build_folders(root):
        name = "/".join(folder.relative_to(root).parts)
        try:
            contents = read_folder(folder)
            read_outline(contents.schedule, str(folder / SCHEDULE))
        except NewerFormat:
            raise
        except KogenError as error:
            raise KogenError(f"{error}; `kogen build` writes a damaged build again") from None
        builds[name] = replace(contents, origin=f"{shown}/{name}".rstrip("/"))
    if not builds:
        raise KogenError(f"{shown} holds no build: there is no {RESOURCES} in it or in its folders")
    return builds


def _git(name: str, *words: str) -> bytes:
    try:
        done = subprocess.run(["git", *words], capture_output=True, stdin=subprocess.DEVNULL, check=False)
    except OSError as cause:
        raise KogenError(f"{name} is not a folder, and git cannot be run: {cause.strerror}") from None
    if done.returncode:
        reason = (done.stderr.decode(errors="replace").strip().splitlines() or ["no reason given"])[0]
        raise KogenError(f"{name} is not a folder here, nor one in git: {reason.removeprefix('fatal: ')}")
    return done.stdout


def _extract(name: str, scratch: Path) -> None:
    """Copies the files that builds are made of. Nothing is checked out, so no filter or hook runs."""
    if name.startswith(("-", ":")):
        raise KogenError(f"{name}: no such folder; for one in git, write REV:path, such as HEAD:generated")
    for record in _git(name, "ls-tree", "-r", "-z", "--long", "--full-tree", name).split(b"\0")[:-1]:
        header, _, raw = record.partition(b"\t")
        _, kind, blob, size = header.decode().split()
        path = PurePosixPath(os.fsdecode(raw))
        inside = not path.is_absolute() and ".." not in path.parts and len(path.parts) <= _MAX_DEPTH + 1
        if kind == "blob" and inside and path.name in (*COMMITTED, COMPILER):
            if not size.isdigit() or int(size) > MAX_BYTES:
                raise KogenError(f"{name}/{path}: missing from git, or larger than {MAX_BYTES >> 20} MiB")
            (scratch / path).parent.mkdir(parents=True, exist_ok=True)
            (scratch / path).write_bytes(_git(name, "cat-file", "blob", blob))
