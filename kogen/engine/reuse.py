"""The rule of the prefix cache: how much of what an earlier request computed a later one may reuse.

Reuse shows in `cached_tokens`, in time and in which cache is evicted. If it grew with each token that two clients'
prompts share, one could guess the other's text a token at a time. So unless they name the same scope, a request
reuses only system prompts, prompts and replies that it repeats whole. Nothing else about an earlier request's text may
steer it.

A client can also send its guess first, and watch whether another's prompt takes over that cache. So a reply counts
only if it ends where a turn ends, or if its client could not have chosen it.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import math
import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from kogen.text.chats import INSTRUCTING_ROLES

ANY_PREFIX = sys.maxsize
# Tokens. A greedy reply follows from its prompt. A client can try seeds until a short sampled reply is its guess.
SHORTEST_GREEDY_REPLY, SHORTEST_SAMPLED_REPLY = 4, 8


@dataclass(frozen=True)
class CacheScope:
    """Requests of different scopes share nothing. `key` numbers the API key, and `name` is what the client chose."""

    key: int = 0
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class TurnReply:
    """What a request's client was sent. `shortest` is from `shortest_reply`."""

    tokens: Sequence[int] = ()  # Without the end token.
    end_token: int | None = None
    text: str = ""  # Stripped. It is empty if the client got more than text, such as calls.
    text_tokens: int = 0  # Those of the tokens that show in the text.
    shortest: float = math.inf


def shortest_reply(asked: Mapping[str, Any], greedy: bool) -> float:
    """The fewest tokens of a reply that its client cannot have chosen. `asked` has the client's `SamplingOptions`."""
    if asked.get("logit_bias") or asked.get("suppress_tokens"):
        return math.inf
    if asked.get("min_tokens") and asked.get("stop_token_ids"):  # Together they suppress tokens too.
        return math.inf
    penalised = (
        asked.get("presence_penalty") or asked.get("frequency_penalty") or asked.get("repetition_penalty", 1) != 1
    )
    return SHORTEST_GREEDY_REPLY if greedy and not penalised else SHORTEST_SAMPLED_REPLY


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    length = min(len(a), len(b))
    return length if a[:length] == b[:length] else next(n for n in range(length) if a[n] != b[n])


def system_messages(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return list(takewhile(lambda message: message["role"] in INSTRUCTING_ROLES, messages))


def system_digest(messages: Sequence[Mapping[str, Any]], setting: Any) -> bytes:
    """Of a chat's system prompt, with whatever else the client gave the template, such as tools."""
    return hashlib.sha256(json.dumps([setting, system_messages(messages)]).encode()).digest()


class Turn:
    """One request to a server, and its reply once that is whole. Requests of the Python API have none."""

    def __init__(self, scope: CacheScope, tokens: Sequence[int]) -> None:
        self.scope, self.tokens = scope, array("i", tokens)
        self.reply = TurnReply()
        self.system_length = 0  # The tokens that all chats with its system prompt start with.

    def follow(self, last: Turn | None) -> None:
        """This goes on from the cache of `last`."""

    def repeats(self, last: Turn) -> int:
        """How many positions of `last` this request shows that it knows."""
        return len(last.tokens) if _same(self.tokens.tobytes(), last.tokens.tobytes()) else 0

    @property
    def _length(self) -> int:
        return len(self.tokens) + len(self.reply.tokens)

    def _has_tokens_of(self, last: Turn) -> bool:
        """Whether it starts with the prompt and reply of `last`. A short or chosen reply needs its end token too."""
        reply, known = last.reply, last.tokens + array("i", last.reply.tokens)
        if len(reply.tokens) < reply.shortest:
            if reply.end_token is None:
                return False
            known.append(reply.end_token)
        return _same(self.tokens[: len(known)].tobytes(), known.tobytes())


class PlainTurn(Turn):
    """It continues a request if it starts with that one's prompt and reply, as token ids or as `text`."""

    def __init__(self, scope: CacheScope, tokens: Sequence[int], text: str | None) -> None:
        super().__init__(scope, tokens)
        self._text = text

    def repeats(self, last: Turn) -> int:
        return last._length if self._has_text_of(last) or self._has_tokens_of(last) else super().repeats(last)

    def _has_text_of(self, last: Turn) -> bool:
        """Clients strip the space around a reply."""
        if not isinstance(last, PlainTurn) or self._text is None or last._text is None:
            return False
        reply, prompt, rest = last.reply, self._text[: len(last._text)], self._text[len(last._text) :].lstrip()
        repeated = _same((prompt + rest[: len(reply.text)]).encode(), (last._text + reply.text).encode())
        return repeated and reply.text_tokens >= reply.shortest


class ChatTurn(Turn):
    """It continues a chat if it starts with all of that one's messages, however the template renders them now."""

    def __init__(
        self,
        scope: CacheScope,
        tokens: Sequence[int],
        messages: Sequence[Mapping[str, Any]],
        setting: Any,
        system_length: int = 0,
    ) -> None:
        """`setting` is whatever else the client gave the template."""
        super().__init__(scope, tokens)
        self.system_length, self._system = system_length, system_digest(messages, setting)
        running = hashlib.sha256(json.dumps(setting).encode())
        self._answers: dict[bytes, str] = {}  # By the digest of each chat that this one continues, what came next.
        for message, following in zip(messages, [*messages[1:], None], strict=True):
            running.update(json.dumps(message).encode())
            if following and following["role"] == "assistant":
                self._answers[running.digest()] = (following.get("content") or "").strip()
            elif message["role"] not in INSTRUCTING_ROLES:  # A system prompt alone is no turn.
                self._answers[running.digest()] = ""
        self._digest = running.digest()
        self._earlier: dict[bytes, int] = {}  # The positions that this conversation's earlier turns have in the cache.

    def follow(self, last: Turn | None) -> None:
        """A client that edits its latest message can then still reuse the turns before it."""
        if isinstance(last, ChatTurn) and last.scope == self.scope:
            turns = {**last._earlier, last._digest: len(last.tokens)}
            if known := [digest for digest in turns if digest in self._answers]:
                kept = common_prefix(last.tokens, self.tokens)  # Beyond it, a template has moved later text forward.
                self._earlier = {digest: min(turns[digest], kept) for digest in known}

    def repeats(self, last: Turn) -> int:
        if not isinstance(last, ChatTurn):
            return super().repeats(last)
        if (answer := self._answers.get(last._digest)) is None:
            earlier = (positions for digest, positions in last._earlier.items() if digest in self._answers)
            system = last.system_length if _same(self._system, last._system) else 0
            return max(super().repeats(last), system, *earlier)
        # A reply that its client chose could go on into the next message, in tokens that have no text.
        has_text = answer != "" and last.reply.shortest < math.inf and _same(answer.encode(), last.reply.text.encode())
        return last._length if has_text or self._has_tokens_of(last) else len(last.tokens)


def reusable(turn: Turn | None, last: Turn | None) -> int:
    """The most positions that `turn` may reuse of the cache that `last` left, as far as their tokens agree."""
    if turn is last:
        return ANY_PREFIX
    if turn is None or last is None or turn.scope != last.scope:
        return 0
    return turn.repeats(last) if turn.scope.name is None else ANY_PREFIX


def continues(turn: Turn | None, last: Turn | None) -> bool:
    """Whether `turn` is the next of the same conversation, which then has no more use for the rest of the cache."""
    return bool(turn and last and turn.scope == last.scope and turn.repeats(last) >= len(last.tokens))


def _same(a: bytes, b: bytes) -> bool:
    """In a time that does not depend on where they differ."""
    return hmac.compare_digest(a, b)
