"""The limits on a chat template and on the length of a prompt."""

from __future__ import annotations

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from kogen.errors import RequestError

TEMPLATE_BYTES, TEMPLATE_CHARACTERS = 512 << 20, 8 << 20
LOADING_S, LOADING_BYTES = 60.0, 8 << 30
_LEAST_S, _MOST_S, _CHARACTERS_PER_S = 0.7, 2.0, 100_000
_KILL_AFTER_S = 0.15


class PromptTooLong(RequestError):
    """The prompt leaves no room for a reply. `count` gives its tokens, in words if it was not encoded whole."""

    count: str


class TemplateLimit(RequestError):
    """A chat template took too much time or memory."""


class OutOfTime(BaseException):
    """It is no `Exception`, so that the code it interrupts cannot swallow it."""


def too_long(count: str, context: int) -> PromptTooLong:
    error = PromptTooLong(
        f"the prompt has {count} tokens, which leaves no room for a reply in a context of {context:,}; "
        "shorten it, or load the model with a larger context (--context)"
    )
    error.count = count
    return error


def template_seconds(characters: int) -> float:
    """The CPU time that a template gets for a chat of this size."""
    return min(_MOST_S, round(_LEAST_S + characters / _CHARACTERS_PER_S, 1))


def out_of_time(seconds: float) -> TemplateLimit:
    return TemplateLimit(f"the chat template ran for longer than the limit of {seconds:g} s")


def limit_memory(more_bytes: int) -> tuple[int, int]:
    """Keeps this process from growing by more than that. Returns the limits that it had."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + more_bytes
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    return before


@contextmanager
def bounded(seconds: float, memory_bytes: int) -> Iterator[None]:
    """Raises `OutOfTime` or `MemoryError`. It is for a worker: C code that cannot be interrupted kills the process."""
    before = limit_memory(memory_bytes)
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGVTALRM, signal.SIGPROF])
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds + _KILL_AFTER_S)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        yield
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _interrupt(number: int, frame: object) -> NoReturn:
    raise OutOfTime
