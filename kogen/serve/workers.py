"""Threads for the work that a request needs before it reaches the engine."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class Workers:
    """The smallest request goes first, so however many large ones wait, it waits only for one that has begun."""

    def __init__(self, count: int, name: str) -> None:
        self._threads, self._numbers = ThreadPoolExecutor(count, name), itertools.count()
        self._waiting: PriorityQueue[tuple[int, int, list[Callable[[], Any]], Future[Any]]] = PriorityQueue()

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """If this is cancelled before `work` begins, `work` is dropped at once, with the request that it holds."""
        future: Future[Result] = Future()
        holder = [work]
        future.add_done_callback(lambda _: holder.clear())
        self._waiting.put((size, next(self._numbers), holder, future))
        self._threads.submit(self._run_smallest)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _run_smallest(self) -> None:
        _, _, holder, future = self._waiting.get_nowait()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(holder[0]())
            except BaseException as error:
                future.set_exception(error)
