"""Writes a build folder in place of an earlier build, and loses no file that a user wrote or edited."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kogen.compiler.folder import (
    COMMITTED,
    COMPILED,
    COMPILER,
    INPUTS,
    KERNEL_FILES,
    RESOURCES,
    Contents,
    NewerFormat,
    read_compiler_report,
    read_report,
    report_bytes,
    sha256,
)
from kogen.errors import KogenError
from kogen.io.atomic import lock_folder
from kogen.io.authorship import EDITED, FOREIGN, Obstacle, find_obstacle, read_output, read_output_text, refuse
from kogen.io.digests import has_digest, is_unedited
from kogen.io.outputs import check_folder, reporting

_IGNORED = (*COMPILED, COMPILER)
_GIT_RULES = {
    ".gitignore": "# These depend on the compiler's version.\n" + "".join(f"/{name}\n" for name in _IGNORED),
    ".gitattributes": "# `kogen build --check` compares bytes.\n* text=auto eol=lf\n",
}
_OLDER_FIGURES = {
    "compiler",
    "registers",
    "stack_bytes",
    "spill_bytes",
    "static_shared_bytes",
    "scalar_registers",
    "scalar_spills",
}
_log = logging.getLogger("kogen")


def has_git_rules(folder: Path) -> bool:
    return any(read_output(folder / name) == rules.encode() for name, rules in _GIT_RULES.items())


def all_files(contents: Contents, binary: bytes, listing: str) -> dict[str, bytes]:
    """The files in the order in which they are written: the compiler's report precedes the two that it vouches for."""
    names = contents.kernel_files
    committed, compiled = contents.committed_files(), {names.binary: binary, names.listing: listing.encode()}
    digests = {name: sha256((committed | compiled)[name]) for name in names}
    report = report_bytes({**contents.compiled, INPUTS: contents.inputs, "sha256": digests})
    return {**committed, COMPILER: report, **compiled}


def find_obstacles(folder: Path, files: Mapping[str, bytes]) -> list[Obstacle]:
    """What would be lost if `files` took the place of the build in `folder`."""
    try:
        read_report(folder)
    except NewerFormat as error:
        return [Obstacle(folder, f"holds the build of a later kogen ({error})")]
    except KogenError:
        pass
    reports = [COMPILER, *(name for name in _abandoned(folder) if COMPILER in name)]
    recorded = [read_compiler_report(folder / name)[1] for name in reports]
    # The resource report is the last of the committed files to be written, so it tells whether all have had digests.
    older = not has_digest(read_output_text(folder / RESOURCES))
    obstacles = []
    for name in (*files, *_outdated(folder, files)):
        path = folder / name
        vouched = _is_older_report(path) if name == COMPILER else any(_is_recorded(path, each) for each in recorded)
        # A commit may hold an edit by hand, so a recorded digest that differs counts for more.
        trust_git = older and name not in recorded[0]
        if obstacle := find_obstacle(path, files.get(name), vouched=vouched, trust_git=trust_git):
            changed = name in recorded[0] and name in COMPILED and obstacle.reason == FOREIGN
            obstacles.append(Obstacle(path, EDITED) if changed else obstacle)
    return obstacles


def write_folder(folder: Path, contents: Contents, binary: bytes, listing: str, force: bool = False) -> None:
    replace_build(folder, all_files(contents, binary, listing), force=force)


def replace_build(folder: Path, files: Mapping[str, bytes], *, force: bool = False, git_rules: bool = False) -> None:
    """Replaces an earlier build, of either vendor. `git_rules` adds those rules for git that the folder lacks.

    A kill at any point leaves only files that the next build knows as kogen's. Each text file has its own digest, and
    the old binary and listing are deleted before the compiler's report, which has theirs, is replaced.
    """
    what = f"the build to {folder}"
    check_folder(folder, what)
    refuse(find_obstacles(folder, files), force)
    with reporting(what), lock_folder(folder) as locked:
        refuse(find_obstacles(folder, files), force)  # Another build may have finished while this one waited.
        lacking = [name for name in _GIT_RULES if git_rules and not os.path.lexists(folder / name)]
        rules = {name: _GIT_RULES[name].encode() for name in lacking}
        compiled = [name for name in COMPILED if name in files]
        locked.replace({**files, **rules}, remove=[*compiled, *_outdated(folder, files), *_abandoned(folder)])
    for name in _other_vendors(files):
        if os.path.lexists(folder / name):
            _log.warning("%s is not part of this build, and was left as it is", folder / name)


def _other_vendors(files: Mapping[str, bytes]) -> list[str]:
    return [name for names in KERNEL_FILES.values() if names.source not in files for name in names]


def _outdated(folder: Path, files: Mapping[str, bytes]) -> list[str]:
    """The other vendor's files, if they belong to the earlier build or are unedited. A port by hand is neither."""
    _, digests = read_compiler_report(folder / COMPILER)
    try:
        earlier = set(KERNEL_FILES[read_report(folder)["vendor"]])
    except KogenError:
        earlier = set(digests)
    others = [folder / name for name in _other_vendors(files)]
    return [
        path.name
        for path in others
        if path.name in earlier or _is_recorded(path, digests) or is_unedited(read_output_text(path))
    ]


def _is_recorded(path: Path, digests: Mapping[str, Any]) -> bool:
    """A text file counts with any line endings."""
    if path.name not in digests:
        return False
    forms = (read_output(path), read_output_text(path).encode())
    return any(sha256(form) == digests[path.name] for form in forms if form)


def _is_older_report(path: Path) -> bool:
    """Whether it is a compiler's report from before files had digests, with that version's keys and layout."""
    figures, digests = read_compiler_report(path)
    written = json.dumps({"format": 1, **figures, "sha256": digests}, indent=2) + "\n"
    return bool(digests) and figures.keys() <= _OLDER_FIGURES and read_output_text(path) == written


def _abandoned(folder: Path) -> list[str]:
    """The partial files of an older kogen that was killed between its renames, named like `.kernel.cu.PID`.

    It renamed the compiler's report last, so that one is always among them, and tells them from a user's backups.
    """
    names = []
    for report in folder.glob(f".{COMPILER}.[0-9]*") if os.path.isdir(folder) else ():
        if _is_older_report(report):
            names += [f".{name}{report.suffix}" for name in (*COMMITTED, *_IGNORED)]
    return names
