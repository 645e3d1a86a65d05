"""A request's sampling settings, checked, and joined with the checkpoint's into what the kernel takes."""

from __future__ import annotations

import math
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from kogen.checkpoint.generation import GenerationConfig
from kogen.engine.options import integer
from kogen.errors import RequestError
from kogen.render.abi import MAX_END_TOKENS
from kogen.render.abi import MAX_TOP_LOGPROBS as MAX_TOP_LOGPROBS
from kogen.runtime.launcher import Sampling

MAX_PENALTY, MAX_BIAS = 2, 100  # As in OpenAI's API.
_NEVER = 2**31 - 1  # A position that no reply reaches.
# Beyond these, fp32 could not tell the difference, but could overflow.
_TEMPERATURES, _REPETITION_PENALTIES, _BIASES = (1e-20, 1e20), (1e-10, 1e10), (-1e20, 1e20)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """How a request's tokens are chosen. It is checked as it is made, but for what depends on the model.

    Where `min_p`, `repetition_penalty`, `suppress_tokens` or `min_tokens` is None, the checkpoint's setting applies.
    """

    temperature: float = 0.0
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

    def __post_init__(self) -> None:
        if not (_is_number(self.temperature) and 0 <= self.temperature < math.inf):
            raise RequestError(f"temperature must be 0 (greedy) or more, not {self.temperature!r:.60}")
        penalty = self.repetition_penalty
        if penalty is not None and not (_is_number(penalty) and 0 < penalty < math.inf):
            raise RequestError(f"repetition_penalty must be above 0, where 1 is none, not {penalty!r:.60}")
        _check_range(self.top_p, "top_p", 0, 1)
        _check_range(0 if self.min_p is None else self.min_p, "min_p", 0, 1)
        _check_range(self.presence_penalty, "presence_penalty", -MAX_PENALTY, MAX_PENALTY)
        _check_range(self.frequency_penalty, "frequency_penalty", -MAX_PENALTY, MAX_PENALTY)
        integer(0 if self.top_k is None else self.top_k, "top_k", 0)
        integer(0 if self.seed is None else self.seed, "seed", 0, 2**64 - 1)
        if not isinstance(self.logit_bias, Mapping):
            raise RequestError(f"logit_bias must map token ids to numbers, not {self.logit_bias!r:.60}")
        for name, ids in (("suppress_tokens", self.suppress_tokens), ("stop_token_ids", self.stop_token_ids)):
            if not isinstance(ids, Collection | None) or isinstance(ids, str | bytes):
                raise RequestError(f"{name} must be a list of token ids, not {ids!r:.60}")
        integer(0 if self.min_tokens is None else self.min_tokens, "min_tokens", 0)
        for name, count in (("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)):
            integer(0 if count is None else count, name, 0, MAX_TOP_LOGPROBS)

    def resolve(
        self,
        vocabulary: int,
        checkpoint: GenerationConfig | None = None,
        prompt_length: int = 0,
        end_tokens: Sequence[int] = (),
    ) -> Sampling:
        checkpoint = checkpoint or GenerationConfig()
        penalty = checkpoint.repetition_penalty if self.repetition_penalty is None else self.repetition_penalty
        greedy = self.temperature == 0 or self.top_k == 1
        stops = self._stop_tokens(vocabulary, end_tokens)
        return Sampling(
            temperature=0.0 if greedy else _clamp(self.temperature, _TEMPERATURES),
            top_k=int(self.top_k) if self.top_k and self.top_k < vocabulary else 0,
            top_p=float(self.top_p),
            min_p=float((checkpoint.min_p or 0) if self.min_p is None else self.min_p),
            seed=secrets.randbits(64) if self.seed is None else int(self.seed),
            repetition_penalty=_clamp(penalty or 1, _REPETITION_PENALTIES),
            presence_penalty=float(self.presence_penalty),
            frequency_penalty=float(self.frequency_penalty),
            logit_bias=self._biases(vocabulary, checkpoint),
            suppressed_below=self._suppressed(vocabulary, checkpoint, prompt_length, end_tokens, stops),
            min_tokens=int(self.min_tokens or 0),
            stop_token_ids=stops,
            logprobs=None if self.logprobs is None else min(int(self.logprobs), vocabulary),
            prompt_logprobs=None if self.prompt_logprobs is None else min(int(self.prompt_logprobs), vocabulary),
        )

    def _stop_tokens(self, vocabulary: int, end_tokens: Sequence[int]) -> tuple[int, ...]:
        """Those that are not end tokens anyway."""
        given = () if self.stop_token_ids is None else self.stop_token_ids
        stops = set(_token_ids(given, "stop_token_ids", vocabulary)) - set(end_tokens)
        if len(stops) > (room := MAX_END_TOKENS - len(end_tokens)):
            raise RequestError(f"stop_token_ids has {len(stops):,} tokens, but the limit for this model is {room}")
        return tuple(sorted(stops))

    def _biases(self, vocabulary: int, checkpoint: GenerationConfig) -> dict[int, float]:
        biases = {ids[0]: _clamp(bias, _BIASES) for ids, bias in checkpoint.sequence_bias or () if ids[0] < vocabulary}
        tokens = _token_ids(self.logit_bias, "logit_bias", vocabulary)
        for token, bias in zip(tokens, self.logit_bias.values(), strict=True):
            _check_range(bias, f"the logit_bias of token {token}", -MAX_BIAS, MAX_BIAS)
            biases[token] = float(bias)
        return biases

    def _suppressed(
        self,
        vocabulary: int,
        checkpoint: GenerationConfig,
        prompt_length: int,
        end_tokens: Sequence[int],
        stops: Sequence[int],
    ) -> dict[int, int]:
        """For each suppressed token, the first position at which it may be sampled."""
        always = list(checkpoint.suppress_tokens or ())
        if self.suppress_tokens is not None:
            always = _token_ids(self.suppress_tokens, "suppress_tokens", vocabulary)
        always += (token for (token,) in checkpoint.bad_words_ids or () if token not in end_tokens)
        shortest = checkpoint.min_length or 0
        if (fewest := checkpoint.min_new_tokens if self.min_tokens is None else self.min_tokens) is not None:
            shortest = prompt_length + int(fewest)

        below = dict.fromkeys(checkpoint.begin_suppress_tokens or (), prompt_length + 1)
        if shortest > prompt_length:
            below |= dict.fromkeys([*end_tokens, *stops], min(shortest, _NEVER))
        below |= dict.fromkeys(always, _NEVER)
        below = {token: position for token, position in below.items() if token < vocabulary}
        if len(below) == vocabulary:
            raise RequestError(
                f"all {vocabulary:,} tokens are suppressed; leave some out of suppress_tokens or stop_token_ids"
            )
        return below


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _check_range(value: Any, name: str, low: int, high: int) -> None:
    if not (_is_number(value) and low <= value <= high):
        raise RequestError(f"{name} must be a number from {low} to {high}, not {value!r:.60}")


def _token_ids(tokens: Iterable[Any], name: str, vocabulary: int) -> list[int]:
    return [integer(token, f"a token of {name}", 0, vocabulary - 1) for token in tokens]


def _clamp(value: float, bounds: tuple[float, float]) -> float:
    return float(min(max(value, bounds[0]), bounds[1]))
