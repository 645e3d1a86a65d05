"""Keeps a reply that is not streamed until it is whole, within a limit on its size."""

from __future__ import annotations

import asyncio
import json

from kogen.serve.apis.answers import Answer
from kogen.serve.backend import Update
from kogen.serve.refusals import ApiError

# Tokens and log-probabilities. With many choices that each echo their prompt, a small request could ask for gigabytes.
MAX_ENTRIES = 2_000_000
_FEW_ENTRIES = 10_000  # More are written on another thread, so that other streams go on meanwhile.


class WholeReply:
    def __init__(self) -> None:
        self._updates: list[Update] = []
        self._entries = 0

    def add(self, update: Update) -> None:
        self._updates.append(update)
        self._entries += len(update.token_ids)
        self._entries += sum(1 + len(token.top) for token in (*update.prompt_logprobs, *update.logprobs))
        if self._entries > MAX_ENTRIES:
            message = f"the reply passes the limit of {MAX_ENTRIES:,} tokens and log-probabilities; stream it"
            raise ApiError(message, "stream")

    async def body(self, answer: Answer) -> bytes:
        def write() -> bytes:
            return json.dumps(answer.whole(self._updates)).encode()

        return write() if self._entries <= _FEW_ENTRIES else await asyncio.to_thread(write)
