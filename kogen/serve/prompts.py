"""Turns what was asked into a job for the engine."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from kogen.engine.jobs import Job
from kogen.engine.prompts import PromptEncoder
from kogen.engine.sampling import SamplingOptions
from kogen.engine.writer import Writer
from kogen.errors import CheckpointError, KogenError, RequestError
from kogen.grammar.grammars import Grammars
from kogen.models.source import Model
from kogen.serve.backend import Ask
from kogen.serve.refusals import MESSAGE_CHARACTERS, ApiError, context_exceeded, unsupported
from kogen.serve.whole_replies import MAX_ENTRIES
from kogen.text.chats import Conversation, Unsupported
from kogen.text.formats import ReplyFormat
from kogen.text.limits import PromptTooLong
from kogen.text.processes import ProcessEnded
from kogen.text.tokenizer import Tokenizer

_COUNTED_BEYOND = 1 << 17  # Tokens past the context. A longer prompt is refused even where it is only counted.
_OPTION_FIELDS = {"tools": "tools", "variables": "chat_template_kwargs"}
_log = logging.getLogger("kogen")


class Prompts:
    """For any number of threads."""

    def __init__(self, model: Model, tokenizer: Tokenizer | None, context: int) -> None:
        self._model, self._tokenizer, self._context = model, tokenizer, context
        self._encoder = PromptEncoder(model, tokenizer, context)
        self._counter = PromptEncoder(model, tokenizer, context + _COUNTED_BEYOND)
        self._grammars = Grammars(tokenizer, model.graph.vocabulary, self._encoder.end_tokens)
        try:
            if tokenizer and "default" in tokenizer.templates:
                tokenizer.template_inputs(tokenizer.templates["default"])
        except KogenError as error:  # Plain prompts do without it.
            _log.warning("%s; mend it, or chats will fail", error)

    def prepare(self, ask: Ask) -> Writer:
        if ask.stop:
            with self._blaming("stop"):
                self._encoder.need_tokenizer("stop strings need")
        tokens, form = self._encode(self._encoder, ask)
        limit = self._context if ask.max_tokens is None else min(len(tokens) + ask.max_tokens, self._context)
        generation, ends = self._model.generation, () if ask.ignore_eos else self._encoder.end_tokens
        with self._blaming(None):
            options = SamplingOptions(**{"temperature": 1.0, **generation.sampling_defaults, **ask.sampling})
            sampling = options.resolve(self._model.graph.vocabulary, generation, len(tokens), ends)
        if (count := sampling.prompt_logprobs) is not None and len(tokens) * (1 + count) > MAX_ENTRIES:
            message = f"scoring the prompt passes the limit of {MAX_ENTRIES:,} log-probabilities; lower logprobs"
            raise ApiError(f"{message}, or shorten the prompt", "logprobs")
        job = Job(tokens, limit, sampling, ends)
        job.grammar = self._grammars.compile(ask.constraint, ask.tool_rule, form)
        if job.grammar and (name := "ignore_eos" if ask.ignore_eos else "min_tokens" if sampling.min_tokens else None):
            raise unsupported(name, f"{job.grammar.where} decides where the reply ends; leave out {name}")
        stops = ask.stop if ask.ignore_eos else [*ask.stop, *(generation.stop_strings or ())]
        return Writer(job, self._tokenizer, stops, form)

    def count(self, ask: Ask) -> int:
        return len(self._encode(self._counter, ask)[0])

    def text_of(self, prompt: str | list[int] | Conversation) -> str:
        """Of a plain prompt. Without a tokenizer, token ids have none."""
        if isinstance(prompt, list) and self._tokenizer:
            return self._tokenizer.decode(prompt)
        return prompt if isinstance(prompt, str) else ""

    def close(self) -> None:
        self._grammars.close()
        self._encoder.close()

    def _encode(self, encoder: PromptEncoder, ask: Ask) -> tuple[list[int], ReplyFormat | None]:
        with self._blaming(ask.prompt_field):
            if isinstance(ask.prompt, Conversation):
                return encoder.encode_chat(ask.prompt)
            return encoder.encode(ask.prompt), None

    @contextmanager
    def _blaming(self, param: str | None) -> Iterator[None]:
        """`param` is the field of the request that is being read."""
        try:
            yield
        except PromptTooLong as error:
            raise context_exceeded(error.count.replace(",", ""), self._context, param) from None
        except Unsupported as error:
            raise ApiError(str(error), _OPTION_FIELDS.get(error.option, param), "unsupported_parameter") from None
        except ProcessEnded as error:
            raise ApiError(str(error), status=503) from None
        except RequestError as error:
            raise ApiError(str(error)[:MESSAGE_CHARACTERS], param) from None
        except CheckpointError as error:  # A template that does not compile is no fault of the client's.
            raise ApiError(str(error), status=500) from None
