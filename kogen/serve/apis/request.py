"""What the requests of all APIs have in common: the model, how tokens are chosen, and the prefix cache's scope."""

from __future__ import annotations

import hashlib
import json
from typing import Annotated, Any, ClassVar

import pydantic
from pydantic import BeforeValidator, Field

from kogen.engine.reuse import CacheScope
from kogen.engine.sampling import MAX_BIAS, MAX_PENALTY, MAX_TOP_LOGPROBS
from kogen.grammar.constraints import Constraint, ToolRule
from kogen.serve.apis.answers import Answer
from kogen.serve.apis.fields import CACHE_HINTS, Fields, Items
from kogen.serve.apis.formats import ConstraintFields
from kogen.serve.backend import About, Ask
from kogen.serve.refusals import ApiError
from kogen.text.chats import Conversation

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_LISTED_TOKENS = 16384  # In each of logit_bias, suppress_tokens and stop_token_ids.
SCOPE_FIELDS = ("cache_salt", "prompt_cache_key", "user", "safety_identifier")

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[
    Items[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)
]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_Tokens = Annotated[Items[Annotated[int, Field(ge=0)]], Field(max_length=MAX_LISTED_TOKENS)]


class _SamplingFields(Fields):
    """Each is named as in `SamplingOptions`."""

    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float | None = Field(None, gt=0, allow_inf_nan=False)
    presence_penalty: float | None = Field(None, ge=-MAX_PENALTY, le=MAX_PENALTY)
    frequency_penalty: float | None = Field(None, ge=-MAX_PENALTY, le=MAX_PENALTY)
    logit_bias: dict[_TokenKey, Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]] = {}
    suppress_tokens: _Tokens | None = None
    stop_token_ids: _Tokens | None = None
    min_tokens: int | None = Field(None, ge=0)

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        """Before pydantic writes an error for each."""
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"it has {len(biases):,} tokens, and the limit is {MAX_LISTED_TOKENS:,}")
        return biases

    def sampling(self) -> dict[str, Any]:
        sampling = self.model_dump(include=set(_SamplingFields.model_fields), exclude_none=True)
        sampling["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if self.seed is not None:
            sampling["seed"] = self.seed % 2**64
        if self.top_k == -1:
            sampling["top_k"] = 0
        return sampling


class ApiRequest(_SamplingFields, ConstraintFields):
    """`PROMPT_FIELD` is the one to blame for a bad prompt."""

    PROMPT_FIELD: ClassVar[str] = "messages"
    IGNORED: ClassVar[tuple[str, ...]] = (
        *SCOPE_FIELDS,
        *CACHE_HINTS,
        "prompt_cache_options",
        "prompt_cache_retention",
        "service_tier",
        "store",
    )

    model: str
    stream: bool = False
    ignore_eos: bool = False

    def asks(self) -> list[Ask]:
        """One for each choice."""
        raise NotImplementedError

    def answer(self, model: str, about: About) -> Answer:
        raise NotImplementedError

    def cache_scope(self, body: dict[str, Any], key: int) -> CacheScope:
        """Requests share a scope if they have the same API key and agree in all its fields. An empty field is unset."""
        named = {name: value for name, value in self._scope_fields(body).items() if value not in (None, "")}
        return CacheScope(key, hashlib.sha256(json.dumps(named).encode()).hexdigest() if named else None)

    def _scope_fields(self, body: dict[str, Any]) -> dict[str, Any]:
        return {name: body.get(name) for name in SCOPE_FIELDS}

    def _ask(
        self,
        prompt: str | list[int] | Conversation,
        max_tokens: int | None,
        stop: list[str],
        constraint: Constraint | None,
        tool_rule: ToolRule | None = None,
        **logprobs: int | None,
    ) -> Ask:
        if self.min_tokens and max_tokens is not None and self.min_tokens > max_tokens:
            message = f"min_tokens is {self.min_tokens:,}, but the reply is limited to {max_tokens:,} tokens; lower it"
            raise ApiError(message, "min_tokens")
        return Ask(
            prompt,
            max_tokens,
            sampling=self.sampling() | logprobs,
            stop=stop,
            ignore_eos=self.ignore_eos,
            constraint=self.only_constraint(constraint),
            tool_rule=tool_rule,
            prompt_field=self.PROMPT_FIELD,
        )
