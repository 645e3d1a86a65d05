"""Turns files and pipes into text, as people save it: UTF-8, or UTF-16 with a byte-order mark."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from kogen.errors import KogenError

MAX_BYTES = 8 << 20
MAX_TABLE_BYTES = 64 << 20  # Of files that list every token or tensor.
_NOT_TEXT = "not UTF-8 text; save it as UTF-8"


def spell_bytes(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def read_text(path: Path, error: type[KogenError], most: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), error, most)
    except OSError as cause:
        raise error(f"{path}: cannot read it: {cause.strerror}") from None


def read_stream(stream: BinaryIO, origin: str, error: type[KogenError], most: int = MAX_BYTES) -> str:
    """Every line ending becomes LF."""
    data = stream.read(most + 1)
    if len(data) > most:
        raise error(f"{origin}: larger than the limit of {spell_bytes(most)}")
    check_not_pointer(origin, data, error)
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as cause:
        text = cause.object[: cause.start].decode(_encoding(data), "replace") + "\0"
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:  # Also UTF-32, and UTF-16 without its mark.
        line = text.count("\n", 0, text.index("\0")) + 1
        raise error(f"{origin}:{line}: {_NOT_TEXT}")
    return text


def read_lines(stream: Any, origin: str, error: type[KogenError]) -> Iterator[str]:
    """Each line of a binary stream, as soon as it has arrived."""
    buffered = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    text = io.TextIOWrapper(buffered, _encoding(buffered.peek(2)), errors="surrogateescape")
    try:
        while line := text.readline(MAX_BYTES + 1):
            if len(line.encode()) > MAX_BYTES:
                raise error(f"{origin}: a line is longer than the limit of {spell_bytes(MAX_BYTES)}")
            if "\0" in line:
                raise error(f"{origin}: {_NOT_TEXT}")
            yield line
    except UnicodeError:
        raise error(f"{origin}: {_NOT_TEXT}") from None


def check_not_pointer(origin: str | Path, start: bytes, error: type[KogenError]) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise error(f"{origin}: this is a Git LFS pointer, not the file; run `git lfs pull` in that folder")


def _encoding(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
