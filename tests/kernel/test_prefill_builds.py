"""Prefill through the real compilers, and the simulated matrix instruction under it."""

import ctypes
import re
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from architectures import hashed, unusual
from builds import with_fault
from checkpoints import CASES, EXAMPLES, EXPERT_CASES, SMOL, save_checkpoint
from combinations import in_turn
from int4_checkpoints import save_int4
from quantised_checkpoints import QUANTISED_CASES

import kogen
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.errors import ToolchainError
from kogen.render.prefill import render_prefill
from kogen.render.support import render_support
from kogen.resources import TEMPLATES
from kogen.runtime.simulator import SimulatedDevice
from kogen.schedule.prefill import plan_prefill
from kogen.target.loading import load_target
from kogen.toolchain.kernels import compile_prefill

VENDORS = ("h200", "mi300x")
# These differ from another case only in what takes few registers: rotary tables, biases, windows and multipliers.
ALIKE = (
    "llama-tied-fp16",
    "llama-biases-fp32-sharded",
    "llama-head-32-of-64",
    "mistral-window",
    "qwen2-two-classes",
    "mistral-long-window",
    "mixtral",
    "granitemoe",
)


def build(model, target, arch=None, fault=None):
    target = load_target(target)
    plan = plan_prefill(render(BuildSpec(model, target, arch=arch, tuned=False)).schedule)
    source = render_prefill(plan, target.isa.language, "a test")
    if fault:
        source = with_fault(source, *fault)
    return compile_prefill(source, plan)


@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize("model", ["llama-3.2-1b", pytest.param(SMOL, marks=[pytest.mark.full, pytest.mark.hub])])
def test_known_models_pass_the_binary_check(model, target):
    """test_every_target.py has the other shapes and targets."""
    usage = build(model, target).usage
    assert usage.registers > 0 and usage.spill_bytes == usage.stack_bytes == 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "target"),
    [(case, target) for case in CASES | EXPERT_CASES if case not in ALIKE for target in VENDORS]
    + in_turn(ALIKE, reversed(VENDORS)),
)
def test_odd_sizes_pass_the_binary_check(tiny, case, target):
    build(tiny(case), target)


@pytest.mark.full
@pytest.mark.parametrize(("case", "target"), [*in_turn(QUANTISED_CASES, VENDORS), ("fp8-with-fp4-experts", "mi300x")])
def test_quantised_weights_pass_the_binary_check(tiny_quantised, case, target):
    """Each encoding meets both compilers."""
    assert kogen.build(tiny_quantised(case)[0], target, prefill=True).resources.spill_bytes == 0


@pytest.mark.full
@pytest.mark.parametrize("target", VENDORS)
def test_act_order_passes_the_binary_check(tmp_path, target):
    """Its gather is a lambda, which NVRTC refuses if it is generic."""
    assert kogen.build(save_int4(tmp_path, "gptq-act-order")[0], target, prefill=True).resources.spill_bytes == 0


@pytest.mark.full
@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize(
    ("model", "tp"), [("llama-3.1-8b", 1), ("laneformer-2b", 8), ("qwen3-30b-a3b", 2), ("gpt-oss-120b", 8)]
)
def test_shapes_in_fp8_pass_the_binary_check(model, tp, target):
    assert kogen.build(model, target, tp, prefill=True, weights="fp8").resources.spill_bytes == 0


@pytest.mark.full
@pytest.mark.parametrize("target", VENDORS)
def test_other_graphs_pass_the_binary_check(tmp_path, target):
    build(save_checkpoint(tmp_path / "gpt2", "gpt2", n_embd=60, n_head=4, n_layer=2), target, EXAMPLES / "gpt2.py")
    for head_dim in (34, 96, 200, 256, 352):
        (tmp_path / "config.json").write_text(f'{{"head_dim": {head_dim}}}')
        build(tmp_path / "config.json", target, unusual)
    build(tmp_path / "config.json", target, hashed)


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "pattern", "replacement", "message"),
    [
        ("a100", r"copies.template land.*;", "", "layer_o_proj_product: copies that nothing waits for"),
        ("a100", r"if \(!idle\(output\)\)", "if (false)", "layer_o_proj_product: it has no HMMA"),
        ("mi300x", r"if \(!idle\(output\)\)", "if (false)", "layer_o_proj_product: it has no v_mfma"),
        ("a100", r"threads, 1\)", "threads, 2)", "layer_o_proj_product: it spills"),
        (
            "h200",
            r"kN>\(sums, a.at\[0\], tokens\);",
            r"\g<0> sums[0] *= 2;",
            "layer_o_proj_product: its wgmma are serialised",
        ),
        ("h200", r"    await_earlier_kernels\(\);", "", "layer_o_proj_product: it has no ACQBULK"),
        (
            "a100",
            r"DEVICE float reduce_quarters",
            "__device__ __noinline__ float reduce_quarters",
            "layer_attention: calls",
        ),
        ("mi300x", r"KERNEL\(layer_attention,", "KERNEL(other,", "layer_attention: the binary has no such kernel"),
    ],
)
def test_the_binary_check_names_the_phase(target, pattern, replacement, message):
    with pytest.raises(ToolchainError, match=message):
        build("llama-3.2-1b", target, fault=(pattern, replacement))


@pytest.mark.full
@pytest.mark.parametrize("hidden", [36, 128])
def test_products_of_one_or_two_steps_do_not_spill(tmp_path, hidden):
    build(save_checkpoint(tmp_path, "llama", hidden_size=hidden, intermediate_size=16, head_dim=64), "h200")


class Argument(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64),)


def test_the_simulated_mma_is_right_under_the_decode_kernels_sequence():
    """That sequence is known to work on the card, so this ties the simulator's layout to the hardware's."""
    target = load_target("h200")
    sequence = (TEMPLATES / "isa/ptx/inner_product.j2").read_text()
    sequence, count = re.subn(r"(?s)template <Type16 kType> DEVICE void mma.*?\n}\n", "", sequence)
    assert count == 1
    source = f"""{render_support("sim", target)}
        {(TEMPLATES / "isa/sim/ptx_mma.j2").read_text()}
        namespace card {{ {sequence} }}
        struct Argument {{ Words* words; }};
        template <Type16 kType> void multiply(Words* at) {{
          Words x;
          for (int pair = 0; pair < 4; ++pair) x.at[card::operand_word(pair)] = at[0].at[pair];
          card::Dots dots{{}};
          card::inner_product<kType>(dots, x, at[1]);
          *(Products*)at = card::finish(dots);
        }}
        KERNEL(warp, 32, Argument) {{
          multiply<Type16::bf16>(launch.words + 2 * thread_index());
          multiply<Type16::fp16>(launch.words + 2 * (32 + thread_index()));
        }}"""
    x, w = np.random.default_rng(0).integers(-9, 10, (2, 8, 32))
    lanes = np.hstack([x.reshape(32, 8), w.reshape(32, 8)])
    words = np.stack([lanes.astype(type16).view(np.uint32) for type16 in (ml_dtypes.bfloat16, np.float16)])
    with closing(SimulatedDevice(target, kogen.Simulation(seed=1))) as device:
        address = device.allocate(words.nbytes)
        device.upload(address, words)
        device.load(device.compile(source, target.architecture), "warp", 32).launch(Argument(address), 1)
        device.download(address, words)
    np.testing.assert_array_equal(words.view(np.float32)[:, :, :2].reshape(2, 8, 8), [x @ w.T] * 2)
