"""Reads a text that is still arriving."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]  # It yields while it waits for more text.
Sink = Callable[[str], None]

_FIRST_PLACEHOLDER = 0xD800
_SPACE = re.compile(r"\s+")
_FIELDS = {
    "{name}": re.compile(r"[A-Za-z0-9_.-]+"),
    "{id}": re.compile(r"[A-Za-z0-9]+"),
    "{key}": re.compile(r'[^<>"\n\ud800-\udfff]+'),
    "{string}": re.compile(r"[a-z]+"),
}
_PARTS = re.compile("(" + "|".join([r"\s+", *map(re.escape, _FIELDS)]) + ")")


class Placeholders:
    """Each of the control `tokens` stands in the text as a lone surrogate, which decoded text never has.

    A model that spells such a token in ordinary ones, as when it quotes a user, has therefore written only text.
    Those that are `special` have no text where they stray into the answer.
    """

    def __init__(self, tokens: Iterable[str], special: Collection[str]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self.of = {token: chr(_FIRST_PLACEHOLDER + number) for number, token in enumerate(longest_first)}
        self._shown = {ord(placeholder): token for token, placeholder in self.of.items()}
        self._hidden = {code: "" if token in special else token for code, token in self._shown.items()}
        self._known: dict[str, str] = {}

    def put_in(self, literal: str) -> str:
        if literal not in self._known:
            text = literal
            for token, placeholder in self.of.items():
                text = text.replace(token, placeholder)
            self._known[literal] = text
        return self._known[literal]

    def show(self, text: str) -> str:
        return text.translate(self._shown) if self._shown else text

    def hide(self, text: str) -> str:
        return text.translate(self._hidden) if self._hidden else text


class Scanner:
    """Its methods take literals in their usual spelling, and return text in which control tokens are spelled out."""

    def __init__(self, placeholders: Placeholders) -> None:
        self._placeholders = placeholders
        self._text, self._at = "", 0
        self._taken: list[str] = []
        self._ended = self._ran_out = False

    def feed(self, text: str, last: bool = False) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    @property
    def position(self) -> int:
        return len(self._taken)

    def since(self, position: int) -> str:
        return self._placeholders.show("".join(self._taken[position:]))

    def rewind(self, position: int) -> None:
        back = "".join(self._taken[position:])
        del self._taken[position:]
        if len(back) <= self._at:
            self._at -= len(back)
        else:
            self._text, self._at = back + self._text[self._at :], 0

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def accept(self, literal: str) -> Reading[bool]:
        """Takes `literal` if it comes next."""
        literal = self._placeholders.put_in(literal)
        while len(ahead := self._text[self._at : self._at + len(literal)]) < len(literal) and literal.startswith(ahead):
            if self._ended:
                self._ran_out = True
                return False
            yield
        if ahead == literal:
            self._take(self._at + len(literal))
        return ahead == literal

    def step(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes as many of the `characters` as have come. It is empty only if the next one is another."""
        yield from self.peek()
        found = characters.match(self._text, self._at)
        return self._placeholders.show(self._take(found.end())) if found else ""

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes all of the `characters` that come next."""
        parts = []
        while part := (yield from self.step(characters)):
            parts.append(part)
        return "".join(parts)

    def space(self) -> Reading[str]:
        return (yield from self.run(_SPACE))

    def until(self, literals: tuple[str, ...], sink: Sink, shows_special: bool = False) -> Reading[str | None]:
        """Passes text to `sink` up to the first of `literals`, which it returns but does not take. None at the end."""
        placeholders = self._placeholders
        spelled = {placeholders.put_in(literal): literal for literal in literals}
        whole, whole_or_begun = _searches(tuple(spelled))
        convert = placeholders.show if shows_special else placeholders.hide
        while True:
            found = (whole if self._ended else whole_or_begun).search(self._text, self._at)
            if text := convert(self._take(found.start() if found else len(self._text))):
                sink(text)
            if found and found[0] in spelled:
                return spelled[found[0]]
            if self._ended:
                return None
            yield

    def match(self, spelling: str) -> Reading[dict[str, str] | None]:
        """Takes all of `spelling` or nothing, and returns the values of its fields, such as `{name}`.

        A space in it stands for any amount. One at its end is optional and exact, since a value may follow.
        """
        start, values, parts = self.position, {}, _split_spelling(spelling)
        for number, part in enumerate(parts, 1):
            if part.isspace():
                yield from self.space() if number < len(parts) else self.accept(part)
            elif part in _FIELDS and (value := (yield from self.run(_FIELDS[part]))):
                values[part[1:-1]] = value
            elif part in _FIELDS or not (yield from self.accept(part)):
                self.rewind(start)
                return None
        return values

    def follows(self, spelling: str) -> Reading[bool]:
        """Takes `spelling` and the space before it, if it comes next."""
        return (yield from self.match(f" {spelling.strip()}")) is not None

    def ends_with(self, spelling: str) -> Reading[bool]:
        """As `follows`, but it is enough that the reply ends before `spelling` does."""
        self._ran_out = False
        if (yield from self.follows(spelling)):
            return True
        if self._ran_out:
            self._take(len(self._text))
        return self._ran_out

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if text:
            self._taken.append(text)
        return text


@lru_cache(maxsize=256)
def _split_spelling(spelling: str) -> tuple[str, ...]:
    """Its words, spaces and fields."""
    return tuple(filter(None, _PARTS.split(spelling)))


@lru_cache(maxsize=256)
def _searches(literals: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The second also finds the start of a literal at the end of the text. Of two in one place, the shorter counts."""
    whole = [re.escape(literal) for literal in sorted(literals, key=len)]
    starts = sorted({literal[:length] for literal in literals for length in range(1, len(literal))})
    begun = [rf"{re.escape(start)}\Z" for start in starts]
    return re.compile("|".join(whole) or "(?!)"), re.compile("|".join(whole + begun) or "(?!)")
