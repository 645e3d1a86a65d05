"""Finds `templates/`, `targets/` and `tuned/`: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent

TEMPLATES = _ROOT / "templates"
TARGETS = _ROOT / "targets"
TUNED = _ROOT / "tuned"
PROJECT_FILE = _ROOT / "pyproject.toml" if (_ROOT / "pyproject.toml").is_file() else None  # Only a checkout has one.
