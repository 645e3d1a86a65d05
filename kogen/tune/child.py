"""An object in a process of its own, which may crash or hang without harm to its parent."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kogen.errors import KogenError
from kogen.io.processes import Channel, ChildProcess, Ended, NoAnswer, end_with_parent, parent_connection, socket_pair
from kogen.tune.outcomes import Failure

_Held = TypeVar("_Held")
_Result = TypeVar("_Result")
_TRANSFER_S = 60
_LAST_WORDS_BYTES = 4096
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # Idle BLAS threads spin, and disturb the timing.


class Child(Generic[_Held]):
    """One thread makes calls. Any thread may `kill`, which also ends the compilers that the child has started."""

    def __init__(self, build: Callable[[], _Held], niceness: int = 0) -> None:
        self._build: Callable[[], _Held] | None = build
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        ours, theirs = socket_pair(_TRANSFER_S)
        self._channel = Channel(ours)
        arguments = [str(os.getpid()), str(niceness)]
        try:
            self._process = ChildProcess(__name__, theirs, _ENVIRONMENT, arguments, output=self._errors)
        except OSError as cause:
            raise KogenError(f"cannot start a process: {cause.strerror}; lower --jobs") from None

    def call(self, limit_s: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """`function(held, *arguments)`, in the child. The first call also builds the object that is held."""
        build, self._build = self._build, None
        try:
            error, result = self._channel.exchange((build, function, arguments), limit_s)
        except NoAnswer:
            self.kill()
            raise Failure("hung", f"no answer within {limit_s:.0f} s") from None
        except Ended:
            raise Failure("crashed", self._last_words()) from None
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._channel.connection.close()
        self._errors.close()

    def _last_words(self) -> str:
        self.kill()
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return ": ".join([f"the process ended with {self._process.ending()}", *lines[-1:]])


def _serve(parent: int, niceness: int) -> None:
    """The child's side."""
    end_with_parent(parent)
    os.nice(niceness)
    connection, held = parent_connection(), None
    while True:
        build, function, arguments = connection.recv()
        try:
            held = build() if build else held
            connection.send((None, function(held, *arguments)))
        except (KogenError, Failure) as error:
            connection.send((error, None))
        except Exception as error:
            connection.send((Failure("crashed", f"{type(error).__name__}: {error}"), None))


if __name__ == "__main__":
    _serve(parent=int(sys.argv[1]), niceness=int(sys.argv[2]))
