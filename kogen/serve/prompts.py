"""Turns what was asked into a job for the engine."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from kogen.checkpoint.tokenizer import Tokenizer
from kogen.engine import options
from kogen.engine.jobs import Job
from kogen.engine.replies import Writer
from kogen.errors import RequestError
from kogen.models.source import Model
from kogen.serve.backend import Ask, Chat
from kogen.serve.refusals import ApiError, unsupported
from kogen.serve.sandbox import Sandbox
from kogen.serve.tools import FORMATS, THINK, CallReader, find_format

_log = logging.getLogger("kogen")


class Prompts:
    """For any number of threads."""

    def __init__(self, model: Model, tokenizer: Tokenizer | None, context: int) -> None:
        self._model, self._tokenizer, self._context = model, tokenizer, context
        self._embedded = model.graph.table_rows("tokens") or 0
        self._template = tokenizer.chat_template() if tokenizer else None
        self._tool_template = (tokenizer.chat_template("tool_use") if tokenizer else None) or self._template or ""
        self._format = find_format(self._tool_template)
        self._sandbox = Sandbox() if self._template else None
        self._inputs: dict[str, set[str]] = {}
        try:
            if self._sandbox and self._template:
                self._inputs_of(self._sandbox, self._template)
        except ApiError as error:  # Plain prompts do without it.
            _log.warning("%s; mend it, or chats will fail", error)

    def prepare(self, ask: Ask) -> tuple[Writer, CallReader | None]:
        prompt, marks, reader = ask.prompt, list[str](), None
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        if ask.stop:
            self._need_tokenizer("stop strings need", "stop")
        try:
            tokens = self._encode(prompt)
            if len(tokens) >= self._context:
                raise ApiError(
                    f"the prompt has {len(tokens):,} tokens, which leaves no room for a reply in a context of "
                    f"{self._context:,}; shorten it, or serve with a larger --context",
                    param,
                    "context_length_exceeded",
                )
            tokens = options.token_ids(tokens, self._embedded)
        except RequestError as error:
            raise ApiError(str(error)[:500], param) from None
        if isinstance(prompt, Chat) and prompt.tools and (form := self._format) and self._tokenizer:
            thinking = self._tokenizer.decode(tokens[-16:]).rstrip().endswith(THINK)
            marks, reader = [*form.openings, form.closing], CallReader(form, _names(prompt), thinking)
        limit = min(len(tokens) + (ask.max_tokens or self._context), self._context)
        sampling = options.sampling(ask.temperature, ask.top_k, ask.top_p, ask.seed, self._model.graph.vocabulary)
        job = Job(tokens, limit, sampling, () if ask.ignore_eos else self._model.end_tokens)
        return Writer(job, self._tokenizer, ask.stop, isinstance(prompt, Chat), marks), reader

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()

    def _inputs_of(self, sandbox: Sandbox, source: str) -> set[str]:
        """A template that does not compile is no fault of the client's."""
        if source not in self._inputs:
            try:
                self._inputs[source] = sandbox.inputs(source)
            except ApiError as error:
                raise ApiError(f"{self._model.name}: {error}", status=max(error.status, 500)) from None
        return self._inputs[source]

    def _need_tokenizer(self, need: str, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ApiError(f"{need} a tokenizer, and {self._model.name} has none; send token ids as a prompt", param)
        return self._tokenizer

    def _encode(self, prompt: str | list[int] | Chat) -> Sequence[int]:
        if isinstance(prompt, str):
            return self._need_tokenizer("a text prompt needs", "prompt").encode(prompt)
        if isinstance(prompt, Chat):
            tokenizer = self._need_tokenizer("chat messages need", "messages")
            return tokenizer.encode(self._render(prompt, tokenizer.chat_variables()), add_special_tokens=False)
        return prompt

    def _render(self, chat: Chat, variables: dict[str, Any]) -> str:
        name, source, messages = self._model.name, self._template, chat.messages
        if not (source and self._sandbox):
            raise ApiError(f"{name} has no chat template; use /v1/completions, or an instruct model", "messages")
        if chat.tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
            source, messages = self._tool_template, self._with_calls(chat)
        inputs = self._inputs_of(self._sandbox, source)
        variables |= {"messages": messages, "tools": chat.tools or None}
        for key in chat.variables:
            if key not in inputs or (key in variables and key != "documents"):
                raise unsupported("chat_template_kwargs", f"the chat template of {name} has no setting {key[:60]!r}")
        text = self._sandbox.render(source, variables | chat.variables)
        if not all("tools" in inputs and tool in text for tool in _names(chat)):
            raise unsupported("tools", f"the chat template of {name} does not show tools to the model; leave them out")
        return text

    def _with_calls(self, chat: Chat) -> list[dict[str, Any]]:
        """A template that would drop earlier calls gets them as the text that the model wrote."""
        form = self._format
        if form is None:
            raise unsupported(
                "tools" if chat.tools else "messages",
                f"the chat template of {self._model.name} has no tool calls of a form that kogen reads (those of "
                f"{', '.join(FORMATS)}); leave out tools, calls and their results, or serve another model",
            )
        if "tool_calls" in self._tool_template:
            return chat.messages
        return [
            {**message, "content": message["content"] + form.write([call["function"] for call in calls])}
            if (calls := message.get("tool_calls"))
            else message
            for message in chat.messages
        ]


def _names(chat: Chat) -> set[str]:
    return {tool["function"]["name"] for tool in chat.tools}
