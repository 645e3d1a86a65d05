"""What the replies of all APIs have in common: their events, their usage, and the blocks that their deltas form."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from kogen.engine.logprobs import TokenLogprob
from kogen.engine.replies import FinishReason
from kogen.serve.backend import Update
from kogen.serve.refusals import ApiError
from kogen.text.deltas import CallArguments, CallEnd, CallStart, Delta, Reasoning

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI sends this in its place.

BlockKind = Literal["reasoning", "text", "call"]


class Answer(Protocol):
    """To one request. Each update goes either to `events`, or with all others to `whole`."""

    def whole(self, updates: Sequence[Update]) -> dict[str, Any]: ...

    def events(self, update: Update) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        """The end of a stream that has begun."""


def event(data: Any) -> bytes:
    """In ASCII, since some clients also split lines at Unicode's separators."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


def named_event(name: str, /, **fields: Any) -> bytes:
    return f"event: {name}\n".encode() + event({"type": name, **fields})


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0

    def add(self, update: Update, with_prompt: bool) -> None:
        self.completion += len(update.token_ids)
        self.reasoning += update.reasoning_tokens
        if with_prompt:
            self.prompt += update.prompt_tokens
            self.cached += update.cached_tokens


@dataclass(eq=False)
class Block:
    """A run of reasoning or of text, or one call, whose text is its arguments. `index` counts a reply's blocks."""

    kind: BlockKind
    index: int
    name: str = ""
    complete: bool = True
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Step(NamedTuple):
    kind: Literal["start", "grow", "stop"]
    block: Block
    text: str = ""


class Blocks:
    """Those of one reply. Each stops before the next starts, and a reply that says nothing has one of empty text."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None

    @classmethod
    def of(cls, updates: Iterable[Update]) -> Blocks:
        """Of a whole reply. It can leave out a call that is not complete, which a stream has sent by then."""
        deltas, start = list[Delta](), 0
        for delta in (delta for update in updates for delta in update.deltas):
            if isinstance(delta, CallStart):
                start = len(deltas)
            deltas.append(delta)
            if delta == CallEnd(complete=False):
                del deltas[start:]
        blocks = cls()
        blocks.add(deltas, "stop")
        return blocks

    @property
    def called(self) -> bool:
        return any(block.kind == "call" and block.complete for block in self.all)

    def text_of(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.all if block.kind == kind)

    def add(self, deltas: Iterable[Delta], finish: FinishReason | None) -> list[Step]:
        steps = [step for delta in deltas for step in self._steps(delta, cut=finish == "length")]
        if finish:
            steps += () if self.all else self._start("text")
            steps += self._stop()
        return steps

    def _steps(self, delta: Delta, cut: bool) -> Iterator[Step]:
        if isinstance(delta, CallStart):
            yield from self._start("call", delta.name)
        elif isinstance(delta, CallEnd):
            if not (delta.complete or cut):
                yield from self._steps(CallArguments(_invalid_ending(self.all[-1].text)), cut)
            self.all[-1].complete = delta.complete
            yield from self._stop()
        elif delta.text:
            kind: BlockKind = "reasoning" if isinstance(delta, Reasoning) else "text"
            if not (isinstance(delta, CallArguments) or (self._open and self._open.kind == kind)):
                yield from self._start(kind)
            self.all[-1].pieces.append(delta.text)
            yield Step("grow", self.all[-1], delta.text)

    def _start(self, kind: BlockKind, name: str = "") -> Iterator[Step]:
        yield from self._stop()
        self._open = Block(kind, len(self.all), name)
        self.all.append(self._open)
        yield Step("start", self._open)

    def _stop(self) -> Iterator[Step]:
        if block := self._open:
            self._open = None
            yield Step("stop", block)


def _invalid_ending(arguments: str) -> str:
    """For a malformed call that a stream has begun. Clients close what JSON leaves open, and would run half a call."""
    parts = arguments.replace("\\\\", "").replace('\\"', "").split('"')
    closing_quote = "" if len(parts) % 2 else '"'
    return f"{closing_quote},,{']' * (''.join(parts[::2]).count('[') + 1)}"


def token_name(token: TokenLogprob) -> str:
    """Without a tokenizer a token has no text, so it is named as vLLM names it."""
    return token.text or f"token_id:{token.token_id}"


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)


def listed_logprobs(tokens: Iterable[TokenLogprob]) -> list[dict[str, Any]]:
    """As chat completions and responses have them."""

    def entry(token: TokenLogprob) -> dict[str, Any]:
        return {"token": token_name(token), "logprob": finite(token.logprob), "bytes": list(token.bytes)}

    return [{**entry(token), "top_logprobs": [entry(other) for other in token.top]} for token in tokens]
