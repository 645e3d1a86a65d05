"""The program of the loader and its workers; see `workers`. Its standard input is its socket."""

from __future__ import annotations

import gc
import mmap
import os
import resource
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy as np
from llguidance import LLMatcher

from kogen.grammar.answering import Answerer, Stuck
from kogen.grammar.constraints import Constraint, GrammarError, ToolRule
from kogen.grammar.grammars import COMPILE_S, too_complex
from kogen.grammar.translation import Translator, new_matcher
from kogen.grammar.vocabulary import index_vocabulary
from kogen.io.processes import parent_connection
from kogen.text import limits
from kogen.text.formats import ReplyFormat
from kogen.text.processes import serve_forks

_MEMORY_BYTES = 1 << 30  # What a worker may take beyond the loader's.
_KEPT_MATCHERS, _KEEPING_BYTES = 8, 256 << 20


class _Server:
    """Its public methods are the requests that a worker answers."""

    def __init__(self, translator: Translator, vocabulary: int, connection: Connection) -> None:
        self._translator, self._vocabulary, self._connection = translator, vocabulary, connection
        self._tokenizer = translator.tokenizer
        self._boards = np.zeros((0, 0), np.uint32)
        # A matcher builds its lexer as it goes, so one that has been used makes masks several times as fast.
        self._matchers: dict[str, LLMatcher] = {}
        self._most_bytes = _peak_bytes() + _KEEPING_BYTES

    def pid(self) -> None:
        self._connection.send(os.getpid())

    def compile(self, constraint: Constraint | None, rule: ToolRule | None, form: ReplyFormat, where: str) -> None:
        answer: str | GrammarError
        try:
            with limits.bounded(COMPILE_S, _MEMORY_BYTES):
                answer, matcher = self._translator.translate(constraint, rule, form, where)
            self._keep(answer, matcher)
        except GrammarError as error:
            answer = error
        except (limits.OutOfTime, MemoryError, RecursionError):
            answer = too_complex(where)
        self._connection.send(answer)

    def map(self, slots: int) -> None:
        descriptor = recv_handle(self._connection)
        self._boards = np.frombuffer(mmap.mmap(descriptor, 0), np.uint32).reshape(slots, -1)
        os.close(descriptor)

    def follow(self, source: str, slot: int, prompt_length: int, reply: list[int]) -> None:
        """It answers only if it fails."""
        renew = partial(new_matcher, self._tokenizer, source)
        matcher = self._matchers.pop(source, None) or renew()
        answerer = Answerer(self._tokenizer, self._vocabulary, self._boards[slot], matcher, renew)
        try:
            matcher.reset()
            answerer.run(self._connection, prompt_length, reply)
            self._keep(source, answerer.matcher)
        except Stuck as problem:
            self._connection.send(str(problem))

    def stop(self) -> None:
        self._connection.send(None)

    def _keep(self, source: str, matcher: LLMatcher) -> None:
        earlier = list(self._matchers.items())[1 - _KEPT_MATCHERS :] if _peak_bytes() < self._most_bytes else []
        self._matchers = dict([*earlier, (source, matcher)])


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _serve(translator: Translator, vocabulary: int, connection: Connection) -> None:
    limits.limit_memory(_MEMORY_BYTES)
    server = _Server(translator, vocabulary, connection)
    while True:
        method, *given = connection.recv()
        getattr(server, method)(*given)


def main() -> None:
    connection = parent_connection()
    text, vocabulary, end_tokens = connection.recv()
    try:
        translator = index_vocabulary(text, vocabulary, end_tokens)
    except ValueError as problem:
        connection.send(f"{problem!s:.100}")
        return
    new_matcher(translator.tokenizer, 'start: "a b"').compute_ff_tokens()  # The first use takes milliseconds.
    connection.send(None)
    gc.freeze()  # The collector would otherwise copy these pages into every worker.
    serve_forks(connection, partial(_serve, translator, vocabulary))


if __name__ == "__main__":
    main()
