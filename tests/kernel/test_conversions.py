"""The simulator's conversions of 4-bit and 8-bit floats, against the vendors' descriptions and ml_dtypes' values.

NVIDIA's PTX ISA, under `cvt`: of an e2m1x2 byte, the lower 4 bits go to the lower half of the result and the upper 4
to the upper. AMD's `v_cvt_scalef32_pk_*`, as LLVM's ROCDL dialect and HIP's amd_hip_ocp_fp.hpp describe them: the
selector picks a byte of FP4 or a half word of FP8, whose low code comes first; only the scale's exponent multiplies
them; and gfx950's FP8 is OCP's e4m3. gfx942 converts by `v_perm_b32`, which test_gcn_layouts.py covers.
"""

import ml_dtypes
import numpy as np
import pytest
from warps import run_warp

from kogen.encodings.mxfp4 import LARGEST_SCALE
from kogen.target.isa import GFX942

BF16 = ml_dtypes.bfloat16


def every_byte(lanes):
    """Eight bytes for each lane."""
    return np.random.default_rng(0).permutation(np.arange(8 * lanes).astype(np.uint8)).reshape(lanes, 8)


def e2m1(codes):
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
    return nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64)


def results(target, codes, calls):
    """[call, lane, word]. Each call gives the `Words` of `codes`, which is each of a lane's two words in turn."""
    body = "".join(
        f"for (int i = 0; i < 2; ++i) {{ const u32 codes = at[i]; ((Words*)at)[{1 + 2 * n} + i] = {call}; }}"
        for n, call in enumerate(calls)
    )
    words = np.pad(codes.view(np.uint32), ((0, 0), (0, 2 + 8 * len(calls))))
    found = run_warp(target, body, words, codes=True)[:, 4:]
    return np.ascontiguousarray(found.reshape(len(codes), len(calls), 8).swapaxes(0, 1))


def assert_same(words, type16, expected):
    found = words.view(type16).astype(np.float64)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_blackwell_converts_each_byte_low_code_first():
    codes = every_byte(32)
    (found,) = results("b200", codes, ["convert_e2m1(codes)"])
    assert_same(found, np.float16, e2m1(codes))


def test_gfx950_selects_a_pair_and_takes_only_the_exponent_of_the_scale():
    def pairs(name, count):
        return "Words{" + ", ".join(f"gcn::cvt_pk_{name}<{n % count}>(codes, 7.5f)" for n in range(4)) + "}"

    codes = every_byte(64)
    fp4, as_bf16, as_fp16 = results("mi355x", codes, [pairs("bf16_fp4", 4), pairs("bf16_fp8", 2), pairs("f16_fp8", 2)])
    assert_same(fp4, BF16, 4 * e2m1(codes))
    e4m3 = np.tile(codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64).reshape(64, 2, 4), 2).reshape(64, 16)
    assert_same(as_bf16, BF16, 4 * e4m3)
    assert_same(as_fp16, np.float16, 4 * e4m3)


@pytest.mark.parametrize(("target", "lanes", "gain"), [("b200", 32, 4), ("mi355x", 64, 2**-32)])
def test_4_bit_weights_come_out_exact(target, lanes, gain):
    codes = every_byte(lanes)
    calls = ["tiny_e2m1(codes)", "shifted_e2m1(codes, 254)", "scaled_e2m1(codes, 0x78f078f0)"]
    for found, factor in zip(results(target, codes, calls), (1, 2.0**127, 1.875 * 2.0**114), strict=True):
        assert_same(found, BF16, e2m1(codes) * factor / 2.0**126 / gain)


def test_gfx942_is_exact_for_every_code_with_every_scale():
    """A lane has all sixteen codes, and meets every 64th scale, as the encodings' templates pass them."""
    nibbles = np.random.default_rng(0).permuted(np.tile(np.arange(16, dtype=np.uint8), (64, 1)), axis=1)
    codes, scales = nibbles[:, ::2] | nibbles[:, 1::2] << 4, np.arange(256).reshape(4, 64, 1)
    values = e2m1(codes).reshape(64, 2, 8)[..., GFX942.fragment.e2m1_nibbles].reshape(64, 16)
    calls = [f"shifted_e2m1(codes, thread_index() + {first + 254 - LARGEST_SCALE})" for first in (0, 64, 128)]
    calls += [f"scaled_e2m1(codes, (thread_index() + {first}) * 0x00100010 + 0x70007000)" for first in scales[:, 0, 0]]
    found = results("mi300x", codes, calls).view(BF16).astype(np.float64).reshape(-1, 16)
    mxfp4 = values * 2.0 ** (scales - 127) * 4
    nvfp4 = values * (1 + scales % 8 / 8) * 2.0 ** (scales // 8 + 5)
    np.testing.assert_array_equal(found[: LARGEST_SCALE + 1], mxfp4.reshape(-1, 16)[: LARGEST_SCALE + 1])
    np.testing.assert_array_equal(found[3 * 64 :], nvfp4.reshape(-1, 16))


def test_gfx942_widens_every_byte_with_its_sign():
    codes = every_byte(64)
    both = "extend_signs(codes, 0), extend_signs(codes, 1)"
    (found,) = results("mi300x", codes, [f"Words{{{both}, {both}}}"])
    np.testing.assert_array_equal(
        found.view(np.int16), np.tile(codes.view(np.int8).reshape(64, 2, 4), 2).reshape(64, 16)
    )
