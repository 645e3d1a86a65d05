"""Finds where build folders are not what `kogen build` would write. It writes nothing and needs no compiler."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kogen.compiler.folder import COMMITTED, Contents, NewerFormat, is_generated_source, read_folder
from kogen.errors import KogenError
from kogen.io.authorship import read_output
from kogen.io.digests import without_digest
from kogen.review.changes import Change
from kogen.review.comparison import compare
from kogen.review.project import Project, folder_key
from kogen.review.revisions import subfolders


@dataclass(frozen=True)
class Drift:
    """Building again cures every kind but `stray`. `changes` lead from what is there to what would be written."""

    path: str
    kind: Literal["changed", "missing", "damaged", "stray"]
    summary: str
    changes: tuple[Change, ...] = ()


def find_drift(folder: Path, expected: Contents) -> Iterator[Drift]:
    files = expected.committed_files()
    stale = sorted(name for name, content in files.items() if not _holds(folder / name, content))
    missing = [name for name in stale if not os.path.lexists(folder / name)]
    current = expected.kernel_files.source
    if len(missing) == len(files):
        yield Drift(str(folder), "missing", f"there is no build of {expected.origin}")
    elif stale:
        try:
            found = read_folder(folder)
            changes = tuple(compare(found, expected))
        except NewerFormat:
            raise
        except KogenError as error:
            if missing:
                yield Drift(str(folder), "missing", f"it lacks {' and '.join(missing)}")
            else:
                yield Drift(str(folder), "damaged", str(error))
        else:
            current = found.kernel_files.source
            how = "" if changes else ", but only in line endings, spacing or encoding"
            yield Drift(str(folder), "changed", f"out of date in {', '.join(stale)}{how}", changes)
    for name in COMMITTED:
        if name not in (*files, current) and is_generated_source(folder / name):
            yield Drift(str(folder / name), "stray", "the source of an earlier build for another vendor; delete it")


def _holds(path: Path, content: bytes) -> bool:
    """An older kogen wrote the same file without its digest."""
    return read_output(path) in (content, without_digest(content.decode()).encode())


def find_strays(project: Project) -> Iterator[Drift]:
    """The folders in `generated/` that no entry makes, for any target."""
    made = {folder_key(job.folder) for job in project.jobs}
    parents = {parent for folder in made for parent in folder.parents}

    def search(folder: Path) -> Iterator[Drift]:
        for child in subfolders(folder):
            key = folder_key(child)
            if key in parents - made and not child.is_symlink():
                yield from search(child)
            elif key not in parents | made:
                yield Drift(str(child), "stray", f"no entry of {project.path} makes it; delete it, or add an entry")

    if os.path.isdir(project.generated):
        yield from search(project.generated)
