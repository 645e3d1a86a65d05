"""Renders chat templates in a process of their own.

Jinja's sandbox keeps a template from Python's objects, but not from looping or allocating without end. A process can
be given a limit on memory, and can be killed. The two exchange lines of JSON.
"""

from __future__ import annotations

import functools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kogen.checkpoint.tokenizer import compile_template, template_inputs
from kogen.errors import CheckpointError
from kogen.serve.refusals import ApiError, shutting_down

TIME_S, MEMORY_BYTES, MAX_CHARACTERS = 2.0, 512 << 20, 8 << 20


class Sandbox:
    """For any number of threads, which take turns. A process that has ended is replaced."""

    def __init__(self, time_s: float = TIME_S) -> None:
        self._time_s, self._turn, self._closed = time_s, threading.Lock(), False
        self._process = self._start()

    def render(self, source: str, variables: Mapping[str, Any]) -> str:
        return self._ask(source, variables)

    def inputs(self, source: str) -> set[str]:
        """The variables that the template reads. Raises if it does not compile."""
        return set(self._ask(source, None).split())

    def _ask(self, source: str, variables: Mapping[str, Any] | None) -> str:
        with self._turn:
            if self._closed:
                raise shutting_down()
            if self._process.poll() is not None:
                self._replace()
            process, line = self._process, b""
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps([source, variables, self._time_s]).encode() + b"\n")
                process.stdin.flush()
                line = process.stdout.readline()
            if not line.endswith(b"\n"):
                timed_out = process.wait() == -signal.SIGALRM
                self._replace()
                if timed_out:
                    raise ApiError(f"the chat template ran for longer than the limit of {self._time_s:g} s", "messages")
                raise ApiError("the process that renders chat templates ended; try again", status=503)
        text, problem = json.loads(line)
        if problem:
            raise ApiError(problem, "messages")
        return str(text)

    def close(self) -> None:
        with self._turn:
            self._closed = True
            self._end()

    def _replace(self) -> None:
        self._end()
        self._process = self._start()

    def _end(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", __name__]
        # In a session of its own it is spared Ctrl-C. It ends when its input does.
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )


def _render(source: str, variables: Mapping[str, Any] | None) -> tuple[str, str | None]:
    """The text, or with no variables the names of its inputs; or the reason why there is none."""
    pieces, length = [], 0
    try:
        if variables is None:
            return " ".join(template_inputs(source, "the model")), None
        for piece in _compiled(source, "the model").generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_CHARACTERS:
                return "", f"the chat template wrote more than the limit of {MAX_CHARACTERS:,} characters"
    except MemoryError:
        return "", f"the chat template needs more than the limit of {MEMORY_BYTES >> 20} MiB of memory"
    except CheckpointError as error:
        return "", str(error).removeprefix("the model: ")[:500]
    except Exception as cause:  # A template is a program: it can fail in any way.
        return "", f"the chat template rejects these messages: {str(cause)[:500]}"
    return "".join(pieces), None


_compiled = functools.cache(compile_template)


def _answer_lines() -> None:
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_BYTES
    with suppress(ValueError):  # There is a lower one already.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It ends the process, even in the midst of C code.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for line in sys.stdin.buffer:
        source, variables, time_s = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, time_s)
        answer = _render(source, variables)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _answer_lines()
