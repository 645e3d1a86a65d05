"""Where kogen keeps a user's own files, by the XDG base directory rules."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

# For an account with no home folder, as in some containers. Nothing is found here, and a write says what to set.
_NO_HOME = Path(os.devnull, "no-home-folder")


def cache_home() -> Path:
    return _kogens(platformdirs.user_cache_path)


def data_home() -> Path:
    return _kogens(platformdirs.user_data_path)


def state_home() -> Path:
    return _kogens(platformdirs.user_state_path)


def _kogens(find: Callable[[str], Path]) -> Path:
    try:
        return find("kogen")
    except RuntimeError:
        return _NO_HOME
