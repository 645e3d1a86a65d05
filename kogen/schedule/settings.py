"""Spells the settings of a region's operators for the schedule.

It walks the fields of whatever settings a node has, so a new operator or a new field is listed without a change here.
"""

from __future__ import annotations

import re
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from itertools import groupby
from typing import Any
from urllib.parse import quote

from kogen.ir.graph import Node
from kogen.ir.schedule import Routine

_UNQUOTED = "".join(sorted(set(string.punctuation) - set("%(),{|}")))


def spans(numbers: Sequence[int]) -> str:
    """`0-3,6`"""
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def layers_of(routine: Routine) -> str:
    return spans([region - 1 for region in routine.regions])


def settings_lines(twins: Iterable[Sequence[Node]], layers: Sequence[int]) -> Iterator[str]:
    """A line for each node that has settings. Each of `twins` is one node, as each of the `layers` has it."""
    numbers = []
    for nodes in twins:
        op, found = nodes[0].op, [_settings(node) for node in nodes]
        if op.literal is not None:
            numbers.append(_spell(op.literal))
        elif names := dict.fromkeys(name for own in found for name in own):
            values = (f"{name}={_by_layer([own.get(name, '-') for own in found], layers)}" for name in names)
            yield " ".join(["settings", op.name, *values])
    if numbers:
        yield f"settings constants values={','.join(numbers)}"


def _settings(node: Node) -> dict[str, str]:
    found = {name.removeprefix(f"{node.op.name}."): text for name, text in _fields(node.op)}
    for part in filter(None, (node.weight, node.message)):
        found |= ((f"{type(part).__name__.lower()}.{name}" if name in found else name, x) for name, x in _fields(part))
    return found


def _fields(settings: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Leaves out those that say `listed: False`, and those whose default is nothing and that have it."""
    if hasattr(settings, "_asdict"):  # A named tuple.
        yield from ((key, _spell(value)) for key, value in settings._asdict().items())
        return
    if not is_dataclass(settings):
        yield name, _spell(settings)
        return
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.metadata.get("listed", True) and (field.default or value != field.default):
            yield from _fields(value, f"{name}.{field.name}" if name else field.name)


def _spell(value: Any) -> str:
    """One word. Nine digits tell any two 32-bit floats apart, and hide the last bits in which machines may differ."""
    if isinstance(value, tuple):
        return ",".join(map(_spell, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.9g}"
    return "-" if value is None else quote(str(value), _UNQUOTED, errors="backslashreplace")


def _by_layer(texts: Sequence[str], layers: Sequence[int]) -> str:
    """`model.layers.{layer}.up_proj` where only numbers differ between the layers, and otherwise `2048*8|-*5`."""
    pieces = [re.split(r"([0-9]+)", text) for text in texts]
    if len({tuple(own[::2]) for own in pieces}) > 1:
        return _runs(texts)
    spelt = []
    for column in zip(*pieces, strict=True):
        if len(set(column)) == 1:
            spelt.append(column[0])
        else:
            spelt.append("{layer}" if list(column) == list(map(str, layers)) else f"{{{_runs(column)}}}")
    return "".join(spelt)


def _runs(texts: Sequence[str]) -> str:
    runs = ((text, len(list(run))) for text, run in groupby(texts))
    return "|".join(f"{text}*{count}" if count > 1 else text for text, count in runs)
