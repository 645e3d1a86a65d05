"""Orders each layer's tasks, and puts independent ones side by side on blocks of their own.

Neither changes a weight's place or the order of a sum, so each kernel of a model is arranged for itself.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

from kogen.ir.clock import Clock
from kogen.ir.geometry import share_of
from kogen.ir.knobs import Knobs
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.task import Task
from kogen.schedule.cost import TYPICAL_POSITION, costs_of
from kogen.schedule.dependencies import Inputs, inputs_of
from kogen.schedule.list_scheduling import Job, Plan, Problem, Times, play, search
from kogen.target.loading import optional_latency_ns

_PARTS = 4  # Finer ranges of blocks gain little, and the search grows with the square of this.
_CROWDING = 2.0  # While whole experts stream, a task's polls and code queue behind their weights.
_LATE_NS = 1e6  # By then the ring is full, and whatever was written at time 0 has arrived.


def arrange(schedule: Schedule, knobs: Knobs) -> Schedule:
    first, *layers, last = schedule.routines
    routines = (first, *(_arrange(routine, schedule, knobs) for routine in layers), last)
    draft = schedule.draft and arrange(schedule.draft, replace(knobs, of_tasks=()))
    return replace(schedule, routines=routines, draft=draft)


def _arrange(routine: Routine, schedule: Schedule, knobs: Knobs) -> Routine:
    inputs = inputs_of(routine, TYPICAL_POSITION, schedule.grid.rows)
    after = _predecessors(routine, inputs)
    if all(len(earlier) == number for number, earlier in enumerate(after)) and not routine.router:
        return routine  # A chain, in which each task's input is the last to be written.
    parts = min(_PARTS, schedule.grid.blocks)
    forms = [_forms(task, parts, schedule, knobs.task_blocks == "auto") for task in routine.tasks]
    jobs = tuple(_job(own, inputs[n], after[n], parts, routine, schedule) for n, own in enumerate(forms))
    clock = Clock(schedule, costs_of(schedule), schedule.grid.rows, "as written")
    crowding = 1.0 if schedule.links or schedule.grid.rows > 1 else _CROWDING
    crowded_exchange = optional_latency_ns(schedule.target, "crowded_exchange_ns")
    problem = Problem(jobs, parts, clock.lookahead, clock.round_trip, crowding, crowded_exchange)
    plan = search(problem, knobs.task_order == "auto")
    return replace(routine, tasks=_tasks(forms, problem, plan, schedule, knobs))


def _tasks(forms: list[list[Task]], problem: Problem, plan: Plan, schedule: Schedule, knobs: Knobs) -> tuple[Task, ...]:
    """A task whose inputs have come before it starts has no reason to delay its first poll."""
    slack, tasks = play(problem, plan).slack, list[Task]()
    for number in plan.order:
        task = forms[number][plan.chosen[number]]
        ready = slack[number] > schedule.target.latency.exchange_ns and knobs.poll_delay_cycles is None
        task = task.undelayed() if ready and schedule.stream.poll_delay_cycles else task
        follows_route = tasks and tasks[-1].router and knobs.task_order == "auto"
        tasks.append(task.around_route(schedule.grid) if follows_route else task)
    return tuple(tasks)


def _predecessors(routine: Routine, inputs: list[Inputs]) -> list[frozenset[int]]:
    """Those that each task waits for, and all that they do. Tasks with a cache of their own keep their order."""
    after: list[frozenset[int]] = []
    for number, task in enumerate(routine.tasks):
        direct = inputs[number].tasks
        if task.states:
            direct.update(n for n in range(number) if routine.tasks[n].states)
        after.append(frozenset(direct.union(*(after[n] for n in direct))))
    return [*after[:-1], frozenset(range(len(after) - 1))]


def _forms(task: Task, parts: int, schedule: Schedule, moves: bool) -> list[Task]:
    """The task as it is, and on each range of parts that it can take."""
    edges = [share_of(schedule.grid.blocks, part, parts).start for part in range(parts)] + [schedule.grid.blocks]
    ranges = [range(*ends) for ends in combinations(edges, 2)] if moves else []
    # Among equals, the search takes the first. So it prefers more blocks, and keeps block 0 for the critical path.
    ranges.sort(key=lambda blocks: (-round(parts * len(blocks) / schedule.grid.blocks), -blocks.start))
    return [task, *filter(None, (task.on_blocks(blocks, schedule) for blocks in ranges[1:]))]


def _job(
    forms: list[Task], inputs: Inputs, after: frozenset[int], parts: int, routine: Routine, schedule: Schedule
) -> Job:
    shares = [share_of(schedule.grid.blocks, part, parts) for part in range(parts)]
    times: dict[int, Times] = {}
    choices = []
    for form in forms:
        blocks = form.blocks(schedule)
        own = [part for part, share in enumerate(shares) if share.start < blocks.stop and blocks.start < share.stop]
        if len(blocks) not in times:
            times[len(blocks)] = _times(form, inputs, routine, schedule)
        choices.append((range(own[0], own[-1] + 1), times[len(blocks)]))
    task = forms[0]
    routes = bool(task.router) and _run(task, routine, schedule).routed_at >= _LATE_NS
    return Job(inputs, after, tuple(choices), routes, bool(task.stream and task.stream.route))


def _times(task: Task, inputs: Inputs, routine: Routine, schedule: Schedule) -> Times:
    ready = _run(task.undelayed(), routine, schedule)
    written = _run(task, routine, schedule, written=_LATE_NS) if inputs.exchanged else ready
    sent = _run(task, routine, schedule, sent=_LATE_NS) if inputs.linked else ready
    after_start, after_input, after_send = (round(clock.now - _LATE_NS) for clock in (ready, written, sent))
    return Times(after_start, after_input, after_send, round(ready.streamed))


def _run(task: Task, routine: Routine, schedule: Schedule, written: float = 0.0, sent: float = 0.0) -> Clock:
    """The task alone, begun late."""
    clock = Clock(schedule, costs_of(schedule), schedule.grid.rows, "as written")
    clock.now, clock.region = _LATE_NS, routine.regions[-1]
    clock.sent = {(link, region): 0.0 for link in schedule.links for region in range(clock.region)}
    clock.sent |= {(link, clock.region): sent for link in schedule.links}
    clock.run(task, written, TYPICAL_POSITION, 0)
    return clock
