"""The plan of prefill's products with warpgroups, and its check, with no compiler."""

from dataclasses import replace

import pytest
from schedules import schedule_of, with_phases

from kogen.errors import ScheduleError
from kogen.ops.experts.phases import Choose, Sort
from kogen.ops.projection.phases import Combine, Sweeps
from kogen.ops.projection.warpgroup_phases import Gather, WarpgroupProduct
from kogen.ops.projection.warpgroup_tiling import choose_warpgroup_tiling
from kogen.schedule.check.prefill import check
from kogen.schedule.prefill import plan_prefill
from kogen.schedule.prefill_chunk import chunk_for
from kogen.target.loading import load_target


@pytest.fixture(scope="module")
def plan():
    return plan_prefill(schedule_of("qwen3-30b-a3b"), 2048)


def test_experts_gather_once_and_share_the_routers_operand(plan):
    phases = [phase for phase, region, _ in plan.launches() if region == 1]
    kinds = [WarpgroupProduct, WarpgroupProduct, Choose, Sort, Gather, WarpgroupProduct, WarpgroupProduct, Combine]
    assert list(map(type, phases[-8:])) == kinds
    assert phases[-4].source == phases[-7].operand == phases[-8].fused.operand


def test_a_hidden_row_is_written_as_the_next_operand():
    *_, first, second = plan_prefill(schedule_of()).phases
    assert list(first.writes.values()) == [second.operand] and second.operand.panels


def test_norms_run_in_the_product_before_them_but_for_the_first():
    dense = plan_prefill(schedule_of())
    sweeps = [
        (phase.name, member) for phase, region, member in dense.launches() if region and isinstance(phase, Sweeps)
    ]
    assert sweeps == [("layer_q_k_v_sweeps", 0)]
    unfused = with_phases(dense, lambda phases: (*phases[:-1], replace(phases[-1], fused=None)))
    with pytest.raises(ScheduleError, match="writes layer_q_k_v_operand for the first layer, and nothing for the next"):
        check(unfused)


def test_tiles_follow_the_descriptor():
    target = load_target("h200")
    small = target.model_copy(update={"compute": target.compute.model_copy(update={"shared_bytes_per_block": 130_000})})
    tilings = [choose_warpgroup_tiling(1, False, *each) for each in ((target, 2048), (small, 2048), (target, 65))]
    assert [(tiling.tokens, tiling.stages) for tiling in tilings] == [(256, 3), (128, 3), (128, 6)]
    assert not choose_warpgroup_tiling(3, False, target, 2048)
    assert not choose_warpgroup_tiling(1, False, load_target("a100"), 2048)


def changing(name, field, **changes):
    def change(phase):
        return replace(phase, **{field: replace(getattr(phase, field), **changes)})

    return lambda phases: (change(phase) if phase.name == f"layer_{name}" else phase for phase in phases)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda phases: (x for x in phases if not isinstance(x, Gather)), "reads layer_gate_up_sorted before"),
        (changing("gate_up_gather", "to", rows=16384), r"gather may use \[20352,1\]"),
        (changing("gate_up_gather", "split", experts=1), "but a routing may need 636"),
        (changing("down_proj_product", "operand", rows=20344), r"product may use \[20352,1\]"),
        (changing("down_proj_product", "tiling", tokens=128), "has room for 128 rows, but a tile may have 256"),
        (changing("down_proj_product", "by_expert", tile_rows=4), "layer_gate_up_tiles has 8192 words"),
        (changing("o_proj_product", "operand", panels=False), "needs an operand in panels"),
        (changing("o_proj_product", "operand", rows=2052), "a swizzle of 8 does not divide"),
    ],
)
def test_the_check_rejects(plan, spoil, message):
    with pytest.raises(ScheduleError, match=message):
        check(with_phases(plan, spoil))


def test_only_large_experts_lengthen_the_chunk(plan):
    schedules = (plan.schedule, schedule_of("qwen3-30b-a3b", "a100"), schedule_of())
    assert [chunk_for(schedule, 2048) for schedule in schedules] == [8192, 2048, 2048]


@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "deepseek-v2-lite"])
def test_the_portable_phases_can_be_asked_for(model):
    schedule = schedule_of(model)
    assert "template=warpgroup" in str(plan_prefill(schedule))
    assert "template=warpgroup" not in str(plan_prefill(schedule, warpgroups=False))
