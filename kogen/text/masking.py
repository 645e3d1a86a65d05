"""Masks the characters by which a user's text could become a mark.

The first and the last character of every mark are swapped for placeholders wherever the text has them. Whatever a
template then joins, trims or cuts, a mark in its output is its own. The swap is undone before the text is encoded.
"""

from __future__ import annotations

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from kogen.errors import RequestError
from kogen.text.chats import INSTRUCTING_ROLES, REASONING_KEYS, Conversation
from kogen.text.marks import Marks, any_of

Fold = Callable[[str], str]
Change = Callable[[str, bool], str]  # It takes a string, and whether that is a key, a role or a type.
_NAME = re.compile(r"[a-z_]*")
_UNMASKABLE = re.compile(r'[\s"\\\x00-\x1f]')  # Templates trim these or escape them, and would not a placeholder.
_APART = ("id", "name", "tool_calls", *REASONING_KEYS)
_ESCAPE = re.compile(r"\\u[0-9a-f]{4}")


class Masker:
    """`fold` maps text to the form in which the tokenizer compares it."""

    def __init__(self, marks: Marks, fold: Fold, special: list[str]) -> None:
        texts = set(marks.texts.values())
        self.fold = fold
        self.ends: set[str] = set()
        for text in texts:
            core = _UNMASKABLE.sub("", text) or text
            self.ends.update(core[0], core[-1], fold(core[0]), fold(core[-1]))
        own = "\0".join([*marks.literals, *special])
        self.named = [text for text in texts if text in own]  # A template may look for these in a message.
        # A template that writes '<' + name + '>' supplies both ends itself, so that the name must be masked.
        endings = {literal.rstrip()[-count:] for literal in marks.literals for count in range(1, 33)}
        opened = (text for text in texts if any(text[:count] in endings for count in range(1, len(text))))
        self.middles = "\0".join(fold(text[1:-1]) for text in opened)
        self.of_turns, self._folded_of_turns = marks.of_turns, any_of(map(fold, marks.of_turns))
        self.any_mark = any_of(texts)

    def has_turn_mark(self, reply: str) -> bool:
        """As it is, or once a template has removed the reply's other marks."""
        without_marks = self.any_mark.sub("", reply)
        return any(self._folded_of_turns.search(self.fold(text)) for text in {reply, without_marks})


class MaskedChat:
    """`chat` is the masked one. `names_a_mark` says that the users' text had a whole mark that the template knows."""

    def __init__(self, masker: Masker, chat: Conversation, all_text: str) -> None:
        """No placeholder occurs in `all_text`."""
        self._masker, self._all_text = masker, all_text
        self._placeholders: dict[str, str] = {}
        self._ends: dict[str, bool] = {}
        self.names_a_mark = False
        self.chat = _change_users_text(chat, self._mask, self._mask_reply)

    @property
    def changed(self) -> bool:
        return bool(self._placeholders)

    def unmask(self, text: str) -> str:
        for character, placeholder in self._placeholders.items():
            text = text.replace(placeholder, character).replace(_escaped(placeholder), _escaped(character))
        return text

    def _mask(self, text: str, structural: bool) -> str:
        masker = self._masker
        named = any(mark in text for mark in masker.named)
        self.names_a_mark |= named
        if structural and not named and _NAME.fullmatch(text):
            return text
        core = text.strip()
        if 0 < len(core) <= len(masker.middles) and masker.fold(core) in masker.middles:
            masked = {character for character in core if not _UNMASKABLE.match(character)}
        else:
            masked = set(filter(self._is_end, set(text)))
        for character in sorted(masked):
            if character not in self._placeholders:
                self._placeholders[character] = next(self._unused)
            text = text.replace(character, self._placeholders[character])
        return text

    def _mask_reply(self, text: str, structural: bool) -> str:
        """A model can be made to spell a mark in plain tokens, which must start no turn when the reply comes back."""
        masker = self._masker
        if not masker.has_turn_mark(text):
            return text
        parts = masker.any_mark.split(text)  # Every second one is a mark.
        return "".join(
            part if place % 2 and part not in masker.of_turns else self._mask(part, False)
            for place, part in enumerate(parts)
        )

    def _is_end(self, character: str) -> bool:
        if character not in self._ends:
            self._ends[character] = not self._masker.ends.isdisjoint(character + self._masker.fold(character))
        return self._ends[character]

    @cached_property
    def _unused(self) -> Iterator[str]:
        """Symbols that no filter of Jinja changes, but for `tojson`, which may escape them."""
        taken, escapes = set(self._all_text), set(_ESCAPE.findall(self._all_text))
        for categories in (("So",), ("Lo", "Co")):
            for character in map(chr, range(0x2500, sys.maxunicode)):
                if (
                    unicodedata.category(character) in categories
                    and character not in taken
                    and _escaped(character)[-6:] not in escapes
                    and self._masker.fold(character) == character
                    and not self._is_end(character)
                ):
                    yield character
        raise RequestError("the chat has too many different characters to keep its text apart from the template's")


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]


def _change_users_text(chat: Conversation, change: Change, change_reply: Change) -> Conversation:
    """`change_reply` is for a reply's content, and `change` for the rest, except instructions and settings.

    The template writes the marks around reasoning and calls, so any inside them is only quoted.
    """
    messages = []
    for message in chat.messages:
        if message["role"] == "assistant":
            apart = {key: _change_all(message[key], change) for key in _APART if key in message}
            rest = {key: value for key, value in message.items() if key not in apart}
            messages.append({**message, **_change_all(rest, change_reply), **apart})
        elif message["role"] in INSTRUCTING_ROLES:
            messages.append(_change_labels(message, change))
        else:
            messages.append(_change_all(message, change))
    variables = dict(chat.variables)
    if "documents" in variables:
        variables["documents"] = _change_all(variables["documents"], change)
    return replace(chat, messages=messages, tools=_change_all(chat.tools, change), variables=variables)


def _change_all(value: Any, change: Change, structural: bool = False) -> Any:
    if isinstance(value, str):
        return change(value, structural)
    if isinstance(value, list):
        return [_change_all(item, change, structural) for item in value]
    if isinstance(value, dict):
        return {
            change(key, True): _change_all(item, change, key in ("role", "type", "required"))
            for key, item in value.items()
        }
    return value


def _change_labels(value: Any, change: Change) -> Any:
    """The ids and names in a message and its tool calls. Templates match them with those of the tools' results."""
    if isinstance(value, list):
        return [_change_labels(item, change) for item in value]
    if not isinstance(value, dict):
        return value
    changed = dict(value)
    for key, item in value.items():
        if key in ("id", "name"):
            changed[key] = _change_all(item, change)
        elif key in ("tool_calls", "function"):
            changed[key] = _change_labels(item, change)
    return changed
