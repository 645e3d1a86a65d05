"""Requests and replies as callers see them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from typing import Any, Literal, Self, TypedDict, cast

from kogen.engine.logprobs import TokenLogprob
from kogen.engine.prompts import Prompt, is_chat
from kogen.engine.sampling import SamplingOptions
from kogen.errors import RequestError
from kogen.grammar.constraints import Constraint, ToolRule
from kogen.text.chats import Conversation, Message
from kogen.text.deltas import Delta, Parts, Reasoning, ToolCall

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
    schema: Mapping[str, Any] | str | type | None = None
    regex: str | None = None
    grammar: str | None = None
    choices: Sequence[str] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    @property
    def constraint(self) -> Constraint | None:
        return Constraint.of(self.schema, self.regex, self.grammar, self.choices)

    @property
    def tool_rule(self) -> ToolRule:
        """`tool_choice` is `none`, `auto`, `required` or the name of a tool."""
        name = None if self.tool_choice in ("none", "auto", "required") else self.tool_choice
        return ToolRule.of(self._offered, "required" if self.tool_choice == "required" else "auto", name)

    @property
    def _offered(self) -> Sequence[Mapping[str, Any]]:
        return () if self.tool_choice == "none" else self.tools or ()

    @property
    def sampling(self) -> SamplingOptions:
        return SamplingOptions(**{option.name: getattr(self, option.name) for option in fields(SamplingOptions)})

    @property
    def conversation(self) -> Conversation | None:
        """None unless the prompt is chat messages."""
        if is_chat(self.prompt):
            return Conversation(
                cast(Sequence[Message], self.prompt),
                self._offered,
                self.chat_template_kwargs or {},
                self.reasoning_effort,
                bool(self.continue_final_message),
                parallel_calls=bool(self.parallel_tool_calls),
            )
        for name in ("tools", "reasoning_effort", "chat_template_kwargs", "continue_final_message"):
            if getattr(self, name):
                raise RequestError(f'{name} needs a prompt of chat messages, such as [{{"role": "user", ...}}]')
        return None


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
    schema: Mapping[str, Any] | str | type | None
    regex: str | None
    grammar: str | None
    choices: Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str
    parallel_tool_calls: bool
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool


@dataclass(frozen=True)
class Reply:
    """`token_ids` includes the end token, or the token that completed a stop string; `text` includes neither.

    Of a chat's reply, `text` is the answer, without the `reasoning` and the `tool_calls`.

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
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the chat."""
        calls = [{"type": "function", "function": asdict(call)} for call in self.tool_calls]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text, **{key: value for key, value in more.items() if value}}

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> Self:
        """The reply that a whole stream makes."""
        tokens = [token for piece in pieces for token in piece.token_ids]
        logprobs = [entry for piece in pieces for entry in piece.logprobs or ()]
        parts = Parts.of(delta for piece in pieces for delta in piece.deltas)
        return cls(
            "".join(pieces),
            tokens,
            cast(FinishReason, pieces[-1].finish_reason),
            drafted=sum(piece.drafted for piece in pieces),
            accepted=sum(piece.accepted for piece in pieces),
            logprobs=None if pieces[0].logprobs is None else logprobs,
            prompt_logprobs=pieces[0].prompt_logprobs,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
        )


class Piece(str):
    """The text that one token added to the answer, which may be none. `deltas` has all that it added, in order.

    The last piece has the `finish_reason`, and any `stop_string` that ended the reply. The first has the
    `prompt_logprobs`. A reply of no tokens is one piece without `token_ids`.
    """

    token_ids: list[int]
    finish_reason: FinishReason | None
    drafted: int
    accepted: int
    deltas: tuple[Delta, ...] = ()
    in_reasoning = False  # Whether its token is reasoning, or a tag or space that sets the answer apart.
    stop_string: str | None = None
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

    @property
    def reasoning(self) -> str:
        return "".join(delta.text for delta in self.deltas if isinstance(delta, Reasoning))
