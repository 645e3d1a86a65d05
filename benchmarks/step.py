"""A step of the run in a process of its own, so that a crash or a hang costs one figure."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

POLL_S = 0.05


class StepFailed(Exception):
    pass


class Step:
    """Its output goes to files named after `stem`, since nothing reads a pipe while other steps are awaited."""

    def __init__(self, command: Sequence[str], stem: Path, environment: Mapping[str, str] | None = None) -> None:
        self._out, self._log = stem.with_suffix(".out"), stem.with_suffix(".log")
        with self._out.open("wb") as out, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=log,
                env={**(environment or {}), **os.environ},
                start_new_session=True,
            )
        self._closed = False

    def await_file(self, path: Path, deadline: float) -> None:
        """`deadline` is on `time.monotonic`."""
        while not path.exists():
            if self.ended:
                raise StepFailed(self._cause())
            if time.monotonic() > deadline:
                raise StepFailed("not compiled in time; raise --compile-timeout")
            time.sleep(POLL_S)

    def finish(self, limit_s: float) -> dict[str, Any]:
        """Sends the line that a step may be waiting for, and gives the last JSON object that it prints."""
        try:
            self._process.communicate(b"\n", limit_s)
        except subprocess.TimeoutExpired:
            raise StepFailed(f"not done in {limit_s:g} s; raise --timeout") from None
        return self.figures()

    def proceed(self) -> None:
        """Sends that line, and does not wait."""
        if self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write(b"\n")

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def figures(self) -> dict[str, Any]:
        """Of a step that has ended."""
        if self._process.returncode:
            raise StepFailed(self._cause())
        text = self._out.read_text(errors="replace")
        try:
            return dict(json.JSONDecoder().raw_decode(text, text.rfind("\n{") + 1)[0])
        except (ValueError, TypeError):
            raise StepFailed("it printed no figures") from None

    def close(self) -> None:
        """Ends the process, and the compilers that it started."""
        if not self._closed:
            self._closed = True
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            if self._process.stdin:
                self._process.stdin.close()

    def _cause(self) -> str:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        errors = [line for line in lines if "Error" in line.partition(":")[0] and not line.startswith(" ")]
        last = (errors or lines or ["no message"])[-1].removeprefix("Error: ")
        return f"exit status {self._process.returncode}: {last[:400]}"
