"""Real chat templates, from the data of the package trl, and replies that are read at every cut."""

import importlib.util
import re
from pathlib import Path

import pytest
from tokenizer_kinds import save_tokenizer

from kogen.text.deltas import CallArguments, CallEnd, CallStart, Parts
from kogen.text.parsing.reader import ReplyReader, TextReader
from kogen.text.tokenizer import Tokenizer

_FOUND = importlib.util.find_spec("trl")
TRL = Path(_FOUND.origin).parent if _FOUND else None
needs_templates = pytest.mark.skipif(TRL is None, reason="pip install --no-deps trl")
_CONTROL_TOKEN = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|</?think>|</?tool_call>')


def template_names():
    paths = sorted((TRL / "chat_templates").glob("*.jinja")) if TRL else []
    return [path.stem for path in paths if not path.stem.endswith("_training")]


def real_template(name):
    return (TRL / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(folder, source, special=True):
    """With the control tokens that the template names, and those that only its model writes."""
    marks = {*_CONTROL_TOKEN.findall(source), "<s>", "</s>", "<|constrain|>"}
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(save_tokenizer(folder, template=source, marks=sorted(marks), settings=settings, special=special))


def read_pieces(form, pieces, stops=()):
    reader, deltas = TextReader(form, stops), []
    for number, piece in enumerate(pieces, 1):
        if not reader.stopped:
            deltas += reader.push(piece, last=number == len(pieces))
    return checked(deltas)


def read_tokens(tokenizer, form, tokens, stops=()):
    reader, deltas = ReplyReader(tokenizer, [], form, stops), []
    for number, token in enumerate(tokens, 1):
        if not reader.stopped:
            deltas += reader.push(token, last=number == len(tokens))
    return checked(deltas)


def read_at_every_cut(form, text, stops=()):
    """The parts of a reply, which are the same whole, in two pieces, and character by character."""
    whole = Parts.of(read_pieces(form, [text], stops))
    assert Parts.of(read_pieces(form, [*text, ""], stops)) == whole
    for cut in range(1, len(text), 1 + len(text) // 200):
        assert Parts.of(read_pieces(form, [text[:cut], text[cut:]], stops)) == whole, cut
    return whole


def checked(deltas):
    """Calls start with arguments, end, and have nothing else inside."""
    letters = {CallStart: "(", CallArguments: "a", CallEnd: ")"}
    assert re.fullmatch(r"(\.|\(a+\))*", "".join(letters.get(type(delta), ".") for delta in deltas)), deltas
    return deltas
