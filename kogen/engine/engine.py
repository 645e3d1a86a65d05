"""The engine that `kogen.load` returns."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from kogen.engine import options
from kogen.engine.driver import Driver
from kogen.engine.jobs import Job, not_finite
from kogen.engine.prompts import Prompt, PromptEncoder
from kogen.engine.replies import Piece, Reply, Request, RequestOptions
from kogen.engine.runner import Runner
from kogen.engine.tickets import Ticket
from kogen.engine.writer import Writer
from kogen.errors import DeviceError, RequestError
from kogen.grammar.grammars import Grammars
from kogen.ir.geometry import PAGE_TOKENS
from kogen.models.source import Model
from kogen.text.tokenizer import Tokenizer


class Engine:
    """One model on its GPUs. Up to `batch` requests from any threads or coroutines run together; the others wait."""

    def __init__(self, model: Model, runner: Runner, tokenizer: Tokenizer | None) -> None:
        self._model, self._runner, self._tokenizer = model, runner, tokenizer
        self._embedded = model.graph.table_rows("tokens") or 0
        self._prompts = PromptEncoder(model, tokenizer, runner.memory.context)
        self._grammars = Grammars(tokenizer, model.graph.vocabulary, self._prompts.end_tokens)
        self._driver = Driver(runner)

    @property
    def device(self) -> str:
        """The card's name, or `simulator`."""
        return self._runner.memory.device.name

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._runner.memory.context

    @property
    def cache_tokens(self) -> int:
        """The most tokens that the KV cache holds, for all requests and the prefix cache together."""
        return self._runner.memory.pool.limits["full"] * PAGE_TOKENS

    @property
    def batch(self) -> int:
        """The most requests that run together."""
        return self._runner.memory.slots

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """Those of `temperature`, `top_k` and `top_p` that the checkpoint sets. They apply only if they are passed."""
        return self._model.generation.sampling_defaults

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0.0,
        **settings: Unpack[RequestOptions],
    ) -> Reply:
        """Continue `prompt`: text, token ids, or chat messages such as `[{"role": "user", "content": "Hi"}]`.

        Where `min_p`, `repetition_penalty` or `suppress_tokens` is left out, the checkpoint's setting applies.
        `logprobs=n` reports each token's log-probability and the n likeliest tokens. `prompt_logprobs=n` does so for
        the prompt, and allows a `max_tokens` of 0.

        The answer can be held to a JSON `schema` or pydantic model, a `regex`, a `grammar` or a list of `choices`.
        `tool_choice` is `none`, `auto`, `required` or the name of a tool.

        A chat may offer `tools`, set a `reasoning_effort`, give its template further `chat_template_kwargs`, or
        `continue_final_message`.
        """
        stream = self.stream(prompt, max_tokens, temperature, **settings)
        with closing(stream):
            return Reply.of(list(stream))

    def generate_batch(
        self,
        prompts: Iterable[Prompt | Request],
        max_tokens: int = 64,
        temperature: float = 0.0,
        **settings: Unpack[RequestOptions],
    ) -> list[Reply]:
        """What `generate` gives for each prompt. When one ends, the next that waits takes its place.

        The options are for bare prompts; a `Request` has its own. Nothing runs unless all of them are sound.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError(f"expected a list of prompts, not {type(prompts).__name__}; for one, use generate")
        settings["stop"], writers = options.stop_strings(settings.get("stop")), []
        for number, given in enumerate(prompts):
            bare = Request(cast(Prompt, given), max_tokens, temperature, **settings)
            try:
                writers.append(self._writer(given if isinstance(given, Request) else bare))
            except RequestError as error:
                raise RequestError(f"request {number}: {error}") from None
        return [Reply.of(pieces) for pieces in self._write_all(writers)]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0.0,
        **settings: Unpack[RequestOptions],
    ) -> Generator[Piece, None, None]:
        """As `generate`, a piece for each token while the kernel runs. Closing the iterator cancels it."""
        return self._pieces(self._writer(Request(prompt, max_tokens, temperature, **settings)))

    async def generate_async(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0.0,
        **settings: Unpack[RequestOptions],
    ) -> Reply:
        """As `generate`, without blocking the event loop. Cancelling the task frees its batch slot."""
        async with aclosing(self.stream_async(prompt, max_tokens, temperature, **settings)) as stream:
            return Reply.of([piece async for piece in stream])

    async def stream_async(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0.0,
        **settings: Unpack[RequestOptions],
    ) -> AsyncGenerator[Piece, None]:
        """As `stream`, for `async for`. The kernel does not wait for a slow reader, whose pieces are kept."""
        request, finished = Request(prompt, max_tokens, temperature, **settings), False
        ticket = Ticket(await asyncio.to_thread(self._writer, request))
        try:
            self._driver.submit(ticket)
            while not finished:
                for piece in await ticket.take():
                    finished = piece.finish_reason is not None
                    yield piece
        finally:
            if not finished:
                self._driver.cancel(ticket)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each token, [len(token_ids), vocabulary], from the kernel that decodes."""
        tokens = options.token_ids(token_ids, self._embedded)
        if len(tokens) > self.context:
            raise RequestError(f"{len(tokens):,} tokens exceed the context of {self.context:,}; load a larger one")
        logits = self._runner.logits(tokens)
        finite = np.isfinite(logits).all(axis=1)
        if not finite.all():
            raise not_finite(int(finite.argmin()))
        return logits

    def close(self) -> None:
        """Stop the kernel and free the device's memory."""
        self._runner.close()
        self._prompts.close()
        self._grammars.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _writer(self, request: Request) -> Writer:
        self._runner.check_process()
        chat = request.conversation
        tokens, form = self._prompts.encode_chat(chat) if chat else (self._prompts.encode(request.prompt), None)
        most = options.integer(request.max_tokens, "max_tokens", 1 if request.prompt_logprobs is None else 0)
        limit = min(len(tokens) + most, self.context)
        model, ends = self._model, self._prompts.end_tokens
        sampling = request.sampling.resolve(model.graph.vocabulary, model.generation, len(tokens), ends)
        if sampling.min_tokens > most:
            raise RequestError(f"min_tokens is {sampling.min_tokens:,}, but max_tokens is {most:,}; raise max_tokens")
        stops = options.stop_strings(request.stop)
        if stops:
            self._prompts.need_tokenizer("stop strings need")
        job, stops = Job(tokens, limit, sampling, ends), [*stops, *(model.generation.stop_strings or ())]
        job.grammar = self._grammars.compile(request.constraint, request.tool_rule, form)
        if job.grammar and request.min_tokens:
            raise RequestError(f"min_tokens cannot be combined with {job.grammar.where}, which decides when to end")
        return Writer(job, self._tokenizer, stops, form)

    def _pieces(self, writer: Writer) -> Generator[Piece, None, None]:
        job = writer.job
        try:
            while not writer.finished:
                self._runner.wait([job])
                for piece in writer.pieces():
                    if not writer.finished:
                        yield piece
        finally:
            self._runner.dismiss([job])
        writer.check()
        yield piece

    def _write_all(self, writers: Sequence[Writer]) -> list[list[Piece]]:
        written: dict[Writer, list[Piece]] = {writer: [] for writer in writers}
        queue, running = deque(writers), list[Writer]()
        try:
            while queue or running:
                running += (queue.popleft() for _ in range(min(len(queue), self.batch - len(running))))
                self._runner.wait([writer.job for writer in running])
                for writer in running:
                    try:
                        written[writer] += writer.pieces()
                        if writer.finished:
                            self._runner.dismiss([writer.job])
                            writer.check()
                    except DeviceError as error:
                        raise DeviceError(f"request {writers.index(writer)}: {error}") from None
                running = [writer for writer in running if not writer.finished]
        finally:
            self._runner.dismiss([writer.job for writer in running])
        return list(written.values())
