"""Runs a profiling kernel, and turns its marks into spans on one clock."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kogen.bench.together import run_together
from kogen.engine.jobs import Job
from kogen.engine.runner import Runner
from kogen.errors import DeviceError
from kogen.ir.schedule import Schedule
from kogen.render import abi
from kogen.runtime.launcher import Order, Sampling

SPAN = np.dtype(
    [("block", "u2"), ("step", "u2"), ("region", "u2"), ("task", "u2"), ("phase", "u1"), ("start", "f8"), ("end", "f8")]
)


@dataclass(frozen=True)
class Timeline:
    """What the first thread of each block did, in order and without gaps. Times are in microseconds.

    A span's `step` counts tokens from `position`, its `region` is 0 for the prologue and 1 + n for layer n, and its
    `task` indexes that region's tasks; the one after the epilogue's last is sampling. `phase` is an `abi.Phase`.
    """

    card: str
    schedule: Schedule
    position: int
    steps: int
    spans: NDArray[np.void]

    def task_name(self, region: int, task: int) -> str:
        routine = next(routine for routine in self.schedule.routines if region in routine.regions)
        return routine.tasks[task].name if task < len(routine.tasks) else "sample"


def _most_marks(schedule: Schedule) -> int:
    """That a block makes in one step."""
    return 2 + sum(task.most_marks(schedule.grid) * len(routine.regions) for routine, task in schedule.tasks())


def record(runner: Runner, position: int, tokens: int, sampling: Sampling) -> Timeline:
    """Decode `tokens` positions from `position`, after one more that starts the weight stream and is left out.

    The runner's kernel must have been rendered with `profile`.
    """
    resident = runner.resident
    schedule, device, first = resident.schedule, resident.device, max(0, position - 1)
    prompt = np.random.default_rng(0).integers(schedule.vocabulary, size=first + 1).tolist()
    limit = len(prompt) + tokens + 1
    marks = np.empty(((tokens + 1) * _most_marks(schedule) + 1, schedule.grid.blocks, 2), np.uint32)
    run_together(runner, [Job(list(prompt), limit, sampling, end_tokens=())])  # Fills the KV cache and warms the card.
    with runner.alone():
        address = device.allocate(marks.nbytes)
        try:
            device.zero(address, marks.nbytes)
            resident.start(Order(prompt, first, limit, sampling), marks=(address, len(marks)))
            resident.outcome()
            device.download(address, marks)
        finally:
            runner.memory.stop()
            device.free(address)
    if ((marks[:, :, 1] >= abi.TIMER_MARK).sum(axis=0) != tokens + 2).any():
        raise DeviceError("the kernel's marks are missing or cut short, which is a fault in kogen")
    owns = (marks[marks[:, block, 1] > 0, block] for block in range(schedule.grid.blocks))
    spans = np.concatenate([_spans(block, own, marks[0, 0, 1], schedule) for block, own in enumerate(owns)])
    origin = spans["start"].min()
    spans["start"] -= origin
    spans["end"] -= origin
    return Timeline(device.name, schedule, first + 1, tokens, spans)


def _spans(block: int, marks: NDArray[np.uint32], origin: np.uint32, schedule: Schedule) -> NDArray[np.void]:
    """A mark of the timer, before each step and after the last, places the block's cycles on the common clock."""
    compute = schedule.target.compute
    cycles = np.concatenate([[0], np.cumsum(np.diff(marks[:, 0]), dtype=np.int64)])  # Both counts wrap.
    timed = marks[:, 1] >= abi.TIMER_MARK
    anchors = ((marks[timed, 1] - origin) << 1).astype(np.int32) / 2 / compute.timer_mhz
    # The simulator's timer stands still while its threads work.
    moving = (np.diff(anchors) > 0).all()
    times = (np.interp(cycles, cycles[timed], anchors) if moving else cycles / compute.clock_mhz)[~timed]
    labels, steps = marks[~timed, 1] - abi.PHASE_MARK, np.cumsum(timed)[~timed] - 2
    spans = np.zeros(len(labels), SPAN)
    spans["block"], spans["step"], spans["start"][1:], spans["end"] = block, np.maximum(steps, 0), times[:-1], times
    spans["region"], spans["task"], spans["phase"] = labels >> 16, labels >> 4 & 0xFFF, labels & 0xF
    return np.asarray(spans[steps >= 0])
