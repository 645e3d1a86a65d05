"""Answers a kernel's questions on a mask board. It runs in a worker; templates/loop/token_mask.j2 has the protocol."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from kogen.ir.geometry import MAX_ROWS, ceil_div
from kogen.render import mask_board as layout
from kogen.render.mask_board import (
    DRAFT_BITS,
    FORCED_COPIES,
    FORCED_WORDS,
    MOST_FORCED,
    PAYLOAD_BITS,
    QUESTION_AT,
    STOP_AT,
)

# A sleep may overrun by a whole step of a fast model. So it spins while tokens come quickly, and sleeps otherwise.
_QUICK_S, _SPIN_S = 0.003, 0.005
_SHORTEST_SLEEP_S, _LONGEST_SLEEP_S = 5e-5, 0.005
_WIPE_EVERY = layout.TAGS // 4  # Tokens. The answer after a draft may rest until its tag comes round again.


class Stuck(Exception):
    """The grammar gives no mask."""


class Answerer:
    """`renew` compiles the grammar afresh, since a matcher never recovers from an error."""

    def __init__(
        self,
        tokenizer: LLTokenizer,
        vocabulary: int,
        board: NDArray[np.uint32],
        matcher: LLMatcher,
        renew: Callable[[], LLMatcher],
    ) -> None:
        self.matcher, self._renew, self._ends = matcher, renew, set(tokenizer.eos_tokens)
        self._board, self._words = board, board.data
        self._answers = board[layout.ANSWERS_AT :].reshape(MAX_ROWS, -1)
        self._computed = np.zeros(ceil_div(tokenizer.vocab_size, 32), np.uint32)
        self._target = self._computed.ctypes.data, self._computed.nbytes
        # The tokenizer may have more tokens than the model can sample.
        self._bits = self._computed.view(np.uint16)[: ceil_div(vocabulary, PAYLOAD_BITS)]
        self._last_bits, self._vocabulary = 0xFFFF >> -vocabulary % PAYLOAD_BITS, vocabulary
        self._answer = np.zeros(self._answers.shape[1], np.uint32)
        self._reply: list[int] = []
        self._quick = True

    def run(self, connection: Connection, prompt_length: int, reply: Sequence[int]) -> None:
        """Until the reply ends or the engine says stop. Raises `Stuck`."""
        words, length, tokens = self._words, prompt_length + len(reply), list(reply)
        drafts: list[int] = []
        while not (tokens and tokens[-1] in self._ends):
            self._reply += tokens
            self.matcher.consume_tokens(tokens)
            self._answer_all(layout.tag_of(length), drafts)
            words[layout.ANSWERED_AT] = length
            if not self._await_question(connection, length):
                return
            asked, count = divmod(words[QUESTION_AT], 1 << DRAFT_BITS)
            places = [layout.TOKENS_AT + position % layout.TOKEN_RING for position in range(length, asked)]
            places += range(layout.DRAFTS_AT, layout.DRAFTS_AT + count)
            while not all(told := [words[place] for place in places]):  # Nothing orders the kernel's stores.
                if words[STOP_AT] or connection.poll():
                    return
            self._board[layout.TOKENS_AT : layout.ANSWERED_AT] = 0
            if asked // _WIPE_EVERY != length // _WIPE_EVERY:
                self._answers[1:] = 0
            ids = [word - 1 for word in told]
            tokens, drafts, length = ids[: asked - length], ids[asked - length :], asked

    def _await_question(self, connection: Connection, length: int) -> bool:
        words, start, waited = self._words, time.monotonic(), 0.0
        while words[QUESTION_AT] >> DRAFT_BITS <= length:
            if words[STOP_AT]:
                return False
            waited = time.monotonic() - start
            if self._quick and waited < _SPIN_S:
                os.sched_yield()
            elif select.select([connection], [], [], min(max(waited / 16, _SHORTEST_SLEEP_S), _LONGEST_SLEEP_S))[0]:
                return False
        self._quick = waited < _QUICK_S
        return True

    def _answer_all(self, tag: int, drafts: Sequence[int]) -> None:
        forced = self._compute()
        if forced is None:  # What earlier replies left in the matcher may have used up a limit.
            self._start_afresh()
            if (forced := self._compute()) is None:
                raise Stuck(self.matcher.get_error().partition("\n")[0] or "the model has no token that it allows")
        ahead = 0
        while ahead < len(drafts) and self._goes_on(drafts[ahead]):
            self._write(ahead, tag, ())
            self.matcher.consume_token(drafts[ahead])
            ahead += 1
            if (forced := self._compute()) is None:  # The draft may be rejected, so this answer is left to be late.
                return self._start_afresh()
        self._write(ahead, tag, forced[1 : 1 + MOST_FORCED])
        self._answers[ahead + 1 : len(drafts) + 1] = tag  # No token comes of these rows, but the kernel waits for them.
        if ahead:
            self.matcher.rollback(ahead)
        return None

    def _compute(self) -> list[int] | None:
        """Leaves the mask in `_bits`, and returns the tokens that the grammar forces from here."""
        forced = self.matcher.compute_ff_tokens()
        self.matcher.unsafe_compute_mask_ptr(*self._target)
        self._bits[-1] &= self._last_bits
        if self.matcher.is_error() or not np.count_nonzero(self._bits):
            return None
        return forced if max(forced, default=0) < self._vocabulary else []

    def _goes_on(self, draft: int) -> bool:
        word, bit = divmod(draft, PAYLOAD_BITS)
        return draft < self._vocabulary and draft not in self._ends and bool(self._bits[word] >> bit & 1)

    def _write(self, ahead: int, tag: int, forced: Sequence[int]) -> None:
        """Each word is stored once, whole."""
        answer = self._answer
        copies = answer[:FORCED_WORDS].reshape(FORCED_COPIES, -1)
        copies.fill(0)
        if forced:
            copies[:, : 2 * len(forced)] = np.array([token + 1 for token in forced], np.uint32).view(np.uint16)
        answer[FORCED_WORDS:][: len(self._bits)] = self._bits
        np.bitwise_or(answer, tag, out=self._answers[ahead])

    def _start_afresh(self) -> None:
        self.matcher = self._renew()
        self.matcher.consume_tokens(self._reply)
