"""The processes that run llguidance, as their caller sees them.

In a process of its own, a grammar never waits for Python's lock while the kernel waits for it, and one that takes too
much time or memory can be killed. A loader indexes the vocabulary once, and forks the workers.
"""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

from kogen.grammar.constraints import GrammarError
from kogen.io.processes import ChildProcess, Ended, NoAnswer, socket_pair
from kogen.text.limits import LOADING_S
from kogen.text.processes import Process
from kogen.text.tokenizer import Tokenizer

_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_FORK_S, _DEATH_S = 10.0, 10.0
_MOST_IDLE = 16


class Worker:
    """`latest` is the source of the grammar that it had last, and `boards` are those that it has mapped."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.pid: int = process.exchange(("pid",), _FORK_S)
        self.latest = ""
        self.boards: object = None

    def kill(self) -> None:
        """It writes nothing after this returns."""
        connection = self.process.connection
        with suppress(EOFError, OSError):
            while connection.poll():
                connection.recv()
            os.kill(self.pid, signal.SIGKILL)  # Its socket is open, so the id is still its own.
            while connection.poll(_DEATH_S):
                connection.recv()
        connection.close()


class Workers:
    """For any number of threads."""

    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self.vocabulary = vocabulary
        self._tokenizer, self._end_tokens = tokenizer, list(end_tokens)
        self._lock = threading.Lock()
        self._loader: Process | None = None
        self._idle: list[Worker] = []
        self._all = weakref.WeakSet[Worker]()

    def take(self, where: str, source: str = "") -> Worker:
        """One that has compiled `source`, if such a one is idle."""
        with self._lock:
            self._idle.sort(key=lambda worker: worker.latest == source)
            while self._idle:
                if (worker := self._idle.pop()).process.idle():
                    return worker
            try:
                if not (self._loader and self._loader.idle()):
                    self._loader = self._load(where)
                worker = Worker(self._loader.fork())
            except (Ended, NoAnswer, OSError):
                self._loader = None
                raise GrammarError(where, "no process for it could start; check that there is free memory") from None
            self._all.add(worker)
            return worker

    def give_back(self, worker: Worker) -> None:
        with self._lock:
            self._idle = [*self._idle[1 - _MOST_IDLE :], worker]

    def close(self) -> None:
        """Each process ends when its socket closes. It takes no lock, which a forked child could find held."""
        self._idle, self._loader = [], None
        for worker in list(self._all):
            worker.process.connection.close()

    def _load(self, where: str) -> Process:
        if not (text := self._tokenizer and self._tokenizer.backend_json()):
            raise GrammarError(where, "it needs a tokenizer.json, which this model lacks")
        if not self._end_tokens:
            raise GrammarError(where, "it needs an end token; set eos_token_id in the model's generation_config.json")
        ours, theirs = socket_pair()
        ChildProcess("kogen.grammar.worker", theirs, _ENVIRONMENT, folder="/").detach()
        loader = Process(ours)
        if problem := loader.exchange((text, self.vocabulary, self._end_tokens), LOADING_S):
            raise GrammarError(where, f"llguidance cannot read this model's tokenizer ({problem}); leave it out")
        return loader
