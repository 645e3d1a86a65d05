"""The bytes that one token stands for, which may be only a part of a character."""

from __future__ import annotations

import re
from collections.abc import Callable

# A byte-level vocabulary writes a printable byte as its Latin-1 character, and the others in order from U+0100.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_OTHERS)}


def bytes_of(token: int, name: str, decode: Callable[[list[int]], str]) -> bytes:
    """`name` is the token's entry in the vocabulary."""
    alone = decode([token])
    if "\N{REPLACEMENT CHARACTER}" in alone:
        if fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", name):
            return bytes.fromhex(fallback[1])
        if _BYTES.keys() >= set(name):
            return bytes(_BYTES[character] for character in name)
    if not alone and len(name) == 1 and 0x80 <= ord(name) <= 0xFF:  # A vocabulary of bytes, whose decoder drops parts.
        return name.encode("latin-1")
    return decode([token, token])[len(alone) :].encode()  # Some decoders strip the space of a text's first token.
