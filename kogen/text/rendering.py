"""Runs a tokenizer's chat templates through transformers, within their limits."""

from __future__ import annotations

import inspect
import secrets
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from transformers.utils.chat_template_utils import _compile_jinja_template

from kogen.errors import CheckpointError
from kogen.text import limits
from kogen.text.chats import INSTRUCTING_ROLES, Conversation, Rejected, with_developer_as_system


class Renderer:
    """`seconds` is the time limit of each run of a template."""

    def __init__(self, tokenizer: Any, origin: str, seconds: float) -> None:
        self._tokenizer, self._origin, self._seconds = tokenizer, origin, seconds

    def render(self, chat: Conversation) -> str:
        with self._running():
            text: str = self._tokenizer.apply_chat_template(chat.messages, tokenize=False, **arguments(chat))
        return text

    def inputs(self, source: str) -> set[str]:
        """The variables that the template reads and that a caller may set."""
        with self._running():
            read = jinja2.meta.find_undeclared_variables(_parse(source))
        taken = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        taken.update(self._tokenizer.special_tokens_map)
        return read - (taken - {"tools", "documents"})

    def literals(self, source: str) -> list[str]:
        """The template's own text: what it writes, and what it compares with."""
        with self._running():
            tree = _parse(source)
            constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            return constants + [node.data for node in tree.find_all(nodes.TemplateData)]

    def with_every_instruction(self, chat: Conversation) -> Conversation:
        """The chat in a form of which the template shows every system and developer message.

        Many templates drop a role that they do not know, or any instructions after the first message.
        """
        roles = [message["role"] for message in chat.messages]
        if "developer" not in roles and "system" not in roles[1:]:
            return chat
        instructions = [message for message in chat.messages if message["role"] in INSTRUCTING_ROLES]
        if not all(isinstance(message["content"], str) for message in instructions):
            return chat
        for candidate in (chat, with_developer_as_system(chat)):
            with suppress(Rejected):
                if self._shows_instructions(candidate):
                    return candidate
        joined = {"role": "system", "content": "\n\n".join(message["content"] for message in instructions)}
        others = [message for message in chat.messages if message["role"] not in INSTRUCTING_ROLES]
        merged = replace(chat, messages=[joined, *others])
        with suppress(Rejected):
            if self._shows_instructions(merged):
                return merged
        return chat

    def _shows_instructions(self, chat: Conversation) -> bool:
        label, count, messages = str(secrets.randbits(64)), 0, []
        for message in chat.messages:
            instructs = message["role"] in INSTRUCTING_ROLES
            messages.append({**message, "content": f"{label}{count:08}"} if instructs else message)
            count += instructs
        shown = self.render(replace(chat, messages=messages)).split(label)[1:]
        return len({text[:8] for text in shown}) == count

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with limits.bounded(self._seconds, limits.TEMPLATE_BYTES):
                yield
        except limits.OutOfTime:
            raise limits.out_of_time(self._seconds) from None
        except MemoryError:
            most = limits.TEMPLATE_BYTES >> 20
            raise limits.TemplateLimit(f"the chat template needs more than the limit of {most} MiB of memory") from None
        except jinja2.TemplateSyntaxError as cause:
            raise CheckpointError(f"{self._origin}: chat template, line {cause.lineno}: {cause.message:.500}") from None
        except Exception as cause:  # A template is a program: it can fail in any way.
            if isinstance(cause, RecursionError | SyntaxError) and _while_compiling(cause):
                raise CheckpointError(f"{self._origin}: the chat template is nested too deeply") from None
            raise Rejected(f"the chat template rejects these messages: {str(cause) or repr(cause):.500}") from None


def arguments(chat: Conversation) -> dict[str, Any]:
    """Those of `apply_chat_template`, beside the messages."""
    continues = chat.continue_final_message
    ending = {
        "continue_final_message": continues,
        "add_generation_prompt": chat.add_generation_prompt and not continues,
    }
    return {**chat.variables, "tools": chat.tools or None, **ending}


def _parse(source: str) -> nodes.Template:
    tree: nodes.Template = _compile_jinja_template(source).environment.parse(source)
    return tree


def _while_compiling(error: Exception) -> bool:
    return any(frame.f_code.co_name == "from_string" for frame, _ in traceback.walk_tb(error.__traceback__))
