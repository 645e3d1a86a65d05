"""A worker that is making one request's masks, as the engine sees it."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.reduction import send_handle

from kogen.grammar.constraints import GrammarError
from kogen.grammar.grammars import Grammar
from kogen.io.processes import Ended, NoAnswer
from kogen.render.mask_board import ANSWERED_AT, DRAFT_BITS, QUESTION_AT, STOP_AT
from kogen.runtime.mask_boards import MaskBoards

MASK_LIMIT_S = 5.0
_SUSPICIOUS_S = 0.005  # Until a mask is this late, looking at the worker's socket is not worth its time.
_STOP_S = 0.02


class Follower:
    """It clears the slot's board, so no launch may be running. `reply` has the tokens that are made already."""

    def __init__(
        self, grammar: Grammar, boards: MaskBoards, slot: int, prompt_length: int, reply: Sequence[int]
    ) -> None:
        self._grammar, self._board = grammar, boards.words[slot]
        self._worker = worker = grammar.workers.take(grammar.where, grammar.source)
        self._board.fill(0)
        self._awaited, self._since = 0, 0.0
        with suppress(OSError):  # Then `failure` finds that it has ended.
            if worker.boards is not boards:
                worker.process.connection.send(("map", len(boards.words)))
                send_handle(worker.process.connection, boards.descriptor, os.getpid())
            worker.process.connection.send(("follow", grammar.source, slot, prompt_length, reply))
        worker.boards, worker.latest = boards, grammar.source

    @property
    def asked(self) -> int:
        """The length at which the kernel last asked."""
        return int(self._board[QUESTION_AT]) >> DRAFT_BITS

    def ask(self, length: int) -> None:
        """Before a launch. The last one may have made a token and left without asking for the next mask."""
        self._board[QUESTION_AT] = length << DRAFT_BITS

    def failure(self) -> GrammarError | None:
        """Why the mask that the kernel waits for will not come."""
        asked, now = self.asked, time.monotonic()
        if asked != self._awaited:
            self._awaited, self._since = asked, now
        if now - self._since < _SUSPICIOUS_S or self._board[ANSWERED_AT] >= asked:
            return None
        problem, connection = "", self._worker.process.connection
        try:
            if connection.poll():
                problem = f"it could not go on with the reply: {connection.recv()}"
            elif now - self._since > MASK_LIMIT_S:
                problem = f"it took longer than the limit of {MASK_LIMIT_S:g} s over one token; simplify it"
        except (EOFError, OSError):
            problem = "its process ended during the reply, perhaps for lack of memory; simplify it, or try again"
        if not problem:
            return None
        self._worker.kill()
        return GrammarError(self._grammar.where, problem)

    def stop(self) -> None:
        """Nothing more is written on the board after this. A worker that is in the middle of a slow mask is killed."""
        self._board[STOP_AT] = 1
        with suppress(Ended, NoAnswer):
            if self._worker.process.exchange(("stop",), _STOP_S) is None:
                return self._grammar.workers.give_back(self._worker)
        return self._worker.kill()
