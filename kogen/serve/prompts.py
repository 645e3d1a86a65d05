"""Turns what was asked into a job for the engine."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kogen.engine.jobs import Job
from kogen.engine.prompts import PromptEncoder
from kogen.engine.replies import Writer
from kogen.engine.sampling import SamplingOptions
from kogen.errors import CheckpointError, KogenError, RequestError
from kogen.models.source import Model
from kogen.serve.backend import Ask, Chat
from kogen.serve.refusals import ApiError, unsupported
from kogen.serve.tools import FORMATS, THINK, CallReader, find_format
from kogen.text.chats import Conversation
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
        self._tool_template = templates.get("tool_use", templates.get("default", ""))
        self._format = find_format(self._tool_template)
        try:
            if tokenizer and "default" in templates:
                tokenizer.template_inputs(templates["default"])
        except KogenError as error:  # Plain prompts do without it.
            _log.warning("%s; mend it, or chats will fail", error)

    def prepare(self, ask: Ask) -> tuple[Writer, CallReader | None]:
        prompt, marks, reader = ask.prompt, list[str](), None
        if ask.stop:
            with _blaming("stop"):
                self._encoder.need_tokenizer("stop strings need")
        if isinstance(prompt, Chat):
            with _blaming("messages"):
                tokens, text = self._encode_chat(prompt)
            if prompt.tools and (form := self._format):
                thinking = text.rstrip().endswith(THINK)
                marks, reader = [*form.openings, form.closing], CallReader(form, _names(prompt), thinking)
        else:
            with _blaming("prompt"):
                tokens = self._encoder.encode(prompt)
        limit = min(len(tokens) + (ask.max_tokens or self._context), self._context)
        generation, ends = self._model.generation, () if ask.ignore_eos else self._encoder.end_tokens
        with _blaming(None):
            options = SamplingOptions(**{"temperature": 1.0, **generation.sampling_defaults, **ask.sampling})
            sampling = options.resolve(self._model.graph.vocabulary, generation, len(tokens), ends)
        stops = ask.stop if ask.ignore_eos else [*ask.stop, *(generation.stop_strings or ())]
        return Writer(
            Job(tokens, limit, sampling, ends), self._tokenizer, stops, isinstance(prompt, Chat), marks
        ), reader

    def close(self) -> None:
        self._encoder.close()

    def _encode_chat(self, chat: Chat) -> tuple[list[int], str]:
        tokenizer, name, messages = self._encoder.need_tokenizer("chat messages need"), self._model.name, chat.messages
        source = tokenizer.chat_template(bool(chat.tools))
        if chat.tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._with_calls(chat)
        if not re.search("""["']developer["']""", source):  # It would show a role that the model has never seen.
            messages = [{**one, "role": "system"} if one["role"] == "developer" else one for one in messages]
        inputs = tokenizer.template_inputs(source)
        for key in chat.variables:
            if key not in inputs or key == "tools":
                raise unsupported("chat_template_kwargs", f"the chat template of {name} has no setting {key[:60]!r}")
        tokens, text = self._encoder.encode_chat(Conversation(messages, chat.tools, chat.variables))
        if not all("tools" in inputs and tool in text for tool in _names(chat)):
            raise unsupported("tools", f"the chat template of {name} does not show tools to the model; leave them out")
        return tokens, text

    def _with_calls(self, chat: Chat) -> list[dict[str, Any]]:
        """A template that would drop earlier calls gets them as the text that the model wrote."""
        form, shows_calls = self._format, "tool_calls" in self._tool_template
        if shows_calls and (form or not chat.tools):
            return chat.messages
        if form is None:
            raise unsupported(
                "tools" if chat.tools else "messages",
                f"the chat template of {self._model.name} has no tool calls of a form that kogen reads (those of "
                f"{', '.join(FORMATS)}); leave out tools, calls and their results, or serve another model",
            )
        return [
            {**message, "content": message["content"] + form.write([call["function"] for call in calls])}
            if (calls := message.get("tool_calls"))
            else message
            for message in chat.messages
        ]


@contextmanager
def _blaming(param: str | None) -> Iterator[None]:
    """`param` is the field of the request that is being read."""
    try:
        yield
    except PromptTooLong as error:
        raise ApiError(str(error), param, "context_length_exceeded") from None
    except ProcessEnded as error:
        raise ApiError(str(error), status=503) from None
    except RequestError as error:
        raise ApiError(str(error)[:600], param) from None
    except CheckpointError as error:  # A template that does not compile is no fault of the client's.
        raise ApiError(str(error), status=500) from None


def _names(chat: Chat) -> set[str]:
    return {tool["function"]["name"] for tool in chat.tools}
