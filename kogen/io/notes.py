"""Notes are the warnings of the logger `kogen`, which the command prints."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def filtering_notes(passes: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    log = logging.getLogger("kogen")
    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
