"""The one path from a prompt to token ids, for the engine and the server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from kogen.engine import options
from kogen.errors import CheckpointError, RequestError
from kogen.models.source import Model
from kogen.render.abi import MAX_END_TOKENS
from kogen.text.chat_prompts import encode_chat
from kogen.text.chats import Conversation, Message
from kogen.text.formats import ReplyFormat
from kogen.text.limits import too_long
from kogen.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Message]


class PromptEncoder:
    """For any number of threads."""

    def __init__(self, model: Model, tokenizer: Tokenizer | None, context: int) -> None:
        self.tokenizer, self._name, self._context = tokenizer, model.name, context
        self._embedded = model.graph.table_rows("tokens") or 0
        self.end_tokens = end_tokens(model, tokenizer)

    def need_tokenizer(self, need: str) -> Tokenizer:
        if self.tokenizer is None:
            raise no_tokenizer(need, self._name)
        return self.tokenizer

    def encode(self, prompt: Prompt | Conversation) -> list[int]:
        """Ids that the model knows, and that leave room for a reply."""
        if isinstance(prompt, Conversation):
            return self.encode_chat(prompt)[0]
        if is_chat(prompt):
            return self.encode_chat(Conversation(cast(Sequence[Message], prompt)))[0]
        if isinstance(prompt, str):
            prompt = self.need_tokenizer("a text prompt needs").encode(prompt, context=self._context)
        return self._checked(cast(Sequence[int], prompt))

    def encode_chat(self, chat: Conversation) -> tuple[list[int], ReplyFormat]:
        """The ids, and the form that the reply will have."""
        ids, form = encode_chat(self.need_tokenizer("chat messages need"), chat, self._name, self._context)
        return self._checked(ids), form

    def close(self) -> None:
        if self.tokenizer:
            self.tokenizer.close()

    def _checked(self, ids: Sequence[int]) -> list[int]:
        # Checking each id of a list that is far too long would take seconds.
        if not (isinstance(ids, list | tuple | range) and len(ids) >= self._context):
            ids = options.token_ids(ids, self._embedded)
        if len(ids) >= self._context:
            raise too_long(f"{len(ids):,}", self._context)
        return cast(list[int], ids)


def end_tokens(model: Model, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Those of the checkpoint's settings, and the tokenizer's `eos_token`."""
    ends, own = model.end_tokens, tokenizer.end_token if tokenizer else None
    if own is not None and own < model.graph.vocabulary and own not in ends:
        ends = (*ends, own)
    if len(ends) > MAX_END_TOKENS:
        raise CheckpointError(f"{model.name} has {len(ends)} end tokens; the limit is {MAX_END_TOKENS}")
    return ends


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and all(isinstance(item, Mapping) for item in prompt)


def no_tokenizer(need: str, name: str) -> RequestError:
    return RequestError(f"{need} a tokenizer, and {name} has no tokenizer.json or other vocabulary; use token ids")
