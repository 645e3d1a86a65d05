"""Sums a timeline into the microseconds of one token."""

from __future__ import annotations

import numpy as np

from kogen.ir.clock import Activity
from kogen.profile.recording import Timeline
from kogen.render.abi import Phase
from kogen.schedule.cost import Breakdown, TaskTime

KINDS: dict[Phase, Activity] = {
    Phase.WAIT: "waiting",
    Phase.PREPARE: "arithmetic",
    Phase.MULTIPLY: "streaming",
    Phase.STREAM: "streaming",
    Phase.BARRIER: "waiting",
    Phase.FINISH: "arithmetic",
    Phase.ATTEND: "attention",
    Phase.MERGE: "attention",
    Phase.SAMPLE: "sampling",
}


def phase_times(timeline: Timeline, block: int) -> dict[tuple[str, str], dict[Phase, float]]:
    """For each routine and task, the microseconds of a token that `block` spends in each phase."""
    spans, times = timeline.spans[timeline.spans["block"] == block], {}
    for routine in timeline.schedule.routines:
        inside = spans[np.isin(spans["region"], routine.regions)]
        for task in range(len(routine.tasks) + (routine is timeline.schedule.routines[-1])):
            own = inside[inside["task"] == task]
            sums = np.bincount(own["phase"], own["end"] - own["start"], len(Phase)) / timeline.steps
            name = timeline.task_name(routine.regions[0], task)
            times[routine.name, name] = {phase: float(sums[phase]) for phase in Phase}
    return times


def breakdown(timeline: Timeline) -> Breakdown:
    """Block 0 has a part in every task but those on blocks of their own, whose first block gives their `beside_us`.

    That leaves out its wait for inputs, most of which it spends while the tasks that it passed by are running.
    """
    own = {(routine.name, task.name): task.own_blocks for routine, task in timeline.schedule.tasks()}
    firsts = {key: blocks.start for key, blocks in own.items() if blocks and 0 not in blocks}
    others = {first: phase_times(timeline, first) for first in set(firsts.values())}
    repeats = {routine.name: len(routine.regions) for routine in timeline.schedule.routines}
    tasks = []
    for (routine, task), phases in phase_times(timeline, 0).items():
        us = dict.fromkeys(KINDS.values(), 0.0)
        for phase, time in phases.items():
            us[KINDS[phase]] += time
        beside = others[firsts[routine, task]][routine, task] if (routine, task) in firsts else {}
        working = sum(time for phase, time in beside.items() if phase is not Phase.WAIT)
        tasks.append(TaskTime(routine, task, repeats[routine], us, working))
    return Breakdown(tuple(tasks))


def pass_times(timeline: Timeline) -> list[float]:
    """The microseconds of each pass of a round in block 0, in their order. The model's is last."""
    spans = timeline.spans[timeline.spans["block"] == 0]
    begins = np.isin(spans["region"], (0, timeline.draft_region)) & (spans["region"] != np.roll(spans["region"], 1))
    passes = np.bincount(np.cumsum(begins) - 1, spans["end"] - spans["start"])
    return list(passes.reshape(timeline.steps, -1).mean(axis=0).tolist())
