"""Tells what a loop multiplies, by following its loads from shared memory to its products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kogen.target.isa import REGISTER_BYTES, WIDEST_LOAD_BYTES
from kogen.toolchain.check.instructions import Instruction
from kogen.toolchain.loops.steps import Reader


class Weights(NamedTuple):
    """A lane takes `lane_bytes` in a turn, without scales, and makes a weight of about each `bits` of them."""

    lane_bytes: int
    bits: float
    integers: bool
    operand_loads: frozenset[int]  # The offsets of the loads of what they are multiplied by.


class _Word(NamedTuple):
    load: int  # Its offset.
    register: str
    wide: bool  # Codes come in the widest loads, and their scales do not.


class _Origin(NamedTuple):
    words: frozenset[_Word] = frozenset()
    decoded: bool = False  # It is no mere copy of what they brought.


def _joined(origins: Sequence[_Origin], decodes: bool = False) -> _Origin:
    words = frozenset(word for origin in origins for word in origin.words if word.wide or not decodes)
    return _Origin(words, bool(words) and (decodes or any(origin.decoded for origin in origins)))


def weights_of(turn: Sequence[Instruction], reader: Reader) -> Weights | None:
    """They are the side of the products that is decoded. Otherwise a matrix instruction's tokens share the weights,
    which so load less, while rows of weights share the operand of a product of integers."""
    flows = [(one, reader.role(one), reader.flow(one)) for one in turn]
    held: dict[str, tuple[int, _Origin]] = {}  # Where each register was last written, and with what.
    for _ in range(2):  # A turn may multiply what the one before has loaded.
        sides: tuple[dict[tuple[int, str], tuple[_Origin, int]], ...] = ({}, {})
        for one, role, flow in flows:
            if role == "product":
                for side, operand in zip(sides, flow.reads, strict=False):
                    for name in operand:
                        offset, origin = held.get(name, (0, _Origin()))
                        side[offset, name] = origin, reader.element_bits(one)
            if role == "load":
                wide = len(flow.writes) * REGISTER_BYTES == WIDEST_LOAD_BYTES
                for name in flow.writes:
                    held[name] = one.offset, _Origin(frozenset([_Word(one.offset, name, wide)]))
                continue
            read = [] if role == "product" else [name for operand in flow.reads for name in operand]
            origin = _joined([held[name][1] for name in read if name in held], decodes=role != "move")
            held.update(dict.fromkeys(flow.writes, (one.offset, origin)))
    origins = [_joined([origin for origin, _ in side.values()]) for side in sides]
    integers = any(role == "product" and reader.is_integer(one) for one, role, _ in flows)
    sizes = [len(origin.words) * REGISTER_BYTES for origin in origins]
    own = min(range(2), key=lambda n: (not sizes[n], not origins[n].decoded, -sizes[n] if integers else sizes[n]))
    if not sizes[own]:
        return None
    elements = sum(8 * REGISTER_BYTES // bits for origin, bits in sides[own].values() if origin.words)
    operand_loads = frozenset(word.load for word in origins[1 - own].words)
    return Weights(sizes[own], 8 * sizes[own] / elements, integers, operand_loads)
