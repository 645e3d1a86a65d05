"""The values that a sweep tries for each knob, derived from `Knobs` and from the default schedule."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import Field, dataclass
from itertools import chain
from typing import Any

from kogen.compiler.scheduling import SHARED_KNOBS
from kogen.ir.geometry import SET_ROWS, ceil_div
from kogen.ir.knobs import KNOBS, KnobSettings
from kogen.tune.workload import Workload

_FACTORS = (0, 0.5, 0.75, 1.5, 2, 3)
_FEW = 16  # Up to here, one more or one less is a real change.


@dataclass(frozen=True)
class Axis:
    """None stands in the default's place. It leaves the knob unset, so that the default follows the other knobs."""

    values: tuple[int | str | None, ...]
    ordered: bool


Space = Mapping[str, Axis]


def derive_space(workload: Workload) -> Space:
    # What the head filter gains depends on the weights, and a sweep's are random.
    fixed = {"rows", "head_filter", "projections"}  # The last would lay out the weights anew.
    fixed.add("register_use")  # It only serves a kernel that spills.
    if not workload.default.routes:  # Layers without experts are mostly chains of large tasks.
        fixed.update(("mixture", "split_k", "task_order", "task_blocks"))
    if not workload.default.routes or workload.default.batch:
        fixed.add("early_stages")
    if not workload.default.stream.in_turns:
        fixed.add("most_copies")
    if not workload.default.links:
        fixed.add("all_reduce")
    if not 1 < workload.default.grid.rows <= SET_ROWS:  # One row is never relayed, and more than a set always are.
        fixed.add("operand")
    if workload.default.batch:
        fixed.update(SHARED_KNOBS)
    axes = {knob.name: _axis(knob, workload) for knob in KNOBS if knob.name not in fixed}
    return {name: axis for name, axis in axes.items() if len(axis.values) > 1}


def neighbours(space: Space) -> Iterator[KnobSettings]:
    """The default with one knob changed, the smallest changes first."""
    steps = [
        (abs(index - axis.values.index(None)) if axis.ordered else 1, name, value)
        for name, axis in space.items()
        for index, value in enumerate(axis.values)
        if value is not None
    ]
    return ({name: value} for _, name, value in sorted(steps, key=lambda step: step[0]))


def _axis(knob: Field[Any], workload: Workload) -> Axis:
    default = _default_of(knob, workload)
    if choices := knob.metadata.get("choices"):
        offered = workload.default.target.streams if knob.name == "stream" else choices
        return Axis((None, *(choice for choice in offered if choice != default)), ordered=False)
    low, high = knob.metadata["range"]
    if not isinstance(default, int):
        return Axis((None, *sorted(set(_spread(low, high)))), ordered=False)
    values = {value for value in _around(knob.name, default, workload) or _spread(low, high) if low <= value <= high}
    return Axis(tuple(None if value == default else value for value in sorted({default, *values})), ordered=True)


def _default_of(knob: Field[Any], workload: Workload) -> int | str | None:
    """The knob's own default, else the field of that name in the schedule."""
    schedule = workload.default
    tasks = [task for _, task in schedule.tasks()]
    if knob.name == "stream":
        return schedule.stream.strategy
    if knob.name in ("attention_splits", "attention_sharers", "attention_slices", "held_stages"):
        value = schedule.knob(knob.name)
        return 1 if value is None else value
    parts = (schedule.grid, schedule.stream, schedule.placement, schedule.shared, schedule, *tasks)
    found = chain([knob.default], (getattr(part, knob.name, None) for part in parts))
    return next((value for value in found if isinstance(value, int | str)), None)


def _around(name: str, default: int, workload: Workload) -> list[int]:
    """Nothing if the default gives no scale."""
    grid, target = workload.default.grid, workload.default.target
    if name == "warps":
        return [default // 2, default * 2]
    if name == "blocks":
        most = target.compute.sms // workload.default.ranks.hosted
        counts = (int(default * share) // target.xcds * target.xcds for share in (0.5, 0.75, 0.875, 0.9375))
        return [*counts, most]
    if name == "attention_splits":
        # As many splits as spans, or more, all time alike here. One of them would win by chance, and slow long prompts.
        spans = ceil_div(workload.position + workload.tokens, grid.consumers)
        return [default, *(n for n in (default // 4, default // 2, default * 3 // 4) if n < spans)]
    if name == "attention_sharers":  # They share nothing while one block reads the whole context.
        shared = workload.position + workload.tokens > 2 * grid.consumers
        return [default // 4, default // 2, default] if shared else [default]
    if name == "ring_stages":
        return [default // 2, default * 3 // 4, default - 2, default - 1, default + 1]
    if name == "attention_slices":
        return [1, 2, 4, 8]
    if name == "taken_together":
        return [1, default // 2, default * 2]
    if name == "early_stages":
        return [0, 2, 3, 4, 6]
    if name == "most_copies":
        return [0, *(workload.default.stream.copies_in_flight + more for more in (1, 2, 3))]
    if name == "held_stages":
        return [0, default - 2, default - 1, default + 1]
    if name == "poll_delay_cycles":
        one_way = target.latency.store_to_load_ns * target.compute.clock_mhz / 1e3
        return [round(one_way * factor) for factor in _FACTORS]
    stream = workload.default.stream
    if (name == "prefetch_gap_cycles" and not stream.prefetch_stages) or (
        name == "prefetch_stages" and stream.strategy != "bulk"
    ):
        return [default]
    if name == "prefetch_stages" and not default:
        return [stream.ring_stages // 2, stream.ring_stages]
    if not default:
        return []
    steps = (default - 1, default + 1, default + 2) if default <= _FEW else ()
    return [*steps, *(round(default * factor) for factor in _FACTORS)]


def _spread(low: int, high: int) -> Iterable[int]:
    """Up to six values from `low` to `high`, at equal ratios."""
    if high - low < 6:
        return range(low, high + 1)
    return (low, *(low + round((high - low) ** (n / 5)) for n in range(1, 6)))
