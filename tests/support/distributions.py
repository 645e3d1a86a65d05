"""Builds kogen's sdist and wheel."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build_distribution(kind, source, folder):
    command = [sys.executable, "-m", "hatchling", "build", "--target", kind, "--directory", folder / kind]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    return next((folder / kind).iterdir())
