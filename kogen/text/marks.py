"""Finds a tokenizer's marks: the tokens that give a chat its structure, and that a user's text must not become."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kogen.errors import RequestError
from kogen.text.chats import Conversation
from kogen.text.formats import HERMES, TOOL_RESPONSE
from kogen.text.rendering import Renderer

_TAG = re.compile(r"<[^\s<>]*[^\W\d_][^\s<>]*>|<<[^\s<>]+>>|\[[^\s\[\]]*[^\W\d_][^\s\[\]]*\]")
_OTHER_ROLES = ("developer", "tool", "ipython", "observation", "function")
_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": "0"} for role in ("system", "user", "assistant"))
_TURNS = [_USER, _ASSISTANT, _USER]
_REPLY, _FOLLOWING = "7310598246", "6428950137"  # Contents that no template has of its own.
# What `fitting` writes for a template that knows no tools.
_ADDED_TAGS = (HERMES.heads[0], HERMES.tail, TOOL_RESPONSE.opening, TOOL_RESPONSE.closing)
_SAMPLE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Marks:
    """`texts` has the text of each mark by its id. `literals` is the templates' own text.

    `of_turns` has the marks that end a reply or open another role's turn. A reply may have others, as `<think>`.
    """

    texts: dict[int, str]
    of_turns: frozenset[str]
    literals: frozenset[str]


def find_marks(tokenizer: Any, renderer: Renderer, sources: Iterable[str]) -> Marks:
    """Every special token is a mark, as is any other added token that a template names or writes.

    A token of the base vocabulary is one if a template has it and it looks like a tag, such as `[INST]`.
    """
    literals = frozenset(literal for source in sources for literal in renderer.literals(source))
    # A template may assemble a mark, as in '<|' + role + '|>', so its source does not show them all.
    plain = _written(renderer, Conversation([_SYSTEM, *_TURNS])) or _written(renderer, Conversation(_TURNS))
    own = "\0".join([plain, *(_written(renderer, chat) for chat in _rarer_chats()), *literals, *_ADDED_TAGS])
    special = set(tokenizer.all_special_ids)
    texts: dict[int, str] = {}
    unclaimed = own
    # The longest go first, so that no token counts for being a part of another.
    for number, token in sorted(tokenizer.added_tokens_decoder.items(), key=lambda item: -len(item[1].content)):
        text = token.content.strip()
        if text and (token.special or number in special or (text in unclaimed and _gives_structure(text, plain))):
            texts[number] = text
            unclaimed = unclaimed.replace(text, "\0")
    for tag in set(_TAG.findall(own)):
        for spelling in (tag, f"▁{tag}", f"Ġ{tag}"):
            number = tokenizer.convert_tokens_to_ids(spelling)
            if number is not None and number != tokenizer.unk_token_id:
                texts.setdefault(number, tag)
    between = "\0".join([*_between_turns(renderer), tokenizer.eos_token or ""])
    of_turns = frozenset(any_of(texts.values()).findall(between))
    return Marks(texts, of_turns, literals)


def any_of(marks: Iterable[str]) -> re.Pattern[str]:
    """It matches the longest of `marks`, as its only group."""
    longest_first = sorted(set(marks), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _between_turns(renderer: Renderer) -> Iterator[str]:
    """What the template writes before a first system message, and between a reply and each role's next message."""
    reply, following = {**_ASSISTANT, "content": _REPLY}, {**_USER, "content": _FOLLOWING}
    before, found, _ = _written(renderer, Conversation([{**following, "role": "system"}, _USER])).partition(_FOLLOWING)
    if found:
        yield before
    for role in ("user", "system", *_OTHER_ROLES):
        written = _written(renderer, Conversation([_USER, reply, {**following, "role": role}]))
        between, found, _ = written.partition(_REPLY)[2].partition(_FOLLOWING)
        if found:
            yield between


def _gives_structure(text: str, plain: str) -> bool:
    """False for a word, number or sign that a template has only as prose or JSON. `plain` is a rendered plain chat."""
    has_letter = any(character.isalpha() for character in text)
    if has_letter and not text.replace(" ", "").isalnum():
        return True
    if text.isdigit() or (len(text) == 1 and text.isascii()):
        return False
    plain = re.sub("system|user|assistant", "\0", plain)
    if not has_letter or text.isupper():
        return text in plain
    return any(text in run and " " not in run.strip() for run in re.findall(r"[\w ]+", plain))


def _written(renderer: Renderer, chat: Conversation) -> str:
    try:
        return renderer.render(chat)[:_SAMPLE_CHARACTERS]
    except RequestError:
        return ""


def _rarer_chats() -> Iterator[Conversation]:
    for role in _OTHER_ROLES:
        yield Conversation([_USER, {**_USER, "role": role}])
    parameters = {"type": "object", "properties": {"0": {"type": "string", "description": "0"}}, "required": ["0"]}
    tool = {"type": "function", "function": {"name": "0", "description": "0", "parameters": parameters}}
    call = {"id": "000000000", "type": "function", "function": {"name": "0", "arguments": {"0": "0"}}}
    calling = {**_ASSISTANT, "content": "", "reasoning_content": "0", "tool_calls": [call]}
    result = {**_USER, "role": "tool", "name": "0", "tool_call_id": call["id"]}
    yield Conversation([_USER, calling, result], [tool])
    yield Conversation([_USER], variables={"documents": [{"title": "0", "text": "0"}], "enable_thinking": True})
