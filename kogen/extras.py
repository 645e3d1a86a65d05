"""The extras of `pyproject.toml`: whether one is installed, and the command that installs it."""

from __future__ import annotations

import importlib.util

from kogen.errors import KogenError

# What each one makes importable.
EXTRAS = {
    "rocm": ("hip", "rocm", "rattler"),
    "serve": ("fastapi", "uvicorn", "prometheus_client"),
    "ray": ("fastapi", "uvicorn", "prometheus_client", "ray"),
    "tune": ("optuna", "sqlalchemy"),
    "reference": ("torch", "transformers"),
}


def install_command(extra: str) -> str:
    return f"pip install 'kogen[{extra}]'"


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
