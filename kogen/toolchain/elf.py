"""The sections of a binary. Both vendors' are 64-bit ELF."""

from __future__ import annotations

import struct
from collections.abc import Iterator

ALLOCATED, EXECUTABLE = 2, 4  # Flags of a section.
_PROGBITS = 1


def sections(elf: bytes, flag: int) -> Iterator[bytes]:
    """The contents of those that have this flag."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    header_bytes, count = struct.unpack_from("<HH", elf, 0x3A)
    for number in range(count):
        _, kind, flags, _, offset, size = struct.unpack_from("<IIQQQQ", elf, table + number * header_bytes)
        if kind == _PROGBITS and flags & flag:
            yield elf[offset : offset + size]
