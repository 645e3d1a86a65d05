"""Turns a job's tokens into the pieces of its reply."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kogen.engine.jobs import Job
from kogen.engine.logprobs import prompt_logprobs, token_logprob
from kogen.engine.replies import Piece
from kogen.render.abi import Finish
from kogen.text.deltas import Text
from kogen.text.formats import ReplyFormat
from kogen.text.parsing.reader import ReplyReader
from kogen.text.tokenizer import Tokenizer


class Writer:
    """Makes a job's pieces. `form` is that of a chat's reply, and None after a plain prompt."""

    def __init__(self, job: Job, tokenizer: Tokenizer | None, stops: Sequence[str], form: ReplyFormat | None) -> None:
        self.job, self._tokenizer = job, tokenizer
        self.finished = False
        exact = bool(job.grammar and job.grammar.constrains_answer)
        self._reader = ReplyReader(tokenizer, job.tokens, form, stops, exact)
        self._length = job.prompt_length

    def pieces(self) -> Iterator[Piece]:
        """Those of the tokens that have come since the last call."""
        job = self.job
        for piece in self._texts():
            written = self._length - job.prompt_length
            if job.sampling.logprobs is not None:
                piece.logprobs = [
                    token_logprob(self._tokenizer, token, job.scores[written - 1]) for token in piece.token_ids
                ]
            if written <= 1:
                piece.prompt_logprobs = prompt_logprobs(self._tokenizer, job)
            yield piece

    def _texts(self) -> Iterator[Piece]:
        job, reader = self.job, self._reader
        if job.finish == Finish.LENGTH and job.limit == job.prompt_length:
            self.finished = True
            yield Piece("", [], "length")
        for token, accepted, drafted in job.take():
            self._length += 1
            ended = token in job.stop_tokens
            last = ended or self._length == job.limit
            may_stop = self._length > job.prompt_length + job.sampling.min_tokens
            deltas = reader.push(None if ended else token, last, may_stop)
            text = "".join([delta.text for delta in deltas if isinstance(delta, Text)])
            piece = Piece(text, [token], None, drafted, accepted)
            piece.deltas, piece.in_reasoning = deltas, reader.in_reasoning
            if last or reader.stopped:
                self.finished = True
                piece.finish_reason = "stop" if ended or reader.stopped else "length"
                piece.stop_string = reader.stop_string
                yield piece
                return
            yield piece
        if job.error and job.taken == len(job.made):
            raise job.error

    def check(self) -> None:
        """Once the job is dismissed: a fault may be found only while its launch ends."""
        if self.job.error and self.job.finish == Finish.FAILED:
            raise self.job.error
