"""How much of each all-reduce the weight stream hides, by the cost model."""

from __future__ import annotations

from kogen.ir.schedule import Schedule
from kogen.schedule.cost import TYPICAL_POSITION, predict


def exposed_ns(schedule: Schedule) -> dict[tuple[str, str], float]:
    """For each routine and task, what its waits for the link add to a step, each time that it runs.

    The ring fills during a wait, so later tasks win some of it back. What is left is shared among the waits.
    """
    real, hidden = (predict(schedule, TYPICAL_POSITION, schedule.grid.rows, sums) for sums in ("as written", "delayed"))
    longer = {
        (task.routine, task.task): (max(0.0, task.us["waiting"] - other.us["waiting"]), task.repeats)
        for task, other in zip(real.tasks, hidden.tasks, strict=True)
    }
    waited = sum(us for us, _ in longer.values())
    left = max(0.0, real.us_per_token - hidden.us_per_token) / waited if waited > 1e-6 else 0.0
    return {task: round(1e3 * left * us / repeats, 3) for task, (us, repeats) in longer.items()}
