"""The backend whose engine is in this process."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from typing import Self

from kogen.compiler.spec import BuildSpec
from kogen.engine.jobs import Job
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_runner
from kogen.engine.replies import Piece, Reply, Writer
from kogen.engine.reuse import ChatTurn, PlainTurn, Turn, TurnReply, shortest_reply
from kogen.engine.runner import Runner
from kogen.engine.tickets import Ticket
from kogen.errors import DeviceError
from kogen.models.source import Model
from kogen.serve.backend import About, Ask, Chat, Health, ToolCall, Update
from kogen.serve.driver import ServingDriver
from kogen.serve.prompts import Prompts
from kogen.serve.workers import Workers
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
        writer = await self._preparing.run(ask.body_bytes, lambda: self._prepare(ask))
        ticket, job, gather_s, finish = Ticket(writer), writer.job, 0.0, None
        written = list[Piece]()
        self._driver.submit(ticket)
        try:
            while not finish:
                pieces = await ticket.take(gather_s)
                text, finish, gather_s = "".join(pieces), pieces[-1].finish_reason, self._gather_s
                tokens = [piece.token_ids[0] for piece in pieces]
                update = Update(text, tokens, job.prompt_length, job.reused, finish)
                written += pieces
                if finish and (made := Reply.of(written).tool_calls):
                    calls = [ToolCall(call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in made]
                    update = replace(update, calls=calls, finish_reason="tool_calls" if finish == "stop" else finish)
                if finish and job.turn:
                    job.turn.reply = _turn_reply(ask, job, written)
                yield update
        finally:
            if not finish:
                self._driver.cancel(ticket)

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

    def _prepare(self, ask: Ask) -> Writer:
        writer = self._prompts.prepare(ask)
        writer.job.turn = _turn(ask, writer.job)
        return writer


def _turn(ask: Ask, job: Job) -> Turn:
    prompt = ask.prompt
    if isinstance(prompt, Chat):
        # A switch such as `enable_thinking` holds no text to guess, and may change between turns.
        variables = {name: value for name, value in prompt.variables.items() if not isinstance(value, bool)}
        return ChatTurn(ask.cache_scope, job.tokens, prompt.messages, [prompt.tools, variables])
    return PlainTurn(ask.cache_scope, job.tokens, prompt if isinstance(prompt, str) else None)


def _turn_reply(ask: Ask, job: Job, pieces: list[Piece]) -> TurnReply:
    """A client that repeats the answer has not shown that it knows the reasoning or the calls."""
    reply = Reply.of(pieces)
    tokens = [piece.token_ids[0] for piece in pieces]
    end_token = tokens.pop() if tokens[-1] in job.end_tokens else None
    return TurnReply(
        tokens=tokens,
        end_token=end_token,
        text="" if reply.reasoning or reply.tool_calls else reply.text.strip(),
        text_tokens=sum(bool(piece.strip()) for piece in pieces),
        shortest=shortest_reply(ask.sampling, greedy=job.sampling.temperature == 0),
    )
