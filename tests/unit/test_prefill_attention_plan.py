"""Which prefill kernel attention gets, and the check of its plan."""

from dataclasses import replace

import pytest
from schedules import schedule_of, with_phases

from kogen.errors import ScheduleError
from kogen.ops.attention.warpgroups import WarpgroupAttend, find_tiling
from kogen.ops.heads.warpgroups import Registers
from kogen.schedule.check.prefill import check
from kogen.schedule.prefill import plan_prefill
from kogen.target.loading import load_target


def test_every_head_of_up_to_256_gets_warpgroups_on_hopper_alone():
    h200 = load_target("h200")
    assert all(find_tiling(head_dim, h200) for head_dim in range(1, 257)) and not find_tiling(257, h200)
    assert not any(find_tiling(128, load_target(name)) for name in ("a100", "rtx4090", "mi300x"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"consumers": 1}, "each query one row"),
        ({"positions": 96}, "not a whole part of one page"),
        ({"stages": 1}, "a cycle of waits"),
        ({"registers": Registers(128, 40, 240)}, "more registers than its producers hand back"),
        ({"shared_bytes": 1 << 18}, "262,144 bytes of shared memory"),
    ],
)
def test_the_check_rejects(changes, message):
    def spoil(phase):
        return replace(phase, tiling=phase.tiling._replace(**changes)) if isinstance(phase, WarpgroupAttend) else phase

    with pytest.raises(ScheduleError, match=message):
        check(with_phases(plan_prefill(schedule_of()), lambda phases: tuple(map(spoil, phases))))
