"""The backend whose engine is in this process."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Self, cast

from kogen.compiler.spec import BuildSpec
from kogen.engine.jobs import Job
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_runner
from kogen.engine.prompts import PromptEncoder
from kogen.engine.replies import Piece
from kogen.engine.reuse import TurnReply, shortest_reply
from kogen.engine.runner import Runner
from kogen.engine.tickets import Ticket
from kogen.engine.writer import Writer
from kogen.errors import DeviceError
from kogen.models.source import Model
from kogen.serve.backend import About, Ask, Health, Update
from kogen.serve.driver import ServingDriver
from kogen.serve.prompts import Prompts
from kogen.serve.turns import Turns
from kogen.serve.workers import Workers
from kogen.text.chats import Conversation
from kogen.text.deltas import CallArguments, Delta, Reasoning, Text
from kogen.text.tokenizer import Tokenizer

# An event costs both ends far more than a token does. So after the first, tokens gather for this long.
GATHER_S = 0.005
_PREPARING = 16  # Prompts that are encoded side by side, so that a slow one holds up no other.


class LocalBackend:
    def __init__(self, model: Model, runner: Runner, tokenizer: Tokenizer | None, gather_s: float = GATHER_S) -> None:
        memory = runner.memory
        self.about = About(model.name, memory.device.name, memory.context, memory.slots, tokenizer is not None)
        self._devices = [device for device in memory.devices if device.prelude != "sim"]
        self._prompts, self._gather_s = Prompts(model, tokenizer, memory.context), gather_s
        self._turns = Turns(PromptEncoder(model, tokenizer, memory.context))
        self._preparing = Workers(_PREPARING, "kogen-prompts")
        self._driver = ServingDriver(runner)

    @classmethod
    def load(cls, spec: BuildSpec, options: LoadOptions, gather_s: float = GATHER_S) -> Self:
        opened, runner, tokenizer = open_runner(spec, replace(options, reads_prompts=True))
        try:
            return cls(opened, runner, tokenizer, gather_s)
        except BaseException:
            runner.close()
            raise

    async def reply(self, ask: Ask) -> AsyncGenerator[Update, None]:
        writer, echo = await self._preparing.run(ask.body_bytes, lambda: self._prepare(ask))
        ticket, job, gather_s, finish = Ticket(writer), writer.job, 0.0, None
        sent = _Sent()
        self._driver.submit(ticket)
        try:
            while not finish:
                pieces = await ticket.take(gather_s)
                update = _update(ask, job, pieces, "" if sent.tokens else echo)
                finish, gather_s = update.finish_reason, self._gather_s
                sent.add(update, pieces)
                if finish and job.turn:
                    job.turn.reply = sent.as_reply(ask, job)
                yield update
        finally:
            if not finish:
                self._driver.cancel(ticket)

    async def count(self, asks: Sequence[Ask]) -> list[int]:
        return await self._preparing.run(asks[0].body_bytes, lambda: list(self._counts(asks)))

    async def health(self) -> Health:
        fault, free = self._driver.fault, None
        if self._devices:
            with suppress(DeviceError):
                free = await asyncio.to_thread(lambda: sum(device.free_bytes() for device in self._devices))
        return Health(int(fault is None), fault, free)

    def close(self) -> None:
        self._driver.close()
        self._preparing.close()
        self._prompts.close()

    def _counts(self, asks: Sequence[Ask]) -> Iterator[int]:
        for ask in asks:
            yield (count := self._prompts.count(ask))
            if count >= self.about.context:
                return

    def _prepare(self, ask: Ask) -> tuple[Writer, str]:
        writer = self._prompts.prepare(ask)
        writer.job.turn = self._turns.of(ask, writer.job.tokens)
        return writer, self._prompts.text_of(ask.prompt) if ask.echo else ""


def _update(ask: Ask, job: Job, pieces: list[Piece], echo: str) -> Update:
    logprobs = []
    if job.sampling.logprobs is not None:
        logprobs = [entry for piece in pieces if not piece.in_reasoning for entry in piece.logprobs or ()]
        if isinstance(ask.prompt, Conversation):
            logprobs = [entry for entry in logprobs if entry.token_id not in job.stop_tokens]
    return Update(
        _joined([delta for piece in pieces for delta in piece.deltas]),
        [token for piece in pieces for token in piece.token_ids],
        job.prompt_length,
        job.reused,
        pieces[-1].finish_reason,
        stop_string=pieces[-1].stop_string,
        reasoning_tokens=sum([piece.in_reasoning for piece in pieces]),
        logprobs=logprobs,
        prompt_logprobs=pieces[0].prompt_logprobs or (),
        echo=echo,
    )


def _joined(deltas: list[Delta]) -> list[Delta]:
    """Each run of text becomes one delta, and so one event."""
    joined: list[Delta] = []
    for kind, run in groupby(deltas, type):
        if kind is Text or kind is Reasoning or kind is CallArguments:
            joined.append(kind("".join([cast(Text, delta).text for delta in run])))
        else:
            joined += run
    return joined


@dataclass
class _Sent:
    """What the prefix cache must know of a reply. Keeping its pieces instead would slow the collection of garbage."""

    tokens: list[int] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    text_tokens: int = 0

    def add(self, update: Update, pieces: list[Piece]) -> None:
        self.tokens += update.token_ids
        self.deltas += update.deltas
        self.text_tokens += sum([bool(piece.strip()) for piece in pieces])

    def as_reply(self, ask: Ask, job: Job) -> TurnReply:
        """A client that repeats the answer has not shown that it knows the reasoning or the calls."""
        ended = bool(self.tokens) and self.tokens[-1] in job.end_tokens
        texts = [delta.text for delta in self.deltas if isinstance(delta, Text)]
        greedy = job.sampling.temperature == 0
        return TurnReply(
            tokens=self.tokens[:-1] if ended else self.tokens,
            end_token=self.tokens[-1] if ended else None,
            text="".join(texts).strip() if len(texts) == len(self.deltas) else "",
            text_tokens=self.text_tokens,
            shortest=math.inf if job.grammar else shortest_reply(ask.sampling, greedy),  # A grammar can dictate it.
        )
