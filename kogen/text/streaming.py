"""Turns a stream of tokens into a stream of text that never has to be taken back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]
_LOOK_BACK = 8  # Tokens: two characters, if each byte is one.
_LONGEST_WAIT = 32  # Tokens. It bounds the window, which keeps the time linear.
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """The pieces join to what decoding all the tokens at once gives.

    A token's text can depend on the one before it, and a character can span tokens. So new tokens are decoded behind
    the last ones that gave text, and text that ends in half a character waits.

    Text that goes on from the tokens `before` keeps its first space, which some decoders strip.
    """

    def __init__(self, decode: Decode, before: Sequence[int] = ()) -> None:
        self._decode = decode
        endings = (list(before[-count:]) for count in range(1, min(len(before), _LOOK_BACK) + 1))
        whole = (end for end in endings if (text := decode(end)) and _REPLACEMENT not in text)
        self._window = next(whole, list[int]())
        self._shown = len(self._window)  # Tokens of the window whose text is out.
        self._text = decode(self._window)
        self._sent = len(self._text)  # Characters of the window's text that are out.

    def push(self, token: int) -> str:
        before, text = self._text, self._decode([*self._window, token])
        if text == before and not self._decode([token, token]):  # It has no text, as a special token has none.
            return ""
        self._window.append(token)
        self._text = text
        new = self.rest()
        # Decoders that give a U+FFFD for each byte of half a character give fewer once it is whole.
        if new and (not new.endswith(_REPLACEMENT) or len(text) < len(before)):
            self._keep(self._window[self._shown :], held=0)
            self._shown = len(self._window)
            return new
        if len(self._window) > _LONGEST_WAIT:  # Only the last character can still change.
            self._keep(self._window[-_LOOK_BACK:], held=len(new[-1:]))
            self._shown = 0
            return new[:-1]
        return ""

    def rest(self) -> str:
        return self._text[self._sent :]

    def _keep(self, window: list[int], held: int) -> None:
        self._window, self._text = window, self._decode(window)
        self._sent = len(self._text) - held


class StopFilter:
    """Passes text up to the stop string that ends first, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.matched: str | None = None

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Unless it `may_stop`, a stop string that ends in `text` passes as any other text."""
        if not self._stops:
            return text
        known, text, self.held = len(self.held), self.held + text, ""
        places = ((text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops)
        if may_stop and (found := [(place + len(stop), place, stop) for place, stop in places if place >= 0]):
            _, place, self.matched = min(found)
            return text[:place]
        starts = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops))
        safe = next(starts, len(text))
        self.held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """What it holds, when no stop string can follow from it."""
        held, self.held = self.held, ""
        return held
