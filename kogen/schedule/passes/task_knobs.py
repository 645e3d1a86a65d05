"""Holds the knobs that were set for single tasks against the schedule, so that none goes unheeded."""

from __future__ import annotations

from collections.abc import Iterator

from kogen.errors import ScheduleError
from kogen.io.documents import suggestion
from kogen.ir.knobs import TASK_KNOBS, Knobs
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.task import Task

_MOST_LISTED = 40


def require_tasks(knobs: Knobs, schedule: Schedule) -> None:
    """Raises unless each setting names tasks of the `schedule`, all of which take its knob."""
    for setting in knobs.of_tasks:
        named = [(routine, task) for routine, task in schedule.tasks() if setting.names(routine.name, task.name)]
        if not named:
            names = list(dict.fromkeys(task.name for _, task in schedule.tasks()))
            qualified = [f"{routine.name}.{task.name}" for routine, task in schedule.tasks()]
            known = qualified if "." in setting.task else names
            raise ScheduleError(
                f"{setting}: the schedule has no task {setting.task!r} (known: {_listed(known)})"
                f"{suggestion(setting.task, known)}"
            )
        for routine, task in named:
            if setting.knob not in task.knobs:
                raise ScheduleError(
                    f"{setting}: {setting.knob} does not apply to {routine.name}.{task.name}, which takes "
                    f"{', '.join(task.knobs) or 'no knobs'}. It is for {TASK_KNOBS[setting.knob]}; here that is "
                    f"{_listed(list(dict.fromkeys(_takers(setting.knob, schedule)))) or 'no task'}"
                )


def require_heeded(knobs: Knobs, schedule: Schedule) -> None:
    """A knob of the whole kernel is a limit that each task meets as far as it can. One of a task is exact."""
    for routine, task in schedule.tasks():
        for setting in knobs.settings_of(routine.name, task.name):
            if (found := task.knobs[setting.knob]) != setting.value:
                rows = f" in the kernel for {schedule.grid.rows} rows" if schedule.grid.rows > 1 else ""
                raise ScheduleError(
                    f"{setting}: the nearest value that {routine.name}.{task.name} can take{rows} is {found}; "
                    f"set that, or {setting.knob}={setting.value} for all tasks, which each then meets as far as it can"
                )


def _takers(knob: str, schedule: Schedule) -> Iterator[str]:
    """A task has its routine's name in front where a namesake in another does not take the knob."""
    tasks: list[tuple[Routine, Task]] = list(schedule.tasks())
    refusing = {task.name for _, task in tasks if knob not in task.knobs}
    for routine, task in tasks:
        if knob in task.knobs:
            yield f"{routine.name}.{task.name}" if task.name in refusing else task.name


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
