"""The count of inner loops, on listings short enough to count by hand."""

from dataclasses import replace

import pytest

from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.schedule.cost import costs_for
from kogen.target.loading import bundled_targets, load_target
from kogen.target.timing import timing_of
from kogen.toolchain.check import gcn, sass
from kogen.toolchain.loops.count import InnerLoop, count_loops
from kogen.toolchain.loops.gcn import GcnReader
from kogen.toolchain.loops.paths import inner_turns
from kogen.toolchain.loops.report import loop_lines
from kogen.toolchain.loops.sass import SassReader
from kogen.toolchain.loops.steps import Sharing, Step, turn_cycles

MFMA = "v_mfma_f32_16x16x16_bf16 v[40:43], {}, v[30:31], v[40:43]"
LOADS = [f"ds_read_b128 v[{4 * n}:{4 * n + 3}], v50" for n in range(4)]
PLAIN = [*LOADS, "s_waitcnt lgkmcnt(0)", *(MFMA.format(f"v[{2 * n}:{2 * n + 1}]") for n in range(8))]
RELEASE = "ds_add_u32 v51, v52"


def listing(*lines, end=""):
    return "".join(
        f"{line}\n" if line.endswith(":") else f"  /*{16 * number:04x}*/  {line}{end}\n"
        for number, line in enumerate(lines)
    )


def loop(*body):
    return listing(".Lloop:", *body, RELEASE, "s_cbranch_scc1 .Lloop", "s_endpgm")


def decoded(loads, products_of_a_word):
    """Each word of codes makes the weights of so many products."""
    body = [*LOADS[:loads], "ds_read_b32 v22, v50", "s_waitcnt lgkmcnt(0)"]
    for word in range(4 * loads):
        step = [f"v_and_b32_e32 v20, v22, v{word}", f"v_lshrrev_b32_e32 v21, 4, v{word}", MFMA.format("v[20:21]")]
        body += step * products_of_a_word
    return body


def turns(text):
    return list(inner_turns(text, GcnReader()))


@pytest.fixture(scope="module")
def schedule():
    return render(BuildSpec.of("gpt-oss-20b", target="mi300x", weights="fp8", tuned=False)).schedule


def test_a_turn_goes_through_a_wait_once_and_through_all_masked_code():
    wait = [".Lwait:", "ds_read_b32 v53, v51", "s_cbranch_scc1 .Lfull", "s_sleep 0", "s_cbranch_scc0 .Lwait", ".Lfull:"]
    masked = ["s_cbranch_execz .Lstored", "ds_write_b32 v54, v40", ".Lstored:"]
    optional = ["s_cbranch_vccz .Lskipped", "v_mov_b32_e32 v55, 0", ".Lskipped:"]
    (turn,) = turns(loop("s_nop 0", *wait, *PLAIN, *masked, *optional))
    opcodes = [one.opcode for one in turn.code]
    assert [opcodes.count(name) for name in ("ds_read_b32", "s_sleep", "ds_write_b32", "v_mov_b32_e32")] == [1, 0, 1, 0]
    assert sorted(one.operands for one in turn.taken) == [".Lfull", ".Lloop", ".Lskipped"]


def test_only_the_innermost_loops_that_multiply_and_release_are_found():
    inner = [[f".L{name}:", *PLAIN, RELEASE, f"s_cbranch_scc1 .L{name}"] for name in "ab"]
    other = [".Lc:", *PLAIN, "s_cbranch_scc1 .Lc"]
    found = turns(loop(*PLAIN, *inner[0], *other, *inner[1]))
    assert [turn.code[-1].operands for turn in found] == [".La", ".Lb"]


@pytest.mark.parametrize(
    ("body", "cycles"),
    [
        (["v_add_f32_e32 v0, v1, v2", "s_add_i32 s0, s0, 1", "s_nop 2"], 4 + 4 + 12),
        ([MFMA.format("v[0:1]")] * 2, 32),
        ([MFMA.format("v[0:1]"), *["v_and_b32_e32 v2, v3, v4"] * 3], 16),
        ([MFMA.format("v[0:1]"), "v_pk_add_f32 v[2:3], v[4:5], v[6:7]"], 20),
        ([LOADS[0], "s_waitcnt lgkmcnt(0)"], 64 + 4),
        ([LOADS[0], LOADS[1], "s_waitcnt lgkmcnt(1)"], 64 + 4),
        ([LOADS[0], LOADS[1], "s_waitcnt lgkmcnt(0)"], 64 + 16 + 4),
        (["v_readfirstlane_b32 s0, v0", "s_add_i32 s1, s0, 1"], 20 + 4),
    ],
)
def test_the_cycles_of_one_wave(body, cycles):
    steps = GcnReader().steps(gcn.parse(listing(*body)), timing_of("gfx942"))
    assert turn_cycles(tuple(steps), Sharing(warps=1, simds=4, ports=2)) == cycles


def test_warps_take_turns_at_a_simd_and_at_shared_memory():
    arithmetic, load = (Step(4, (("vector", 4),)),), (Step(4, shared_cycles=16, awaits=(0,), signals=((0, 0),)),)
    assert [turn_cycles(arithmetic, Sharing(warps, 4, 2)) for warps in (4, 8)] == [4, 8]
    assert [turn_cycles(load, Sharing(4, 4, ports)) for ports in (2, 1)] == [32, 64]


def test_nvidia_stalls_and_scoreboards_come_from_the_binary():
    def encoded(stall, sets=7, waits=0):
        return ((stall | sets << 5 | 7 << 8 | waits << 11) << 105).to_bytes(16, "little")

    timing, code = timing_of("sm_90a"), sass.parse(listing("LDS R0, [R1]", "FADD R2, R0, R0", end=" ;"))

    def cycles(*text):
        return turn_cycles(tuple(SassReader(b"".join(text)).steps(code, timing)), Sharing(1, 4, 1))

    assert cycles(encoded(2, sets=3), encoded(5)) == 7
    assert cycles(encoded(2, sets=3), encoded(5, waits=1 << 3)) == 1 + timing.shared_latency + 5


def test_a_call_is_a_timeout_unless_it_goes_to_a_label():
    wait = ["@P0 BRA `(.L_x_2)", "CALL.REL.NOINC `($kernel$check_wait)", ".L_x_2:"]
    body = ["HMMA.16816.F32.BF16 R0, R4, R8, R0", "ATOMS.POPC.INC.32 RZ, [R9]", "@P1 CALL.REL.NOINC `(.L_x_3)"]
    text = listing(".L_x_1:", *wait, *body, "BRA `(.L_x_1)", ".L_x_3:", "EXIT", end=" ;")
    (turn,) = inner_turns(text, SassReader(b""))
    assert [one.guard for one in turn.code] == ["P0", "", "", "P1", ""]


@pytest.mark.parametrize(
    ("body", "weights", "stages"),
    [(PLAIN, "16-bit", 1), (decoded(4, 1), "fp8", 1), (decoded(4, 2), "mxfp4", 1), (decoded(2, 2), "mxfp4", 0.5)],
)
def test_the_weights_are_told_by_what_is_made_of_their_bytes(schedule, body, weights, stages):
    (found,) = [counted.loop for counted in count_loops(loop(*body), b"", schedule)]
    assert (found.weights, found.stages, found.scalar_spills) == (weights, stages, 0)


def test_the_budget_and_the_scalar_spills(schedule):
    text = "  /*fff0*/  v_writelane_b32 v60, s0, 0\n" + loop("v_readlane_b32 s0, v60, 0", *PLAIN)
    (counted,) = count_loops(text, b"", schedule)
    assert counted.loop.scalar_spills == 1
    assert counted.loop.allowed_cycles == round(schedule.grid.blocks * 16384 / 4.3e12 * 2.1e9)


def test_the_report_names_the_loop_that_is_over_and_the_one_that_spills():
    fits = InnerLoop("16-bit", 0x10, 60, 1.0, 600, 2000, 0)
    slow = replace(fits, weights="int4", offset=0x20, cycles=2500)
    head, *lines = loop_lines([fits, slow, replace(slow, offset=0x30, cycles=1500, scalar_spills=3)])
    assert "derived" in head and not list(loop_lines([]))
    assert lines == [
        "  16-bit: 600 in 1 loop; memory allows 2,000",
        "  int4: 1,500 to 2,500 in 2 loops; memory allows 2,000; the loop at 0x20 is 25% over; "
        "scalar spills: 3 in the loop at 0x30",
    ]


def test_derived_costs_replace_the_default_ones_but_not_fitted_ones():
    h200, mi300x = load_target("h200"), load_target("mi300x")
    assert dict(costs_for(mi300x)) == dict(h200.costs) | dict(mi300x.derived_costs) != dict(h200.costs)
    assert costs_for(mi300x.model_copy(update={"costs": h200.costs})) == h200.costs
    assert all(bool(target.costs) != bool(target.derived_costs) for target in bundled_targets())
