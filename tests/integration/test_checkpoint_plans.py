"""Schedules of checkpoints that transformers wrote."""

import re
from dataclasses import fields, replace

import pytest
from schedules import schedule_of

from kogen.compiler.parallelism import Parallelism
from kogen.errors import ScheduleError
from kogen.ir.prefill import Buffer, Loop, Prefill, PrefillPhase
from kogen.render.prefill import render_prefill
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
        return getattr(item, "_make", tuple)(swapped_in(part, old, new) for part in item)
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
        ("glm5", lambda plan: with_buffer(plan, plan.loops[1].buffers[0], pitch=1 << 12), "overlap"),
        ("glm5", lambda plan: replace(plan, lasting=()), "reads .*chosen before it is written"),
        ("glm5", lambda plan: with_buffer(plan, plan.lasting[0], offset=plan.loops[1].buffers[0].offset), "overlap"),
    ],
)
def test_the_check_of_prefill_rejects(tiny, case, spoil, message):
    with pytest.raises(ScheduleError, match=message):
        check(spoil(plan_prefill(schedule_of(tiny(case)))))


@pytest.mark.parametrize("target", ["h200", "mi300x"])
@pytest.mark.parametrize("case", ["deepseek-v4", "glm5", "kimi-linear", "gemma4-moe", "gpt-oss"])
def test_each_phase_declares_the_buffers_that_its_code_names(tiny, case, target):
    """Any other may lie where these do."""
    plan = plan_prefill(schedule_of(tiny(case), target))
    _, *codes = re.split(r"\n\n(?=// (?!-))", render_prefill(plan, "sim", "a test").split("// ---- Buffers ----")[1])
    names = {buffer.name.upper() for loop in plan.loops for buffer in loop.buffers}
    for phase, code in zip(plan.phases, codes, strict=True):
        declared = {buffer.name.upper() for buffers in phase.accesses() for buffer in buffers}
        assert f"KERNEL({phase.name}," in code and names & set(re.findall(r"\w+", code)) <= declared, phase.name


@pytest.mark.parametrize(("ranks", "scatters"), [(2, False), (4, True)])
def test_more_than_two_ranks_share_the_adding_up(tiny, ranks, scatters):
    plan = plan_prefill(schedule_of(tiny("llama"), parallel=Parallelism(ranks)))
    assert any(isinstance(phase, ReduceScatter) for phase in plan.phases) == scatters
    if scatters:
        with pytest.raises(ScheduleError, match=r"reads a version of sums_.* that holds nothing"):
            check(without(plan, ReduceScatter))
