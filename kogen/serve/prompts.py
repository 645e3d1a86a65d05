"""Turns what was asked into a job for the engine."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from kogen.engine.jobs import Job
from kogen.engine.prompts import PromptEncoder
from kogen.engine.replies import Writer
from kogen.engine.sampling import SamplingOptions
from kogen.errors import CheckpointError, KogenError, RequestError
from kogen.models.source import Model
from kogen.serve.backend import Ask, Chat
from kogen.serve.refusals import ApiError, unsupported
from kogen.text.chats import Conversation, Unsupported
from kogen.text.limits import PromptTooLong
from kogen.text.processes import ProcessEnded
from kogen.text.tokenizer import Tokenizer

_log = logging.getLogger("kogen")


class Prompts:
    """For any number of threads."""

    def __init__(self, model: Model, tokenizer: Tokenizer | None, context: int) -> None:
        self._model, self._tokenizer, self._context = model, tokenizer, context
        self._encoder = PromptEncoder(model, tokenizer, context)
        templates = tokenizer.templates if tokenizer else {}
        try:
            if tokenizer and "default" in templates:
                tokenizer.template_inputs(templates["default"])
        except KogenError as error:  # Plain prompts do without it.
            _log.warning("%s; mend it, or chats will fail", error)

    def prepare(self, ask: Ask) -> Writer:
        prompt, form = ask.prompt, None
        if ask.stop:
            with _blaming("stop"):
                self._encoder.need_tokenizer("stop strings need")
        if isinstance(prompt, Chat):
            chat = Conversation(prompt.messages, prompt.tools, prompt.variables, parallel_calls=not prompt.one_call)
            with _blaming("messages"):
                tokens, form = self._encoder.encode_chat(chat)
        else:
            with _blaming("prompt"):
                tokens = self._encoder.encode(prompt)
        limit = min(len(tokens) + (ask.max_tokens or self._context), self._context)
        generation, ends = self._model.generation, () if ask.ignore_eos else self._encoder.end_tokens
        with _blaming(None):
            options = SamplingOptions(**{"temperature": 1.0, **generation.sampling_defaults, **ask.sampling})
            sampling = options.resolve(self._model.graph.vocabulary, generation, len(tokens), ends)
        stops = ask.stop if ask.ignore_eos else [*ask.stop, *(generation.stop_strings or ())]
        return Writer(Job(tokens, limit, sampling, ends), self._tokenizer, stops, form)

    def close(self) -> None:
        self._encoder.close()


@contextmanager
def _blaming(param: str | None) -> Iterator[None]:
    """`param` is the field of the request that is being read."""
    try:
        yield
    except PromptTooLong as error:
        raise ApiError(str(error), param, "context_length_exceeded") from None
    except Unsupported as error:
        raise unsupported("chat_template_kwargs" if error.option == "variables" else error.option, str(error)) from None
    except ProcessEnded as error:
        raise ApiError(str(error), status=503) from None
    except RequestError as error:
        raise ApiError(str(error)[:600], param) from None
    except CheckpointError as error:  # A template that does not compile is no fault of the client's.
        raise ApiError(str(error), status=500) from None
