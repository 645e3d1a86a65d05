"""Runs the choices of one request, and merges their updates."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from kogen.serve.backend import Ask, Backend, Update
from kogen.serve.refusals import context_exceeded


def merged_replies(backend: Backend, asks: Sequence[Ask]) -> AsyncGenerator[Update, None]:
    """As `Backend.reply`. An error of any choice ends all of them."""
    return backend.reply(asks[0]) if len(asks) == 1 else _merged(backend, asks)


async def _merged(backend: Backend, asks: Sequence[Ask]) -> AsyncGenerator[Update, None]:
    """No more choices are queued than there are batch slots, so other requests get their turn between the rest."""
    await _check_prompts(backend, asks)
    waiting, news = enumerate(asks), asyncio.Queue[Update | Exception]()

    async def run() -> None:
        try:
            for choice, ask in waiting:
                async with aclosing(backend.reply(ask)) as reply:
                    async for update in reply:
                        news.put_nowait(replace(update, choice=choice))
        except Exception as error:
            news.put_nowait(error)

    slots, unfinished = backend.about.batch * backend.about.replicas, len(asks)
    tasks = [asyncio.create_task(run()) for _ in range(min(slots, len(asks)))]
    try:
        while unfinished:
            if isinstance(update := await news.get(), Exception):
                raise update
            unfinished -= update.finish_reason is not None
            yield update
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _check_prompts(backend: Backend, asks: Sequence[Ask]) -> None:
    """A bad prompt among several is refused before any work is spent on the others."""
    distinct = list({id(ask.prompt): ask for ask in asks}.values())
    if len(distinct) > 1 and (longest := max(await backend.count(distinct))) >= backend.about.context:
        raise context_exceeded(str(longest), backend.about.context, asks[0].prompt_field)
