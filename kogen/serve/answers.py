"""Replies in the shapes of OpenAI's two endpoints, whole or as server-sent events."""

from __future__ import annotations

import json
import secrets
import string
import time
from collections.abc import Sequence
from typing import Any

from kogen.serve.backend import ToolCall, Update

DONE = b"data: [DONE]\n\n"
_CALL_ID = (string.ascii_letters + string.digits, 9)  # Mistral's templates take back no other.


def event(data: Any) -> bytes:
    """In ASCII, since some clients also split lines at Unicode's separators."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


class Answer:
    """To one request. Each update goes either to `events`, or with all others to `whole`."""

    def __init__(self, model: str, chat: bool, shows_ids: bool, shows_usage: bool) -> None:
        self._chat, self._shows_ids, self._shows_usage = chat, shows_ids, shows_usage
        name = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._tokens = 0

    def whole(self, updates: Sequence[Update]) -> bytes:
        last, text = updates[-1], "".join(update.text for update in updates)
        tokens = [token for update in updates for token in update.token_ids]
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if last.calls:
            message |= {"content": text or None, "tool_calls": [_call(call) for call in last.calls]}
        choice = self._choice({"message": message} if self._chat else {"text": text}, tokens, last)
        kind = "chat.completion" if self._chat else "text_completion"
        usage = _usage(last, len(tokens))
        return json.dumps({**self._head, "object": kind, "choices": [choice], "usage": usage}).encode()

    def events(self, update: Update) -> bytes:
        first, self._tokens = not self._tokens, self._tokens + len(update.token_ids)
        if not (first or update.text or update.finish_reason or self._shows_ids):
            return b""
        delta: dict[str, Any] = {"role": "assistant", "content": update.text} if first else {"content": update.text}
        if update.calls:
            delta["tool_calls"] = [{"index": number, **_call(call)} for number, call in enumerate(update.calls)]
        choice = self._choice({"delta": delta} if self._chat else {"text": update.text}, update.token_ids, update)
        head = {**self._head, "object": "chat.completion.chunk" if self._chat else "text_completion"}
        data = event({**head, "choices": [choice], **({"usage": None} if self._shows_usage else {})})
        if update.finish_reason and self._shows_usage:
            data += event({**head, "choices": [], "usage": _usage(update, self._tokens)})
        return data + DONE if update.finish_reason else data

    def _choice(self, content: dict[str, Any], tokens: list[int], update: Update) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": update.finish_reason}
        return {**choice, "token_ids": tokens} if self._shows_ids else choice


def _call(call: ToolCall) -> dict[str, Any]:
    letters, length = _CALL_ID
    return {"id": "".join(secrets.choice(letters) for _ in range(length)), "type": "function", "function": vars(call)}


def _usage(update: Update, made: int) -> dict[str, Any]:
    return {
        "prompt_tokens": update.prompt_tokens,
        "completion_tokens": made,
        "total_tokens": update.prompt_tokens + made,
        "prompt_tokens_details": {"cached_tokens": update.cached_tokens},
    }
