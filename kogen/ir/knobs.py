"""The scheduler's choices that a user or a tuner may override."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from kogen.errors import ScheduleError
from kogen.io.documents import suggestion
from kogen.ir.geometry import MAX_ROWS
from kogen.target.isa import Strategy

Settings = Mapping[str, int | str]


def _knob(low: int, high: int, default: int | None = None) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Knobs:
    """None leaves the choice to the scheduler."""

    rows: int = _knob(1, MAX_ROWS, 1)
    stream: Strategy | None = field(default=None, metadata={"choices": get_args(Strategy)})
    warps: int | None = _knob(4, 16)
    blocks: int | None = _knob(1, 1024)
    ring_stages: int | None = _knob(1, 64)
    copies_in_flight: int | None = _knob(1, 64)
    prefetch_stages: int | None = _knob(0, 256)
    held_fragments: int | None = _knob(1, 64)
    exchange: Literal["tags", "counter"] = field(default="tags", metadata={"choices": ("tags", "counter")})
    poll_delay_cycles: int | None = _knob(0, 100_000)
    prefetch_gap_cycles: int | None = _knob(1, 100_000)
    held_stages: int | None = _knob(0, 12)
    attention_slices: int | None = _knob(1, 8)
    attention_splits: int | None = _knob(1, 1024)


DEFAULTS = Knobs()


def read_knobs(settings: Settings | None) -> Knobs:
    known = {knob.name: knob.metadata for knob in fields(Knobs)}
    if not isinstance(settings or {}, Mapping):
        raise ScheduleError(f'knobs are a mapping, such as {{"rows": 2}}, not {settings!r:.60}')
    given: dict[str, Any] = dict(settings or {})
    for name, value in given.items():
        if name not in known:
            raise ScheduleError(f"unknown knob {name!r} (known: {', '.join(known)}){suggestion(str(name), known)}")
        if choices := known[name].get("choices"):
            if value not in choices:
                raise ScheduleError(f"knob {name} must be {' or '.join(choices)}, not {value!r}")
            continue
        low, high = known[name]["range"]
        if type(value) is not int or not low <= value <= high:
            raise ScheduleError(f"knob {name} must be an integer from {low} to {high}, not {value!r}")
    return replace(DEFAULTS, **given)
