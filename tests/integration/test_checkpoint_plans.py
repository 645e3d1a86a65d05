"""Schedules of checkpoints that transformers wrote."""

import pytest
from checkpoints import DEEPSEEK_CASES
from schedules import schedule_of

from kogen.errors import ScheduleError
from kogen.schedule.prefill import plan_prefill


def test_unlike_layers_form_classes(tiny):
    schedule = schedule_of(tiny("qwen3-two-classes"))
    assert [routine.regions for routine in schedule.routines] == [(0,), (1, 4), (2, 3), (5,)]
    assert "loop layer0 layers=0,3" in str(schedule) and "window=5" in str(schedule)
    per_position = 2 * 2 * 80 * 2
    assert schedule.bytes_per_token(100) - schedule.bytes_per_token(50) == 2 * 50 * per_position


@pytest.mark.parametrize("case", DEEPSEEK_CASES)
def test_deepseek_is_refused(tiny, case):
    schedule = schedule_of(tiny(case))
    with pytest.raises(ScheduleError, match=r"prefill does not take .* decode kernel"):
        plan_prefill(schedule)
