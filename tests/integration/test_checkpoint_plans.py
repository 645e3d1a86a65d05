"""Schedules of checkpoints that transformers wrote."""

from dataclasses import fields, replace

import pytest
from schedules import schedule_of

from kogen.compiler.parallelism import Parallelism
from kogen.errors import ScheduleError
from kogen.ir.prefill import Buffer, Loop, Prefill, PrefillPhase
from kogen.schedule.check.prefill import check
from kogen.schedule.prefill import plan_prefill
from kogen.schedule.prefill_copies import ReduceScatter


def test_unlike_layers_form_classes(tiny):
    schedule = schedule_of(tiny("qwen3-two-classes"))
    assert [routine.regions for routine in schedule.routines] == [(0,), (1, 4), (2, 3), (5,)]
    assert "loop layer0 layers=0,3" in str(schedule) and "window=5" in str(schedule)
    per_position = 2 * 2 * 80 * 2
    assert schedule.bytes_per_token(100) - schedule.bytes_per_token(50) == 2 * 50 * per_position


def with_buffer(plan, old, **changes):
    return swapped_in(plan, old, replace(old, **changes))


def swapped_in(item, old, new):
    """Tasks and the schedule are left as they are, since the checker knows them by their identity."""
    if isinstance(item, Buffer):
        return replace(new, delay=item.delay) if item == old else item
    if isinstance(item, dict):
        return {key: swapped_in(value, old, new) for key, value in item.items()}
    if isinstance(item, tuple):
        return tuple(swapped_in(part, old, new) for part in item)
    if isinstance(item, Prefill | Loop | PrefillPhase):
        return replace(item, **{one.name: swapped_in(getattr(item, one.name), old, new) for one in fields(item)})
    return item


def without(plan, kind):
    loops = (replace(loop, phases=tuple(x for x in loop.phases if not isinstance(x, kind))) for loop in plan.loops)
    return replace(plan, loops=tuple(loops))


@pytest.mark.parametrize(
    ("case", "spoil", "message"),
    [
        ("deepseek-v4", lambda plan: with_buffer(plan, plan.residual, versions=1), "has yet to gather"),
        ("glm5", lambda plan: replace(plan, lasting=()), "reads .*chosen before it is written"),
        ("glm5", lambda plan: with_buffer(plan, plan.lasting[0], offset=plan.residual.end), "overlap"),
    ],
)
def test_the_check_of_prefill_rejects(tiny, case, spoil, message):
    with pytest.raises(ScheduleError, match=message):
        check(spoil(plan_prefill(schedule_of(tiny(case)))))


@pytest.mark.parametrize(("ranks", "scatters"), [(2, False), (4, True)])
def test_more_than_two_ranks_share_the_adding_up(tiny, ranks, scatters):
    plan = plan_prefill(schedule_of(tiny("llama"), parallel=Parallelism(ranks)))
    assert any(isinstance(phase, ReduceScatter) for phase in plan.phases) == scatters
    if scatters:
        with pytest.raises(ScheduleError, match=r"reads a version of sums_.* that holds nothing"):
            check(without(plan, ReduceScatter))
