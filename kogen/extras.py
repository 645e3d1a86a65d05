"""The extras of `pyproject.toml`: whether one is installed, and the command that installs it.

kogen is not on PyPI, and its checkout or wheel may be gone. So a command names the packages themselves, with kogen's
own pins, and leaves kogen as it was installed.
"""

from __future__ import annotations

import importlib.util
import re
import shlex
import shutil
import sys
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from kogen.errors import KogenError
from kogen.resources import PROJECT_FILE

# What each one makes importable.
EXTRAS = {
    "rocm": ("hip", "rocm", "rattler"),
    "serve": ("fastapi", "uvicorn", "prometheus_client"),
    "ray": ("fastapi", "uvicorn", "prometheus_client", "ray"),
    "tune": ("optuna", "sqlalchemy"),
    "reference": ("torch", "transformers"),
}


def install_command(extra: str) -> str:
    return _pip_install(*dict.fromkeys(_requirements(extra)))


def reinstall_command(package: str) -> str:
    """For a package that kogen always needs, and that is missing or damaged."""
    pinned = (line for line in _requirements(None) if re.split(r"[^\w.-]", line)[0] == package)
    return _pip_install("--force-reinstall", *pinned)


def own_version() -> str:
    return str(_project(PROJECT_FILE)["version"]) if PROJECT_FILE else metadata.version("kogen")


def own_command(arguments: str) -> str:
    """`kogen ARGUMENTS`, spelled so that it runs this install even if its environment is not activated."""
    program = shutil.which("kogen")
    if program and Path(program).resolve().parent == Path(sys.executable).parent.resolve():
        return f"kogen {arguments}"
    return f"{shlex.quote(sys.executable)} -m kogen {arguments}"


def _pip_install(*words: str) -> str:
    install = shlex.join([sys.executable, "-m", "pip", "install", *words])
    if importlib.util.find_spec("pip"):
        return install
    if shutil.which("uv"):  # Its environments have no pip.
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *words])
    return f"{shlex.quote(sys.executable)} -m ensurepip && {install}"


def _requirements(extra: str | None) -> Iterator[str]:
    """Those of an extra, or with None those of kogen itself, without their markers."""
    for line in _declared(extra):
        requirement = line.partition(";")[0].strip()
        if included := re.fullmatch(r"kogen\[(.*)\]", requirement):
            for other in included[1].split(","):
                yield from _requirements(other)
        else:
            yield requirement


def _project(file: Path) -> Any:
    """A checkout may have no metadata, or metadata from before its last update."""
    return tomllib.loads(file.read_text(encoding="utf-8"))["project"]


def _declared(extra: str | None) -> list[str]:
    if PROJECT_FILE:
        project = _project(PROJECT_FILE)
        return list(project["optional-dependencies"][extra] if extra else project["dependencies"])
    marker = re.compile(r"""extra == ['"](.*?)['"]""")
    return [line for line in metadata.requires("kogen") or () if marker.findall(line) == ([extra] if extra else [])]


def missing_modules(extra: str, *modules: str) -> list[str]:
    """Among `modules`, by default all of the extra's. Nothing is imported."""
    return [name for name in modules or EXTRAS[extra] if importlib.util.find_spec(name) is None]


def require_extra(
    extra: str, purpose: str, *modules: str, error: type[KogenError] = KogenError, then: str = ""
) -> None:
    """`then` is a command to run after the install."""
    if missing := missing_modules(extra, *modules):
        command = " && ".join(filter(None, (install_command(extra), then)))
        raise error(f"{purpose} needs the extra `{extra}`, and {missing[0]} is not installed; run `{command}`")
