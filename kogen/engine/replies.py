"""Requests and replies as callers see them, and the turning of a job's tokens into text."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Literal, Self, TypedDict, cast

from kogen.engine.jobs import Job
from kogen.engine.logprobs import TokenLogprob, prompt_logprobs, token_logprob
from kogen.engine.prompts import Prompt
from kogen.engine.sampling import SamplingOptions
from kogen.render.abi import Finish
from kogen.text.streaming import Channels, Decode, Detokenizer, StopFilter
from kogen.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """A prompt with options of its own, for `Engine.generate_batch`. They are those of `Engine.generate`."""

    prompt: Prompt
    max_tokens: int = 64
    temperature: float = 0.0
    _: KW_ONLY
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    suppress_tokens: Collection[int] | None = None
    min_tokens: int | None = None
    stop_token_ids: Collection[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop: str | Iterable[str] | None = None

    @property
    def sampling(self) -> SamplingOptions:
        return SamplingOptions(**{option.name: getattr(self, option.name) for option in fields(SamplingOptions)})


class RequestOptions(TypedDict, total=False):
    """The keywords of a `Request`."""

    top_k: int | None
    top_p: float
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    suppress_tokens: Collection[int] | None
    min_tokens: int | None
    stop_token_ids: Collection[int] | None
    logprobs: int | None
    prompt_logprobs: int | None
    stop: str | Iterable[str] | None


@dataclass(frozen=True)
class Reply:
    """`token_ids` includes the end token, or the token that completed a stop string; `text` includes neither.

    With speculation, `drafted` tokens were checked and `accepted` of them kept. They do not count when replies are
    compared. If they were asked for, `logprobs` has an entry for each of `token_ids`, and `prompt_logprobs` for each
    token of the prompt.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    drafted: int = field(default=0, compare=False)
    accepted: int = field(default=0, compare=False)
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> Self:
        """The reply that a whole stream makes."""
        tokens = [token for piece in pieces for token in piece.token_ids]
        logprobs = [entry for piece in pieces for entry in piece.logprobs or ()]
        return cls(
            "".join(pieces),
            tokens,
            cast(FinishReason, pieces[-1].finish_reason),
            drafted=sum(piece.drafted for piece in pieces),
            accepted=sum(piece.accepted for piece in pieces),
            logprobs=None if pieces[0].logprobs is None else logprobs,
            prompt_logprobs=pieces[0].prompt_logprobs,
        )


class Piece(str):
    """The text that one token added, which may be none. The last piece has the `finish_reason`.

    The first has the `prompt_logprobs`. A reply of no tokens is one piece without `token_ids`.
    """

    token_ids: list[int]
    finish_reason: FinishReason | None
    drafted: int
    accepted: int
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None

    def __new__(
        cls,
        text: str,
        token_ids: Sequence[int] = (),
        finish_reason: FinishReason | None = None,
        drafted: int = 0,
        accepted: int = 0,
    ) -> Self:
        piece = super().__new__(cls, text)
        piece.token_ids, piece.finish_reason = list(token_ids), finish_reason
        piece.drafted, piece.accepted = drafted, accepted
        return piece

    @property
    def text(self) -> str:
        return str(self)


class Writer:
    """Makes a job's pieces. A `chat`'s reply is a text of its own; any other goes on from its prompt.

    Special tokens have no text, unless they occur in `stops` or `marks`.
    """

    def __init__(
        self, job: Job, tokenizer: Tokenizer | None, stops: Sequence[str], chat: bool, marks: Sequence[str] = ()
    ) -> None:
        self.job, self._tokenizer = job, tokenizer
        self.finished = False
        decode: Decode = tokenizer.decoder_showing([*stops, *marks]) if tokenizer else lambda tokens: ""
        self._decoder, self._text = Detokenizer(decode, () if chat else job.tokens), StopFilter(stops)
        self._channels = None
        if chat and tokenizer and tokenizer.special.keys() >= set(Channels.MARKS):
            self._channels = Channels([tokenizer.special[mark] for mark in Channels.MARKS], decode, job.tokens)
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
        job, decoder, text = self.job, self._decoder, self._text
        if job.finish == Finish.LENGTH and job.limit == job.prompt_length:
            self.finished = True
            yield Piece("", [], "length")
        for token, accepted, drafted in job.take():
            self._length += 1
            ended = token in job.stop_tokens
            last = ended or self._length == job.limit
            shown = not ended and (self._channels is None or self._channels.in_answer(token))
            new = (decoder.push(token) if shown else "") + (decoder.rest() if last else "")
            piece = text.push(new, may_stop=self._length > job.prompt_length + job.sampling.min_tokens)
            if last or text.stopped:
                self.finished = True
                yield Piece(
                    piece + text.held, [token], "stop" if ended or text.stopped else "length", drafted, accepted
                )
                return
            yield Piece(piece, [token], None, drafted, accepted)
        if job.error and job.taken == len(job.made):
            raise job.error

    def check(self) -> None:
        """Once the job is dismissed: a fault may be found only while its launch ends."""
        if self.job.error and self.job.finish == Finish.FAILED:
            raise self.job.error
