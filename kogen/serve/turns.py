"""Tells the prefix cache whose a prompt is, and where its system prompt ends."""

from __future__ import annotations

import threading
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from kogen.engine.prompts import PromptEncoder
from kogen.engine.reuse import ChatTurn, PlainTurn, Turn, common_prefix, system_digest, system_messages
from kogen.errors import KogenError
from kogen.serve.backend import Ask
from kogen.text.chats import Conversation

_REMEMBERED = 64  # System prompts.
_FIRST_MESSAGES = ("a", "1")
_MERGING_TOKENS = 2  # A template's last tokens before a message may merge with the start of its text.


class Turns:
    """For any number of threads.

    Two chats with one system prompt may also share the start of their first message, which must not show. So the end of
    the system prompt is found without that message: it is where two chats with made-up messages part.
    """

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder, self._lock = encoder, threading.Lock()
        self._starts: OrderedDict[Hashable, array[int]] = OrderedDict()

    def of(self, ask: Ask, tokens: Sequence[int]) -> Turn:
        chat = ask.prompt
        if not isinstance(chat, Conversation):
            return PlainTurn(ask.cache_scope, tokens, chat if isinstance(chat, str) else None)
        # A switch such as `enable_thinking` holds no text to guess, and may change between turns.
        variables = {name: value for name, value in chat.variables.items() if not isinstance(value, bool)}
        setting, length = [chat.tools, variables], 0
        if chat.tools or system_messages(chat.messages):
            length = self._system_length((ask.cache_scope, system_digest(chat.messages, setting)), chat, tokens)
        return ChatTurn(ask.cache_scope, tokens, chat.messages, setting, length)

    def _system_length(self, key: Hashable, chat: Conversation, tokens: Sequence[int]) -> int:
        """0 if the template has put something else first, as some do once a chat has several turns."""

        def starts_with(start: array[int]) -> bool:
            return array("i", tokens[: len(start)]) == start

        with self._lock:
            start = self._starts.pop(key, None)
        # A date or a switch may have changed how it is rendered.
        opens = all(message["role"] != "assistant" for message in chat.messages)
        if start is None or (opens and not starts_with(start)):
            start = self._start_of(chat)
        with self._lock:
            self._starts[key] = start
            if len(self._starts) > _REMEMBERED:
                self._starts.popitem(last=False)
        return len(start) if starts_with(start) else 0

    def _start_of(self, chat: Conversation) -> array[int]:
        plain = replace(chat, continue_final_message=False, add_generation_prompt=True)
        chats = ([*system_messages(chat.messages), {"role": "user", "content": text}] for text in _FIRST_MESSAGES)
        try:
            one, other = (self._encoder.encode_chat(replace(plain, messages=messages))[0] for messages in chats)
        except KogenError:  # The template takes no such chat.
            return array("i")
        return array("i", one[: max(0, common_prefix(one, other) - _MERGING_TOKENS)])
