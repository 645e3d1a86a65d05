"""The rule of the prefix cache: how much of what an earlier request computed a later one may reuse.

Reuse shows in `cached_tokens`, in time and in which cache is evicted. If it grew with each token that two clients'
prompts share, one could guess the other's text a token at a time. So unless they name the same scope, a request
reuses only prompts and replies that it repeats whole. Nothing else about an earlier request's text may steer it.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

ANY_PREFIX = sys.maxsize
# A plain prompt has no turns, so only the reply shows that the next one continues it. By trying seeds, a client
# could make a shorter reply be its next guess at another's prompt.
SHORTEST_SAMPLED_REPLY = 4


@dataclass(frozen=True)
class CacheScope:
    """Requests of different scopes share nothing. `key` numbers the API key, and `name` is what the client chose."""

    key: int = 0
    name: str | None = None


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    length = min(len(a), len(b))
    return length if a[:length] == b[:length] else next(n for n in range(length) if a[n] != b[n])


class Turn:
    """One request to a server, and its reply once that is whole. Requests of the Python API have none."""

    def __init__(self, scope: CacheScope, tokens: Sequence[int]) -> None:
        self.scope, self.tokens = scope, array("i", tokens)
        self._reply_tokens, self._reply_text = array("i"), ""

    def replied(self, tokens: Sequence[int], text: str) -> None:
        """`tokens` are without the end token. `text` is empty if the client got more than text, such as calls."""
        self._reply_tokens, self._reply_text = array("i", tokens), text.strip()

    def follow(self, last: Turn | None) -> None:
        """This takes over the cache of `last`."""

    def repeats(self, last: Turn) -> int:
        """How many positions of `last` this request shows that it knows."""
        return len(last.tokens) if _same(self.tokens.tobytes(), last.tokens.tobytes()) else 0

    @property
    def _length(self) -> int:
        return len(self.tokens) + len(self._reply_tokens)

    def _has_tokens_of(self, last: Turn) -> bool:
        return _same(self.tokens[: last._length].tobytes(), (last.tokens + last._reply_tokens).tobytes())


class PlainTurn(Turn):
    """It continues a request if it starts with that one's prompt and reply, as token ids or as `text`."""

    def __init__(self, scope: CacheScope, tokens: Sequence[int], text: str | None, greedy: bool) -> None:
        super().__init__(scope, tokens)
        self._text, self._greedy = text, greedy

    def repeats(self, last: Turn) -> int:
        shortest = 1 if not isinstance(last, PlainTurn) or last._greedy else SHORTEST_SAMPLED_REPLY
        has_text = len(last._reply_text) >= shortest and self._has_text_of(last)
        if len(last._reply_tokens) >= shortest and (has_text or self._has_tokens_of(last)):
            return last._length
        return super().repeats(last)

    def _has_text_of(self, last: Turn) -> bool:
        """Clients strip the space around a reply."""
        if not isinstance(last, PlainTurn) or self._text is None or last._text is None:
            return False
        prompt, rest = self._text[: len(last._text)], self._text[len(last._text) :].lstrip()
        return _same((prompt + rest[: len(last._reply_text)]).encode(), (last._text + last._reply_text).encode())


class ChatTurn(Turn):
    """It continues a chat if it starts with all of that one's messages, however the template renders them now."""

    def __init__(
        self, scope: CacheScope, tokens: Sequence[int], messages: Sequence[Mapping[str, Any]], setting: Any
    ) -> None:
        """`setting` is whatever else the client gave the template."""
        super().__init__(scope, tokens)
        running = hashlib.sha256(json.dumps(setting).encode())
        self._answers: dict[bytes, str] = {}  # By the digest of each chat that this one continues, what came next.
        for message, following in zip(messages, [*messages[1:], None], strict=True):
            running.update(json.dumps(message).encode())
            if following and following["role"] == "assistant":
                self._answers[running.digest()] = (following.get("content") or "").strip()
            elif message["role"] not in ("system", "developer"):  # A system prompt alone is no turn.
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
            return max(super().repeats(last), max(earlier, default=0))
        has_reply = self._has_tokens_of(last) or (answer != "" and _same(answer.encode(), last._reply_text.encode()))
        return last._length if has_reply else len(last.tokens)


def reusable(turn: Turn | None, last: Turn | None) -> int:
    """The most positions that `turn` may reuse of the cache that `last` left, as far as their tokens agree."""
    if turn is None or last is None:
        return ANY_PREFIX if turn is last else 0
    if turn.scope != last.scope:
        return 0
    return turn.repeats(last) if turn.scope.name is None else ANY_PREFIX


def continues(turn: Turn | None, last: Turn | None) -> bool:
    """Whether `turn` is the next of the same conversation, which then has no more use for the rest of the cache."""
    return bool(turn and last and turn.scope == last.scope and turn.repeats(last) >= len(last.tokens))


def _same(a: bytes, b: bytes) -> bool:
    """In a time that does not depend on where they differ."""
    return hmac.compare_digest(a, b)
