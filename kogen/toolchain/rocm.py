"""Finds ROCm's libraries and points hip-python at them. Importing this loads nothing of AMD's."""

from __future__ import annotations

import importlib
import logging
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from kogen.errors import ToolchainError
from kogen.extras import install_command, missing_modules, own_command, require_extra
from kogen.io.user_folders import data_home

FETCHED_VERSION = "6.3.3"
COMPLETE_MARK = ".complete"
_log = logging.getLogger("kogen")
_VARIABLES = ("ROCM_PATH", "ROCM_HOME")
_SYSTEM_FOLDER = "/opt/rocm"
LIBRARIES = ("hiprtc", "amd_comgr", "amdhip64")
_PIP_WAY_OUT = "hip-python prefers it to any other, so reinstall or uninstall this environment's package `rocm`"


@dataclass(frozen=True)
class Rocm:
    folder: Path
    fetched: bool  # By `kogen setup rocm`.
    from_pip: bool = False  # AMD's `rocm` wheels, which are imported as `rocm_sdk`.

    @property
    def origin(self) -> str:
        return "from pip" if self.from_pip else "fetched" if self.fetched else "installed"

    @property
    def way_out(self) -> str:
        """What to do if it does not work."""
        if self.from_pip:
            return _PIP_WAY_OUT
        if self.fetched:
            return f"delete that folder and run `{setup_command()}`"
        return f"set ROCM_PATH to a working one, such as the one that `{setup_command()} --always` fetches"


def setup_command() -> str:
    return own_command("setup rocm")


def fetched_folder() -> Path:
    """Not in the cache, which may be emptied or moved at any time."""
    return data_home() / f"rocm-{FETCHED_VERSION}"


def missing_libraries(folder: Path) -> list[str]:
    return [f"lib{name}.so" for name in LIBRARIES if not os.path.isfile(folder / "lib" / f"lib{name}.so")]


def _misnamed() -> list[str]:
    """A sentence for each variable that names a folder with no ROCm in it."""
    named = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    lacking = {name: missing_libraries(Path(folder)) for name, folder in named.items()}
    return [f"{name} is {named[name]}, which has no lib/{missing[0]}" for name, missing in lacking.items() if missing]


def find_rocm() -> Rocm | None:
    """The ROCm that hip-python will load: pip's, which it prefers, else an installed one, else the fetched one."""
    from_pip = _pip_libraries()
    if len(from_pip) == len(LIBRARIES):
        return Rocm(from_pip[0].parents[1], fetched=False, from_pip=True)
    return _find_folder()


def _pip_libraries() -> list[Path]:
    """Asks `rocm_sdk` for each library as hip-python does, which looks elsewhere only after an ImportError."""
    found = []
    for name in LIBRARIES:
        try:
            found += importlib.import_module("rocm_sdk").find_libraries(name)[:1]
        except ImportError:
            continue
        except Exception as cause:  # It raises errors of several kinds if one of its wheels is missing or damaged.
            raise ToolchainError(f"the ROCm from pip cannot find its {name} ({cause}); {_PIP_WAY_OUT}") from None
    return [Path(file) for file in found]


def has_fetched_rocm() -> bool:
    return os.path.isfile(fetched_folder() / COMPLETE_MARK) and not missing_libraries(fetched_folder())


def _find_folder() -> Rocm | None:
    """Also points hip-python at it."""
    own = fetched_folder()
    installed = (*(os.environ.get(name) for name in _VARIABLES), _SYSTEM_FOLDER)
    for folder in (*(Path(name).absolute() for name in installed if name), own):
        if missing_libraries(folder) or (folder == own and not has_fetched_rocm()):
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
    setup = "" if rocm else setup_command()
    require_extra("rocm", "an AMD target", "hip", "rocm", error=ToolchainError, then=setup)
    if rocm:
        return rocm
    command = f"{install_command('rocm')} && {setup}" if missing_modules("rocm") else setup
    way_out = f"run `{command}` to fetch it, or set ROCM_PATH to an installed one"
    raise ToolchainError("; ".join(["AMD targets need ROCm, and none was found", *_misnamed(), way_out]))
