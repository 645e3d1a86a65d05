"""The scheduler's choices that a user or a tuner may override."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from kogen.errors import ScheduleError
from kogen.io.documents import suggestion
from kogen.ir.geometry import MAX_ROWS
from kogen.target.isa import Strategy

KnobSettings = Mapping[str, int | str]
MAX_RING_STAGES = 64
MAX_SLICES = 32  # Of a matrix with split-K.


# The knobs that can differ between tasks, each with the tasks that take it. The others shape the whole kernel.
TASK_KNOBS = {
    "held_stages": "projections, but not those of experts",
    "poll_delay_cycles": "projections and maps that begin by waiting for another task",
    "exchange": "projections and maps whose one output other blocks read, unless it is the residual or an expert's",
    "operand": "projections, in a kernel with several rows",
    "attention_splits": "attention",
    "attention_sharers": "attention, but not latent attention",
    "attention_slices": "attention, but not latent attention",
}


@dataclass(frozen=True)
class TaskSetting:
    """`task` is a name from the schedule, which may have its routine's in front: `down_proj` or `layer.down_proj`."""

    task: str
    knob: str
    value: int | str

    def names(self, routine: str, task: str) -> bool:
        return self.task in (task, f"{routine}.{task}")

    def __str__(self) -> str:
        return f"{self.task}.{self.knob}={self.value}"


def _knob(low: int, high: int, default: int | None = None) -> Any:
    return field(default=default, metadata={"range": (low, high)})


def _choice(default: str, *others: str) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class Knobs:
    """None leaves the choice to the scheduler."""

    rows: int = _knob(1, MAX_ROWS, 1)
    stream: Strategy | None = field(default=None, metadata={"choices": get_args(Strategy)})
    warps: int | None = _knob(4, 16)
    blocks: int | None = _knob(1, 1024)
    ring_stages: int | None = _knob(1, MAX_RING_STAGES)
    copies_in_flight: int | None = _knob(1, 64)
    most_copies: int | None = _knob(0, 64)
    prefetch_stages: int | None = _knob(0, 256)
    held_fragments: int | None = _knob(1, 64)
    register_use: Literal["auto", "least"] = _choice("auto", "least")
    exchange: Literal["tags", "counter"] = _choice("tags", "counter")
    operand: Literal["auto", "polled", "relayed"] = _choice("auto", "polled", "relayed")
    mixture: Literal["auto", "columns", "experts"] = _choice("auto", "columns", "experts")
    poll_delay_cycles: int | None = _knob(0, 100_000)
    prefetch_gap_cycles: int | None = _knob(1, 100_000)
    held_stages: int | None = _knob(0, 12)
    early_stages: int | None = _knob(0, 12)
    taken_together: int | None = _knob(1, 12)
    attention_slices: int | None = _knob(1, 8)
    attention_sharers: int | None = _knob(1, 1024)
    attention_splits: int | None = _knob(1, 1024)
    head_filter: Literal["auto", "int8", "none"] = _choice("auto", "int8", "none")
    projections: Literal["merged", "apart"] = _choice("merged", "apart")
    task_order: Literal["auto", "written"] = _choice("auto", "written")
    task_blocks: Literal["auto", "all"] = _choice("auto", "all")
    split_k: int | None = _knob(1, MAX_SLICES)
    all_reduce: Literal["fused", "apart"] = _choice("fused", "apart")
    of_tasks: tuple[TaskSetting, ...] = ()

    def settings_of(self, routine: str, task: str) -> list[TaskSetting]:
        """Those that hold for one task. One that names the routine too wins."""
        own = sorted((one for one in self.of_tasks if one.names(routine, task)), key=lambda one: len(one.task))
        return sorted({one.knob: one for one in own}.values(), key=lambda one: one.knob)

    def for_task(self, routine: str, task: str) -> Knobs:
        own: dict[str, Any] = {one.knob: one.value for one in self.settings_of(routine, task)}
        return replace(self, **own)


DEFAULTS = Knobs()
KNOBS = tuple(knob for knob in fields(Knobs) if knob.metadata)


def knob_of(name: str) -> str:
    """`held_stages` of `down_proj.held_stages`."""
    return name.rpartition(".")[2]


def overrides(name: str, other: str) -> bool:
    """Whether the setting `name` reaches every task that the `other` does."""
    return f".{other}".endswith(f".{name}")


def read_knobs(settings: KnobSettings | None) -> Knobs:
    if not isinstance(settings or {}, Mapping):
        raise ScheduleError(f'knobs are a mapping, such as {{"rows": 2}}, not {settings!r:.60}')
    of_kernel: dict[str, Any] = {}
    of_tasks = []
    for name, value in (settings or {}).items():
        task, dot, knob = str(name).rpartition(".")
        _check(str(name), knob, value)
        if not dot:
            of_kernel[knob] = value
        elif not all(part.isidentifier() for part in task.split(".", 1)):
            raise ScheduleError(f"expected KNOB, TASK.KNOB or ROUTINE.TASK.KNOB, not {name!r:.80}")
        elif knob not in TASK_KNOBS:
            raise ScheduleError(
                f"{name:.80}: {knob} is one setting for the whole kernel, so set it without a task; "
                f"a task can have its own {', '.join(TASK_KNOBS)}"
            )
        else:
            of_tasks.append(TaskSetting(task, knob, value))
    return replace(DEFAULTS, **of_kernel, of_tasks=tuple(of_tasks))


def _check(name: str, knob: str, value: object) -> None:
    known = {one.name: one.metadata for one in KNOBS}
    if knob not in known:
        listed = known if knob == name else TASK_KNOBS
        hint = suggestion(knob, listed)
        if isinstance(value, Mapping):
            hint = f"; a task's knob is one key, such as {name:.80}.held_stages"
        raise ScheduleError(f"unknown knob {name!r:.80} (known: {', '.join(listed)}){hint}")
    if choices := known[knob].get("choices"):
        if value not in choices:
            raise ScheduleError(f"knob {name:.80} must be {' or '.join(choices)}, not {value!r}")
        return
    low, high = known[knob]["range"]
    if type(value) is not int or not low <= value <= high:
        raise ScheduleError(f"knob {name:.80} must be an integer from {low} to {high}, not {value!r}")
