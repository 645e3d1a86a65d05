"""Finds and reads descriptors."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import Literal

from kogen.errors import TargetError
from kogen.io.documents import read_yaml, suggestion
from kogen.resources import TARGETS
from kogen.target.schema import FORMAT, Target

DEFAULT_TARGET = "h200"
TargetName = str | os.PathLike[str]


def bundled_targets() -> list[Target]:
    return [_read_bundled(path, path.read_bytes()) for path in sorted(TARGETS.glob("*.yaml"))]


def load_target(name: TargetName) -> Target:
    """A bundled target by name, in any case, or the descriptor in a YAML file."""
    if not isinstance(name, str | os.PathLike):
        raise TargetError(f"a target is a name or the path of a YAML file, not {name!r}")
    bundled = {path.stem: path for path in sorted(TARGETS.glob("*.yaml"))}
    key = os.fspath(name).strip().lower()
    if key in bundled:
        return _read_bundled(bundled[key], bundled[key].read_bytes())
    if os.path.isfile(path := os.path.expanduser(name)):
        return _read(Path(path))
    raise TargetError(f"'{name}' is not a file or a bundled target ({', '.join(bundled)}){suggestion(key, bundled)}")


def optional_latency_ns(target: Target, key: Literal["crowded_exchange_ns", "relaunch_ns"]) -> float:
    """A descriptor that leaves it out has the default target's."""
    return float(getattr(target.latency, key) or getattr(load_target(DEFAULT_TARGET).latency, key))


@cache
def _read_bundled(path: Path, content: bytes) -> Target:
    """Every build reads them all, and YAML is slow to parse. With `content` in the key, an edit is seen."""
    return _read(path)


def _read(path: Path) -> Target:
    document = read_yaml(path, TargetError)
    document.refuse_newer(document.data.get("format"), FORMAT)
    return document.parse(Target)
