"""Finds ROCm's libraries and points hip-python at them. Importing this loads nothing of AMD's."""

from __future__ import annotations

import logging
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from kogen.errors import ToolchainError
from kogen.extras import install_command, missing_modules, require_extra

FETCHED_VERSION = "6.3.3"
COMPLETE_MARK = ".complete"
SETUP = "kogen setup rocm"
_log = logging.getLogger("kogen")
_VARIABLES = ("ROCM_PATH", "ROCM_HOME")
_SYSTEM_FOLDER = "/opt/rocm"
_LIBRARIES = ("libhiprtc.so", "libamd_comgr.so", "libamdhip64.so")


@dataclass(frozen=True)
class Rocm:
    folder: Path
    fetched: bool  # By `kogen setup rocm`.


def fetched_folder() -> Path:
    """Not in the cache, which may be emptied or moved at any time."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data).absolute() / "kogen" / f"rocm-{FETCHED_VERSION}"


def missing_libraries(folder: Path) -> list[str]:
    return [name for name in _LIBRARIES if not os.path.isfile(folder / "lib" / name)]


def _misnamed() -> list[str]:
    """A sentence for each variable that names a folder with no ROCm in it."""
    named = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    lacking = {name: missing_libraries(Path(folder)) for name, folder in named.items()}
    return [f"{name} is {named[name]}, which has no lib/{missing[0]}" for name, missing in lacking.items() if missing]


def find_rocm() -> Rocm | None:
    """An installed ROCm, else the fetched one, else None. hip-python then loads its libraries from the one found."""
    own = fetched_folder()
    installed = (*(os.environ.get(name) for name in _VARIABLES), _SYSTEM_FOLDER)
    for folder in (*(Path(name).absolute() for name in installed if name), own):
        if missing_libraries(folder) or (folder == own and not os.path.isfile(own / COMPLETE_MARK)):
            continue
        if os.environ.get(_VARIABLES[0]) != str(folder):
            for mistake in _misnamed():
                _log.warning("%s; using %s", mistake, folder)
            os.environ[_VARIABLES[0]] = str(folder)  # hip-python reads it at the first call into each library.
        return Rocm(folder, fetched=folder == own)
    return None


def require_platform() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise ToolchainError(f"ROCm exists for Linux on x86-64, not for {sys.platform} on {platform.machine()}")


def require_rocm() -> Rocm:
    require_platform()
    rocm = find_rocm()
    require_extra("rocm", "an AMD target", "hip", "rocm", error=ToolchainError, then="" if rocm else SETUP)
    if rocm:
        return rocm
    command = f"{install_command('rocm')} && {SETUP}" if missing_modules("rocm") else SETUP
    way_out = f"run `{command}` to fetch it, or set ROCM_PATH to an installed one"
    raise ToolchainError("; ".join(["AMD targets need ROCm, and none was found", *_misnamed(), way_out]))
