"""Encodes prompts and chats with transformers' tokenizer. It runs in a worker."""

from __future__ import annotations

import json
from typing import Any

from kogen.text import limits
from kogen.text.abilities import Abilities
from kogen.text.chats import Conversation, Rejected
from kogen.text.fitting import FittingRenderer
from kogen.text.marks import find_marks
from kogen.text.masking import MaskedChat, Masker
from kogen.text.rendering import Renderer, arguments
from kogen.text.spelling import BackendSpeller, Found, Speller

_CHUNK = 1 << 15  # Characters.
_TOKENS_PER_CUT, _SPARE_TOKENS = 8, 256  # More than cutting a text adds to its tokens: at each cut, and in all.


class Encoder:
    """Its public methods are the requests that a worker answers. `origin` is where the chat template is from."""

    def __init__(self, tokenizer: Any, origin: str) -> None:
        self._tokenizer, self._origin = tokenizer, origin
        self._sources = list(templates_of(tokenizer).values())
        self._stripping = [token for token in tokenizer.added_tokens_decoder.values() if token.lstrip or token.rstrip]
        self._guards: tuple[Masker, Speller] | None = None
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        prober = Renderer(tokenizer, origin, limits.template_seconds(0))
        self._abilities = {source: Abilities(prober, source, special) for source in self._sources}

    def encode(self, text: str, add_special_tokens: bool, context: int | None) -> list[int]:
        self._refuse_too_long(text, context)
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return ids

    def encode_chat(self, chat_json: str, template: str, context: int | None, seconds: float) -> tuple[list[int], str]:
        """The ids and their text. They are transformers', unless the users' text would become a mark.

        `template` is the name of the one that transformers chooses for this chat.
        """
        abilities = self._abilities[templates_of(self._tokenizer)[template]]
        renderer = FittingRenderer(self._tokenizer, self._origin, seconds, abilities)
        chat = renderer.with_every_instruction(Conversation(*json.loads(chat_json)))
        text, rejection = "", None
        try:
            text = self._checked(renderer.render(chat), context)
        except Rejected as error:  # It may be for a mark in the users' text, which masking hides.
            rejection = error
        masker, speller = self._guarding(Renderer(self._tokenizer, self._origin, seconds))
        masked = MaskedChat(masker, chat, "".join([chat_json, text, *self._sources]))
        if rejection and not masked.names_a_mark:
            raise rejection
        if not masked.changed:
            return self._ids_of_transformers(renderer, chat, text), text

        masked_text = renderer.render(masked.chat)
        whole_text = self._checked(masked.unmask(masked_text), context)
        own_marks = speller.find(masked_text)
        if not masked.names_a_mark and _tokens(speller.find(text)) == _tokens(own_marks):
            return self._ids_of_transformers(renderer, chat, text), text
        ids, position, previous = [], 0, None
        for mark in own_marks:
            ids += [*speller.spell(masked.unmask(masked_text[position : mark.start]), previous), mark.token]
            position, previous = mark.end, mark.token
        return ids + speller.spell(masked.unmask(masked_text[position:]), previous), whole_text

    def template_inputs(self, source: str, seconds: float) -> set[str]:
        return Renderer(self._tokenizer, self._origin, seconds).inputs(source)

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        return text

    def token_name(self, token: int) -> str | None:
        return self._tokenizer.convert_ids_to_tokens(token) if token < len(self._tokenizer) else None

    def base_vocabulary(self) -> dict[str, int]:
        added = self._tokenizer.added_tokens_decoder
        return {token: number for token, number in self._tokenizer.get_vocab().items() if number not in added}

    def _ids_of_transformers(self, renderer: FittingRenderer, chat: Conversation, text: str) -> list[int]:
        tokenizer = self._tokenizer
        # With this setting its ids do not follow from the text alone.
        if getattr(tokenizer, "sanitize_control_tokens", False) and not chat.continue_final_message:
            chat = renderer.fitted(chat)
            with limits.bounded(limits.LOADING_S, limits.LOADING_BYTES):
                return list(tokenizer.apply_chat_template(chat.messages, **arguments(chat))["input_ids"])
        return self.encode(text, False, None)

    def _guarding(self, renderer: Renderer) -> tuple[Masker, Speller]:
        if self._guards is None:
            tokenizer = self._tokenizer
            marks = find_marks(tokenizer, renderer, self._sources)
            speller = (BackendSpeller if hasattr(tokenizer, "backend_tokenizer") else Speller)(tokenizer, marks.texts)
            self._guards = Masker(marks, speller.fold, list(tokenizer.special_tokens_map.values())), speller
        return self._guards

    def _checked(self, rendered: str, context: int | None) -> str:
        self._refuse_too_long(rendered[: limits.TEMPLATE_CHARACTERS], context)
        if len(rendered) > limits.TEMPLATE_CHARACTERS:
            most = limits.TEMPLATE_CHARACTERS
            raise limits.TemplateLimit(f"the chat template wrote more than the limit of {most:,} characters")
        return rendered

    def _refuse_too_long(self, text: str, context: int | None) -> None:
        """Encoding takes 200 bytes a character, so a long text is first counted in chunks, until it cannot fit.

        Its length alone proves nothing: a token can stand for any number of characters.
        """
        if context is None or len(text) <= 2 * _CHUNK:
            return
        for token in self._stripping:  # A cut must not part a token from the spaces that it swallows.
            if token.content in text:
                parts = text.split(token.content, context + _SPARE_TOKENS)
                parts[:-1] = [part.rstrip() if token.lstrip else part for part in parts[:-1]]
                parts[1:] = [part.lstrip() if token.rstrip else part for part in parts[1:]]
                text = token.content.join(parts)
        count = 0
        for start in range(0, len(text), _CHUNK):
            count += max(0, len(self.encode(text[start : start + _CHUNK], False, None)) - _TOKENS_PER_CUT)
            if count >= context + _SPARE_TOKENS:
                raise limits.too_long(f"more than {context:,}", context)


def templates_of(tokenizer: Any) -> dict[str, str]:
    """The source of each chat template, by its name."""
    given = tokenizer.chat_template
    named = given if isinstance(given, dict) else {"default": given}
    return {name: source for name, source in named.items() if isinstance(source, str) and source}


def _tokens(marks: list[Found]) -> list[int]:
    return [mark.token for mark in marks]
