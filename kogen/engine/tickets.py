"""Carries a request's pieces from the engine's thread to the event loop."""

from __future__ import annotations

import asyncio
from collections import deque
from contextlib import suppress

from kogen.engine.replies import Piece
from kogen.engine.writer import Writer


class Ticket:
    """Pieces wait here, so a slow reader never holds up the kernel. The loop is woken only if it has run out."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._pieces: deque[Piece] = deque()
        self._error: Exception | None = None
        self._hungry = False

    def deliver(self, pieces: list[Piece]) -> None:
        self._pieces += pieces
        if pieces and (self._hungry or pieces[-1].finish_reason):
            self._wake()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._wake()

    async def take(self, gather_s: float = 0.0) -> list[Piece]:
        """All that have come, and at least one. They gather for `gather_s` first, unless the reply ends."""
        if gather_s:
            timer = self._loop.call_later(gather_s, self._news.set)
            await self._news.wait()
            timer.cancel()
        while True:
            self._news.clear()
            self._hungry, error = True, self._error  # Both before the look, or news could slip between.
            if self._pieces:
                self._hungry = False
                return [self._pieces.popleft() for _ in range(len(self._pieces))]
            if error:
                raise error
            await self._news.wait()

    def _wake(self) -> None:
        self._hungry = False
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._news.set)
