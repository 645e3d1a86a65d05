"""Collects the rules of a grammar.

llguidance's lexer is greedy and never goes back. Free text would therefore swallow any literal that is to end it, so
the two are written as one terminal. Only a control token ends free text by itself.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from kogen.text.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(literals: Sequence[str], text: str = ANY_TEXT) -> str:
    """A terminal's expression for `text` that has none of the `literals`."""
    return f"({text} & ~({ANY_TEXT} {either(map(quoted, literals))} {ANY_TEXT}))" if literals else text


class Rules:
    """`tokens` has the id of each control token. `json_rule` gives the expression for JSON of a schema."""

    def __init__(self, tokens: Mapping[str, int], json_rule: Callable[[Schema], str]) -> None:
        self._tokens, self._json_rule = tokens, json_rule
        self._token = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        lines = (f"{name}{'[lazy]' if kind == 'lazy' else ''}: {body}" for (kind, body), name in self._names.items())
        return "\n".join([f"start: {start}", *lines])

    def rule(self, body: str) -> str:
        return self._names.setdefault(("rule", body), f"rule_{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("terminal", body), f"TERMINAL_{len(self._names)}")

    def lazy(self, body: str) -> str:
        """A terminal that ends at its first match."""
        return self._names.setdefault(("lazy", self.terminal(body)), f"rule_{len(self._names)}")

    def json(self, schema: Schema) -> str:
        return self.rule(self._json_rule(schema))

    def is_plain(self, literal: str) -> bool:
        """Whether it has no control token."""
        return not self._token.search(literal)

    def literal(self, text: str, as_json: bool = False) -> str:
        """`as_json` cuts it where the lexer cuts JSON, so that JSON which starts in the same way stays possible."""
        parts = []
        for number, part in enumerate(self._token.split(text)):
            if number % 2:
                parts.append(f"<[{self._tokens[part]}]>")
            elif part:
                parts += map(quoted, _JSON_LEXEME.findall(part) if as_json else [part])
        return " ".join(parts)

    def text_then(self, end: str, text: str = ANY_TEXT) -> str:
        """`text`, and then the literal `end`, which it does not contain."""
        plain = self._token.split(end, maxsplit=1)[0]
        if plain == end:  # llguidance fails if a control token follows a greedy one.
            return self.lazy(f"{without([end], text)} {quoted(end)}")
        before = self.terminal(f"{text} {quoted(plain)}" if plain else text)
        return f"{before} {self.literal(end.removeprefix(plain))}"
