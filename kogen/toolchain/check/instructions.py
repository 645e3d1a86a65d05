"""What the rules of both vendors share: an instruction of a listing, and a way to name some in a message."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Instruction:
    offset: int
    opcode: str
    operands: str
    lines: tuple[int, ...] = ()  # Of the source, from the innermost inlined function outwards. NVIDIA only.
    guard: str = ""  # The predicate under which it runs. NVIDIA only.

    def __str__(self) -> str:
        text = f"{self.opcode} {self.operands}".rstrip()
        return f"`{text}` at {self.offset:#x}" + (f" (source line {self.lines[0]})" if self.lines else "")


def forbid(found: Sequence[Instruction], what: str, way_out: str) -> Iterator[str]:
    if found:
        yield f"{what}: {len(found)} found and none is allowed, the first being {found[0]}; {way_out}"


def count_fences(found: Sequence[Instruction], wanted: int, what: str) -> Iterator[str]:
    """A compiler may copy the code around a fence, but none may be missing and the layers have none."""
    if not wanted:
        yield from forbid(found, what, "let the data carry its own tag, with relaxed accesses")
    elif not wanted <= len(found) <= 2 * wanted:
        yield f"it has {len(found)} {what}, but sharing the KV cache takes {wanted}; fence once before and after a vote"
