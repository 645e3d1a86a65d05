"""A progress bar for bytes."""

from __future__ import annotations

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress


def byte_progress(shown: bool = True) -> Progress:
    """It is drawn on standard error if that is a terminal, and leaves no trace."""
    console, columns = Console(stderr=True), ("{task.description}", BarColumn(), DownloadColumn())
    return Progress(*columns, console=console, transient=True, disable=not (shown and console.is_terminal))
