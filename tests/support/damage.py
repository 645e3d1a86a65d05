"""Hypothesis strategies that change a sound file in a few places."""

import copy
import re

from hypothesis import strategies as st

_NUMBERS = [0, 1, 2, 3, 7, 8, 33, 64, 1000, -1, 1 << 16, 1 << 24, 1 << 31, 1 << 64, 10**39]
_FRACTIONS = [0.5, 4.0, 1e-300, 5e-324, 1e38, 1e308, float("nan"), float("inf")]
_WORDS = ["", " ", "8", "..", "/", "~nobody", "a\0", "\ud800", "\x1b[2J", "é²", "re:(", "yarn", "fp8", "x" * 300]
_SYNTAX = [
    *"{}[],:\"'#&*!|>-=?%\t\r\n\\\0\xa0\ufeff",
    *("&a ", "*a", "<<: ", "---\n", "!!bool ", "!!int ", "!!set ", "!!timestamp ", "!!binary ", "!!float ", '"\\U7'),
    *("2024-02-30", "0x", "1:2:3", "1e999", "9" * 50, "NaN", "{{", "{% ", "\\ud800", "[" * 40),
]
_numbers = st.sampled_from(_NUMBERS) | st.sampled_from(_FRACTIONS)
_scalars = _numbers | st.sampled_from(_WORDS) | st.sampled_from([None, True, False])
_values = _scalars | st.lists(_scalars, max_size=3) | st.dictionaries(st.sampled_from(_WORDS), _scalars, max_size=2)


def _places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from _places(data[key])


@st.composite
def damaged_data(draw, sound):
    """Values are replaced, dropped or renamed. Most stay numbers, so that the damage passes the first checks."""
    data = copy.deepcopy(sound)
    for _ in range(draw(st.sampled_from([1, 1, 2, 3]))):
        if places := list(_places(data)):
            holder, key = places[draw(st.integers(0, 1 << 16)) % len(places)]
            change = draw(st.sampled_from([*["number"] * 4, "value", "value", "drop", "rename"]))
            if change in ("number", "value"):
                holder[key] = draw(_numbers if change == "number" and type(holder[key]) in (int, float) else _values)
                continue
            value = holder.pop(key)
            if change == "rename" and isinstance(holder, dict):
                holder[draw(st.sampled_from([key.upper(), key[:-1], *_WORDS]))] = value
    return data


@st.composite
def _spliced(draw, sound, pieces, boundary):
    for _ in range(draw(st.integers(1, 3))):
        starts = [found.end() for found in re.finditer(boundary, sound)] or [0]
        start = starts[draw(st.integers(0, 1 << 20)) % len(starts)]
        sound = sound[:start] + draw(pieces) + sound[start + draw(st.sampled_from([0, 1, 4, 30, len(sound)])) :]
    return sound


def damaged_text(sound):
    return _spliced(sound, st.sampled_from(_SYNTAX).map(str.encode), rb"\b|^|[ \n]")


def damaged_bytes(sound):
    return _spliced(sound, st.binary(max_size=4) | st.just(b"\xff\xfe"), rb"")


@st.composite
def damaged_lines(draw, sound):
    """Lines are dropped, repeated or moved in, or one of their words changes."""
    lines = sound.split(b"\n")
    for _ in range(draw(st.integers(1, 4))):
        number = draw(st.integers(0, 1 << 16)) % len(lines)
        words = re.split(rb"([ =,])", line := lines[number])
        other = st.sampled_from([*map(str, _NUMBERS), "", "-", "x", "²", *_SYNTAX]).map(str.encode)
        words[draw(st.integers(0, len(words) - 1))] = draw(other)
        changes = [[b"".join(words)]] * 4 + [[], [line, line], [b"  " + line], [line.strip()], [line[: len(line) // 2]]]
        lines[number : number + 1] = draw(st.sampled_from(changes))
    return b"\n".join(lines)
