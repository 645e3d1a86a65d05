"""An edited copy of the MI300X descriptor changes the schedule, with no change of code."""

import pytest

import kogen
from kogen.ir.knobs import read_knobs
from kogen.models.source import open_model
from kogen.resources import TARGETS
from kogen.schedule.planner import plan
from kogen.target.loading import load_target

GRAPH = open_model("llama-3.1-8b", None, weights=False).graph


@pytest.fixture
def planned(tmp_path):
    def schedule(old="", new="", **knobs):
        text = (TARGETS / "mi300x.yaml").read_text()
        assert old in text
        (tmp_path / "card.yaml").write_text(text.replace(old, new))
        return plan(GRAPH, load_target(tmp_path / "card.yaml"), "bf16", read_knobs(knobs))

    return schedule


def task(schedule, name):
    return next(task for task in schedule.routines[1].tasks if task.name == name)


@pytest.mark.parametrize(("xcds", "heads"), [(8, 1), (6, 2), (4, 2), (2, 4)])
def test_the_xcd_count_groups_blocks_and_heads(planned, xcds, heads):
    schedule = planned("xcds: 8", f"xcds: {xcds}")
    per_xcd, rest = divmod(schedule.grid.blocks, xcds)
    assert rest == 0 and f"roles xcds={xcds} blocks_per_xcd={per_xcd} l2s={xcds} claim=ticket" in str(schedule)
    assert (task(schedule, "attention").units_per_l2, task(schedule, "attention").splits) == (heads, per_xcd // heads)


@pytest.mark.parametrize(("iods", "flips"), [(4, (1 << 20, 0)), (2, (1 << 20,)), (1, ())])
def test_the_iod_count_sets_the_copies_of_broadcasts(planned, iods, flips):
    schedule = planned("iods: 4", f"iods: {iods}")
    copies = {exchange.name: exchange.copies for exchange in schedule.exchanges}
    assert copies.pop("partials") == copies.pop("cuts") == 1 and set(copies.values()) == {iods}
    assert schedule.placement.flips == flips
    assert schedule.copied_bytes == (planned().copied_bytes * iods // 4 if iods > 1 else 0)


def test_the_address_map_sets_the_interleave(planned):
    assert planned().placement.piece_bytes == 4096
    assert planned("[12, 20, 27, 34, 41]\n    - [13,", "[8, 20, 27, 34, 41]\n    - [9,").placement.piece_bytes == 256
    assert planned("page_bytes: 2097152", "page_bytes: 4194304").placement.flips == (1 << 20, 1 << 21)


@pytest.mark.parametrize(("shared_by", "l2s"), [("xcd", 8), ("iod", 4), ("device", 1)])
def test_the_l2_layout_confines_kv_heads(planned, shared_by, l2s):
    schedule = planned("shared_by: xcd", f"shared_by: {shared_by}")
    assert (schedule.placement.l2s, task(schedule, "attention").units_per_l2) == (l2s, 8 // l2s)


def test_a_smaller_l2_holds_fewer_stages_in_flight(planned):
    assert planned(blocks=256).stream.copies_in_flight == 4
    assert planned("bytes: 4194304", "bytes: 2097152", blocks=256).stream.copies_in_flight == 2


def test_the_lds_size_sets_the_ring_and_the_chunks(planned):
    found = {}
    for kib in (48, 64, 160):
        schedule = planned("block: 65536", f"block: {kib * 1024}")
        assert schedule.shared.total_bytes <= kib * 1024 < schedule.shared.total_bytes + schedule.grid.stage_bytes + 16
        found[kib] = (schedule.stream.ring_stages, task(schedule, "down_proj").sweeps[-1].chunks)
    assert found == {48: (2, 4), 64: (2, 2), 160: (7, 1)}
    with pytest.raises(kogen.ScheduleError, match=r"needs [\d,]+ bytes of shared memory.* allows 16,384"):
        planned("block: 65536", "block: 16384")


@pytest.mark.parametrize(
    "knobs",
    [
        {"stream": "bulk"},
        {"stream": 1},
        {"prefetch_stages": 2},
        {"copies_in_flight": 5},
        {"warps": 16},
        {"attention_splits": 39},
    ],
    ids=str,
)
def test_a_knob_that_the_card_cannot_follow_is_named(planned, knobs):
    with pytest.raises(kogen.ScheduleError, match=next(iter(knobs))):
        planned(**knobs)
