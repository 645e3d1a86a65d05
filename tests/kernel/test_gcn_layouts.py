"""The simulator's cross-lane and matrix instructions, against AMD's description of them.

Source: "AMD Instinct MI300" Instruction Set Architecture: section 7.1.4 for MFMA, the DPP_CTRL table in section 13.3,
and the description of DS_SWIZZLE_B32. The expectations are its general formulas, not the simulator's special case.
"""

import ctypes
import math
import re
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

import kogen
from kogen.render.support import render_support
from kogen.runtime.simulator import SimulatedDevice
from kogen.target.loading import load_target

TARGET = load_target("mi300x")
LANES = np.arange(64)


class Argument(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64),)


def run_wave(body, words):
    """One wave runs `body`, in which `at` is the lane's own row of `words`."""
    words = np.ascontiguousarray(words, np.uint32)
    kernel = f"""
        struct Argument {{ u32* words; }};
        KERNEL(wave, 64, Argument) {{ u32* at = launch.words + {words.shape[1]} * thread_index(); {body} }}"""
    with closing(SimulatedDevice(TARGET, kogen.Simulation(seed=1))) as device:
        binary = device.compile(render_support("sim", TARGET) + kernel, TARGET.architecture)
        address = device.allocate(words.nbytes)
        device.upload(address, words)
        device.load(binary, "wave", 64).launch(Argument(address), 1)
        device.download(address, words)
    return words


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
    found = run_wave(body, np.repeat(LANES[:, None], len(cases) + 1, axis=1))
    assert dict(zip(cases, found.T[1:].tolist(), strict=True)) == {call: x.tolist() for call, x in cases.items()}


@pytest.mark.parametrize(("name", "type16"), [("bf16", ml_dtypes.bfloat16), ("fp16", np.float16)])
def test_mfma_has_the_documented_layout(name, type16):
    m = n = depth = 16
    blocks, height = 1, 4
    k_l = depth // (64 // (m * blocks))
    m_i = 64 // math.ceil(64 / (n * m // height)) // n
    a, b, c = np.random.default_rng(0).integers(-9, 10, (3, 16, 16))
    inputs, sums, expected = np.zeros((64, 2, 4), type16), np.zeros((64, 4), np.float32), np.zeros((64, 4), np.float32)
    for i, k in np.ndindex(m, depth):
        inputs[i + m * blocks * (k // k_l), :, k % k_l] = a[i, k], b[k, i]
    for i, j in np.ndindex(m, n):
        place = j + n * (i // height % m_i), i % height + height * (i // (height * m_i))
        sums[place], expected[place] = c[i, j], (a @ b + c)[i, j]
    body = (
        "gcn::Floats& c = *(gcn::Floats*)(at + 4);"
        f"c = gcn::mfma_16x16x16<Type16::{name}>(((u64*)at)[0], ((u64*)at)[1], c);"
    )
    found = run_wave(body, np.hstack([inputs.reshape(64, 8).view(np.uint32), sums.view(np.uint32)]))
    np.testing.assert_array_equal(found[:, 4:].view(np.float32), expected)


def test_amds_disassembler_reads_the_controls_as_they_are_meant():
    listing = kogen.build("llama-3.2-1b", "mi300x").listing
    controls = set(re.findall(r"quad_perm:\S+|row_ror:\d+|row_\w*mirror|row_sh\S+|swizzle\(.*\)", listing))
    quads = {"quad_perm:[1,0,3,2]", "quad_perm:[2,3,0,1]", "quad_perm:[3,2,1,0]"}
    assert controls == {*quads, "row_half_mirror", "row_ror:8", "swizzle(SWAP,16)"}
    assert "hwreg(HW_REG_XCC_ID, 0, 4)" in listing
