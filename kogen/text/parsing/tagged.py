"""Reads a reply that is text, with tags around its reasoning and its calls."""

from __future__ import annotations

from kogen.text.formats import ReplyFormat, Tags
from kogen.text.parsing.calls import CallParser
from kogen.text.parsing.output import Output
from kogen.text.parsing.scanner import Reading, Scanner


def read_tagged(scan: Scanner, output: Output, form: ReplyFormat, reopens: bool) -> Reading[None]:
    """An answer may speak of the tag, so reasoning opens only at the start, unless a special token `reopens` it."""
    tags = form.reasoning
    calls = CallParser(scan, output, form.calls, form.tools) if form.calls else None
    if form.start == "reasoning":
        output.in_reasoning = True
        yield from scan.follows(tags.opening)  # A model may repeat it.
        yield from _reasoning(scan, output, tags)
    elif form.start == "undecided":
        if (yield from scan.follows(tags.opening)):
            yield from _reasoning(scan, output, tags)
        elif (yield from scan.follows(tags.closing)):
            yield from _skip_to_answer(scan, output)
    elif not form.continues and (yield from scan.accept(tags.opening)):
        yield from _reasoning(scan, output, tags)
    if calls and form.calls and form.calls.bare and not form.continues:
        yield from calls.read("")

    triggers = (*(form.calls.triggers if form.calls else ()), *([tags.opening] if reopens else ()))
    while trigger := (yield from scan.until(triggers, output.text, shows_special=bool(calls and calls.failed))):
        if calls and trigger != tags.opening:
            yield from calls.read(trigger)
        else:
            yield from scan.accept(trigger)
            yield from _reasoning(scan, output, tags)


def _reasoning(scan: Scanner, output: Output, tags: Tags) -> Reading[None]:
    """A call that the model only thinks about is reasoning too."""
    output.in_reasoning = True
    if (yield from scan.until((tags.closing,), output.reasoning, shows_special=True)):
        yield from scan.accept(tags.closing)
        output.end_reasoning()
        if not output.has_text:
            yield from _skip_to_answer(scan, output)


def _skip_to_answer(scan: Scanner, output: Output) -> Reading[None]:
    """The indentation of the first line stays."""
    output.before_answer = True
    _, newline, indentation = (yield from scan.space()).rpartition("\n")
    output.before_answer = False
    if newline and indentation:
        output.text(indentation)
