"""Log-probabilities as callers see them."""

from __future__ import annotations

import builtins
from dataclasses import dataclass

from kogen.engine.jobs import Job
from kogen.runtime.logprobs import Scores
from kogen.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token, and the natural logarithm of its probability before any sampling setting.

    `text` has U+FFFD for a part of a character, and `bytes` are exact. Both are empty without a tokenizer. `top` has
    the likeliest tokens in its place, in order. A prompt's first token follows nothing, so its `logprob` is None.
    """

    token_id: int
    text: str
    bytes: builtins.bytes
    logprob: float | None
    top: tuple[TokenLogprob, ...] = ()


def token_logprob(tokenizer: Tokenizer | None, token: int, scores: Scores) -> TokenLogprob:
    top = (_spelt(tokenizer, *pair) for pair in zip(scores.top_ids, scores.top_logprobs, strict=True))
    return _spelt(tokenizer, token, scores.logprob, tuple(top))


def prompt_logprobs(tokenizer: Tokenizer | None, job: Job) -> list[TokenLogprob] | None:
    if job.sampling.prompt_logprobs is None:
        return None
    rest = (token_logprob(tokenizer, job.tokens[n], job.prompt_scores[n - 1]) for n in range(1, job.prompt_length))
    return [_spelt(tokenizer, job.tokens[0], None), *rest]


def _spelt(
    tokenizer: Tokenizer | None, token: int, logprob: float | None, top: tuple[TokenLogprob, ...] = ()
) -> TokenLogprob:
    data = tokenizer.token_bytes(token) if tokenizer else b""
    return TokenLogprob(token, data.decode(errors="replace"), data, logprob, top)
