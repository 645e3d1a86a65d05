"""The simulator's cross-lane and matrix instructions, against AMD's description of them.

Source: "AMD Instinct MI300" Instruction Set Architecture: section 7.1.4 for MFMA, the DPP_CTRL table in section 13.3,
and the descriptions of DS_SWIZZLE_B32 and V_PERM_B32. The expectations are its general formulas, not the simulator's
special case. The CDNA 4 manual has the same formulas in the same section, for gfx950's MFMA of twice the depth.
"""

import math
import re

import ml_dtypes
import numpy as np
import pytest
from warps import run_warp

import kogen

LANES = np.arange(64)


def dpp_source(control):
    if control <= 0xFF:
        return (LANES & 0x3C) + (control >> LANES % 4 * 2 & 3)
    if control <= 0x12F:
        return np.where(control & 15 <= LANES & 15, LANES - (control & 15), LANES + 16 - (control & 15))
    size = {0x140: 16, 0x141: 8}[control]
    return LANES // size * size + size - 1 - LANES % size


def test_cross_lane_instructions_read_the_documented_lanes():
    cases = {f"gcn::dpp<{c}>(at[0])": dpp_source(c) for c in (0xB1, 0x4E, 0x1B, 0x93, 0x121, 0x128, 0x140, 0x141)}
    for and_mask, or_mask, xor_mask in ((31, 0, 16), (0b10110, 0b00001, 0b01100)):
        pattern = and_mask | or_mask << 5 | xor_mask << 10
        cases[f"gcn::ds_swizzle<{pattern}>(at[0])"] = ((LANES & 31 & and_mask | or_mask) ^ xor_mask) | LANES & 32
    cases["gcn::ds_bpermute(4 * (5 * at[0] + 3), at[0])"] = (5 * LANES + 3) % 64
    cases |= {f"shuffle_xor(at[0], {1 << bit})": LANES ^ 1 << bit for bit in range(6)}
    body = " ".join(f"at[{n + 1}] = {call};" for n, call in enumerate(cases))
    found = run_warp("mi300x", body, np.repeat(LANES[:, None], len(cases) + 1, axis=1))
    assert dict(zip(cases, found.T[1:].tolist(), strict=True)) == {call: x.tolist() for call, x in cases.items()}


def test_perm_reads_every_selector_as_documented():
    pool = np.random.default_rng(0).integers(0, 256, (64, 8), np.uint8)
    choices = np.hstack([pool, (pool[:, 1::2] >> 7) * 0xFF, np.zeros((64, 1)), np.full((64, 243), 0xFF)])
    selectors = np.stack([LANES % 16, 8 + LANES % 4, (LANES + 5) % 16, 4 * LANES + 3], axis=1).astype(np.uint8)
    found = run_warp("mi300x", "at[2] = gcn::perm(at[1], at[0], at[2]);", np.hstack([pool, selectors]).view(np.uint32))
    np.testing.assert_array_equal(found.view(np.uint8)[:, 8:], np.take_along_axis(choices, selectors, axis=1))


@pytest.mark.parametrize(("target", "depth", "operand"), [("mi300x", 16, "gcn::WordPair"), ("mi355x", 32, "Words")])
@pytest.mark.parametrize(("name", "type16"), [("bf16", ml_dtypes.bfloat16), ("fp16", np.float16)])
def test_mfma_has_the_documented_layout(name, type16, target, depth, operand):
    m = n = 16
    blocks, height = 1, 4
    k_l = depth // (64 // (m * blocks))
    m_i = 64 // math.ceil(64 / (n * m // height)) // n
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-9, 10, shape) for shape in ((m, depth), (depth, n), (m, n)))
    inputs, (sums, expected) = np.zeros((64, 2, k_l), type16), np.zeros((2, 64, 4), np.float32)
    for i, k in np.ndindex(m, depth):
        inputs[i + m * blocks * (k // k_l), :, k % k_l] = a[i, k], b[k, i]
    for i, j in np.ndindex(m, n):
        place = j + n * (i // height % m_i), i % height + height * (i // (height * m_i))
        sums[place], expected[place] = c[i, j], (a @ b + c)[i, j]
    body = (
        f"gcn::Floats& c = *(gcn::Floats*)(at + {k_l});"
        f"c = gcn::mfma_16x16x{depth}<Type16::{name}>((({operand}*)at)[0], (({operand}*)at)[1], c);"
    )
    found = run_warp(target, body, np.hstack([inputs.reshape(64, -1).view(np.uint32), sums.view(np.uint32)]))
    np.testing.assert_array_equal(found[:, k_l:].view(np.float32), expected)


def test_amds_disassembler_reads_the_controls_as_they_are_meant():
    listing = kogen.build("llama-3.2-1b", "mi300x").listing
    controls = set(re.findall(r"quad_perm:\S+|row_ror:\d+|row_\w*mirror|row_sh\S+|swizzle\(.*\)", listing))
    quads = {"quad_perm:[1,0,3,2]", "quad_perm:[2,3,0,1]", "quad_perm:[3,2,1,0]"}
    assert controls == {*quads, "row_half_mirror", "row_ror:8", "swizzle(SWAP,16)"}
    assert "hwreg(HW_REG_XCC_ID, 0, 4)" in listing
