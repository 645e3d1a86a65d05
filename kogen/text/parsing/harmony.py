"""Reads a reply in the harmony format: messages, each with a header that names its channel and any recipient."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kogen.text.formats import ReplyFormat
from kogen.text.parsing.objects import read_object
from kogen.text.parsing.output import Call, Malformed, Output
from kogen.text.parsing.scanner import Reading, Scanner

_START, _CHANNEL, _CONSTRAIN, MESSAGE, _END = MARKS = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
_WORD = re.compile(r"[\w.=/-]+")
_MOST_PARTS = 10  # Of a header.


@dataclass
class _Header:
    channel: str = "final"
    recipient: str = ""
    whole: bool = False


def read_harmony(scan: Scanner, output: Output, form: ReplyFormat) -> Reading[None]:
    """The channel `analysis` is reasoning. The answer is `final`, and any `commentary` that is no call."""
    if form.start != "undecided":
        yield from _body(scan, output, form.start == "reasoning")
    while (yield from scan.peek()):
        start = scan.position
        output.before_answer = True
        header = yield from _header(scan)
        output.before_answer = False
        if header.recipient and form.calls:
            yield from _call(scan, output, header, start)
            continue
        reasons = header.channel == "analysis"
        if header.whole and output.has_text and not reasons:
            output.text("\n\n")
        yield from _body(scan, output, reasons)


def _header(scan: Scanner) -> Reading[_Header]:
    """If no `<|message|>` ends it, whatever is not clearly a part of it is left for the body."""
    header, certain = _Header(), scan.position
    for _ in range(_MOST_PARTS):
        yield from scan.space()
        if (yield from scan.accept(MESSAGE)):
            header.whole = True
            return header
        if (yield from scan.accept(_CHANNEL)):
            header.channel = yield from scan.run(_WORD)
        elif (yield from scan.accept(_START)) or (yield from scan.accept(_CONSTRAIN)):
            yield from scan.run(_WORD)
        elif not (word := (yield from scan.run(_WORD))):
            break
        elif word.startswith("to="):
            header.recipient = word.removeprefix("to=")
        else:
            continue
        certain = scan.position
    scan.rewind(certain)
    return header


def _call(scan: Scanner, output: Output, header: _Header, start: int) -> Reading[None]:
    call = Call(output)
    try:
        if not header.whole:
            raise Malformed
        call.set_name(header.recipient.removeprefix("functions."))
        yield from read_object(scan, call.add)
        if not (yield from scan.ends_with(_END)):
            raise Malformed
        call.complete()
    except Malformed:
        call.abandon()
        output.text(scan.since(start))
        yield from _body(scan, output, reasons=False)


def _body(scan: Scanner, output: Output, reasons: bool) -> Reading[None]:
    output.in_reasoning = reasons
    if (yield from scan.until((_END, _START, _CHANNEL), output.reasoning if reasons else output.text)):
        yield from scan.accept(_END)
        output.end_reasoning()
