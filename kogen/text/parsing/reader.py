"""Turns the tokens of a reply into deltas."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from kogen.text.deltas import Delta
from kogen.text.formats import ReplyFormat
from kogen.text.parsing import harmony
from kogen.text.parsing.output import Output
from kogen.text.parsing.scanner import Placeholders, Reading, Scanner
from kogen.text.parsing.tagged import read_tagged
from kogen.text.streaming import Decode, Detokenizer, StopFilter
from kogen.text.tokenizer import Tokenizer


class TextReader:
    """Reads the text of a reply, in which those of the `control` tokens that its `form` uses stand as `placeholders`.

    Without a `form` all is answer. A stop string fires only in the answer, unless it has one of the form's tags.
    """

    def __init__(
        self,
        form: ReplyFormat | None,
        stops: Sequence[str] = (),
        control: Collection[str] = (),
        special: Collection[str] = (),
    ) -> None:
        tags = _tags(form) if form else []
        spelled = "\0".join(tags)
        self.placeholders = placeholders = Placeholders((token for token in control if token in spelled), special)
        anywhere = [stop for stop in stops if _has_tag(stop, tags, placeholders)]
        ends = form.calls.ends if form and form.calls else ()
        self._stops = {placeholders.put_in(stop): stop for stop in anywhere}
        self._cut = StopFilter([*self._stops, *map(placeholders.put_in, ends)]) if anywhere or ends else None
        self.output = Output(form or ReplyFormat(), [stop for stop in stops if stop not in anywhere])
        self._scan = Scanner(placeholders)
        self._parser = self._parse(form)

    @property
    def stopped(self) -> bool:
        return self.output.stopped or bool(self._cut and self._cut.stopped)

    @property
    def stop_string(self) -> str | None:
        if self.output.stopped or not self._cut:
            return self.output.stops.matched
        return self._stops.get(self._cut.matched or "")

    def push(self, text: str, last: bool = False) -> tuple[Delta, ...]:
        """It takes no more after the `last` text, or once it has `stopped`."""
        if self._cut:
            text = self._cut.push(text, self.output.may_stop) + (self._cut.release() if last else "")
            last |= self._cut.stopped
        self._scan.feed(text, last)
        next(self._parser, None)
        return self.output.take()

    def _parse(self, form: ReplyFormat | None) -> Reading[None]:
        scan, output = self._scan, self.output
        if form is None:
            yield from scan.until((), output.text)
        elif form.harmony:
            yield from harmony.read_harmony(scan, output, form)
        else:
            reopens = self.placeholders.hide(self.placeholders.put_in(form.reasoning.opening)) != form.reasoning.opening
            yield from read_tagged(scan, output, form, reopens)
        output.finish()


class ReplyReader:
    """Reads the tokens of a reply to `prompt`. A chat's reply, which has a `form`, is a text of its own.

    Special tokens have no text, unless they occur in `stops` or in a call. Some decoders strip the first space of a
    text, unless the reply must be `exact`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt: Sequence[int],
        form: ReplyFormat | None,
        stops: Sequence[str],
        exact: bool = False,
    ) -> None:
        control: Mapping[str, int] = tokenizer.control if tokenizer and form else {}
        decode: Decode = tokenizer.decoder_showing(stops) if tokenizer else lambda tokens: ""
        self._decoder = Detokenizer(decode, prompt if form is None or form.continues or exact else ())
        self._text = TextReader(form, stops, control, tokenizer.special if tokenizer else ())
        self._marks = {control[token]: placeholder for token, placeholder in self._text.placeholders.of.items()}
        self._header_end = control.get(harmony.MESSAGE, -1)
        # Whether the latest token was reasoning, or a tag or space that sets the answer apart.
        self.in_reasoning = False

    @property
    def stopped(self) -> bool:
        """Whether the reply ends here, for a stop string or a call."""
        return self._text.stopped

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    def push(self, token: int | None, last: bool = False, may_stop: bool = True) -> tuple[Delta, ...]:
        """`token` is None for an end token. Stop strings fire only if it `may_stop`."""
        text = "" if token is None else self._marks.get(token) or self._decoder.push(token)
        output = self._text.output
        ends_header = output.before_answer and token == self._header_end
        before, output.may_stop = output.in_reasoning or ends_header, may_stop
        deltas = self._text.push(text + self._decoder.rest() if last else text, last)
        self.in_reasoning = before or output.in_reasoning or (output.before_answer and bool(text))
        return deltas


def _tags(form: ReplyFormat) -> list[str]:
    """All that the form spells."""
    tags = [form.reasoning.opening, form.reasoning.closing, *(harmony.MARKS if form.harmony else ())]
    if calls := form.calls:
        tags += [calls.opening, *calls.heads, calls.tail, calls.closing, calls.quote, *calls.json_after, *calls.ends]
        tags += [calls.parameters.head, calls.parameters.tail] if calls.parameters else []
    return tags


def _has_tag(stop: str, tags: Sequence[str], placeholders: Placeholders) -> bool:
    word = stop.strip()
    is_tag = len(word) > 2 and word[0] + word[-1] in ("<>", "[]") and any(word in tag for tag in tags)
    return is_tag or placeholders.put_in(stop) != stop
