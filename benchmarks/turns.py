"""How a benchmark shares the card with the others that `python -m benchmarks.figures` runs. Alone, it never waits.

A benchmark prepares all that it can, makes the file that $KOGEN_TURN names, and waits for a line on standard input.
It then has the card until it removes that file or ends.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol, TypeVar

VARIABLE = "KOGEN_TURN"
_asking, _thread = threading.Lock(), threading.local()


class _Closable(Protocol):
    def close(self) -> None: ...


_Loaded = TypeVar("_Loaded", bound=_Closable)


def python() -> list[str]:
    """What runs a module in a further process, which shares this one's turn."""
    return [sys.executable, "-m", *(["benchmarks.figures.row"] if VARIABLE in os.environ else [])]


def has_turn() -> bool:
    return VARIABLE not in os.environ or Path(os.environ[VARIABLE]).exists()


def await_turn() -> None:
    if loads := getattr(_thread, "loads", None):
        with suppress(threading.BrokenBarrierError):
            loads.wait()
    with _asking:
        if not has_turn():
            Path(os.environ[VARIABLE]).touch()
            if not sys.stdin.readline():
                raise SystemExit("the run ended before this turn came")


def end_turn() -> None:
    if VARIABLE in os.environ:
        Path(os.environ[VARIABLE]).unlink(missing_ok=True)


@contextmanager
def loaded_together(*loads: Callable[[], _Loaded]) -> Iterator[list[_Loaded]]:
    """The loads compile side by side, and none asks for the card until all have compiled."""
    compiled = threading.Barrier(len(loads))

    def load(one: Callable[[], _Loaded]) -> _Loaded:
        _thread.loads = compiled
        try:
            loaded = one()
        except BaseException:
            compiled.abort()
            raise
        stack.callback(loaded.close)
        return loaded

    with ExitStack() as stack:
        with ThreadPoolExecutor(len(loads)) as pool:
            futures = [pool.submit(load, one) for one in loads]
        yield [future.result() for future in futures]
