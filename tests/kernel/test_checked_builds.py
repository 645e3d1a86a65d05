"""Real kernels pass the binary check."""

import struct

import pytest
from builds import with_fault
from checkpoints import CASES
from click.testing import CliRunner
from combinations import cases, in_turn

import kogen
from kogen.cli import main
from kogen.compiler.parallelism import Parallelism
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.models.shapes import SHAPES
from kogen.target.loading import load_target
from kogen.toolchain.kernels import compile_kernel

EM_AMDGPU, MACH_GFX942 = 224, 0x4C  # From the ELF header section of LLVM's AMDGPU guide.


def assert_gfx942(code):
    (machine,), (flags,) = struct.unpack_from("<H", code, 18), struct.unpack_from("<I", code, 48)
    assert (code[:4], machine, flags & 0xFF) == (b"\x7fELF", EM_AMDGPU, MACH_GFX942)


def gpus(shape):
    return 8 if shape.startswith(("llama-3.1-70b", "deepseek-v3", "deepseek-v4")) else 1


def test_a_build_for_mi300x_gives_a_gfx942_code_object():
    built = kogen.build("qwen3-0.6b", target="mi300x")
    assert_gfx942(built.binary)
    assert built.resources.compiler.startswith("hiprtc") and "v_mfma_f32_16x16x16_bf16" in built.listing
    assert (built.resources.spill_bytes, built.resources.stack_bytes) == (0, 0)


@pytest.mark.parametrize("shape", cases(SHAPES, quick=["qwen3-0.6b"]))
def test_every_bundled_shape_gives_a_listing_for_h200(shape):
    listing = kogen.build(shape, target="h200", tp=gpus(shape)).listing
    assert ("STG.E.64.STRONG.SYS" in listing or "STG.E.128.STRONG.SYS" in listing) == (
        gpus(shape) > 1 or "lane" in shape
    )
    assert "sm_90a" in listing and "HMMA" in listing and "LDG.E.128.STRONG.GPU" in listing


@pytest.mark.full
def test_a_bare_build_for_mi300x(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["build", "--target", "mi300x"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (code,) = tmp_path.glob("build/laneformer-2b-mi300x-tp8/*.hsaco")
    assert_gfx942(code.read_bytes())


SEVERAL = [
    {"batch": 4, "speculate": "lookup"},
    {"batch": 8},
    {"draft": "qwen3-0.6b"},
    {"tp": 8, "shared_gpu": True},
    {"tp": 2, "batch": 8, "speculate": "lookup"},
    {"tp": 4, "prefill": True},
]


@pytest.mark.parametrize("target", [pytest.param("h200", marks=pytest.mark.full), "mi300x"])
@pytest.mark.parametrize("options", cases(SEVERAL, quick=[{"batch": 4, "speculate": "lookup"}]), ids=str)
def test_kernels_for_several_tokens_and_ranks_pass_the_check(target, options):
    assert kogen.build("llama-3.2-1b", target, **options).resources.spill_bytes == 0


SHARED_EXPERTS = [
    ("mixtral", {"tp": 2}),
    ("gpt-oss", {"tp": 2}),
    ("gpt-oss", {"tp": 4, "batch": 4, "speculate": "lookup"}),
    ("qwen3-moe", {"tp": 8}),
    ("fp8-blocks", {"tp": 2}),
    ("fp8-whole", {"tp": 2}),
    ("fp8-with-fp4-experts", {"tp": 2}),
    ("deepseek-v3", {"tp": 4}),
    ("deepseek-v4", {"tp": 2}),
]


@pytest.mark.parametrize(("case", "options"), cases(SHARED_EXPERTS, quick=[("mixtral", {"tp": 2})]), ids=str)
def test_ranks_with_experts_that_share_a_gpu_do_not_spill(tiny, tiny_quantised, case, options):
    folder = tiny_quantised(case)[0] if case.startswith("fp8") else tiny(case)
    assert kogen.build(folder, "h200", shared_gpu=True, **options).resources.spill_bytes == 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "shared", "old", "new", "message"),
    [
        (
            "h200",
            False,
            r'sys(.global.u32 \[%0\], %1;" ::"l"\(to \+ at)',
            r"gpu\1",
            "publish_peer that are not STRONG.SYS",
        ),
        ("mi300x", False, r"load_dword<kSc0 \| kSc1>", "load_dword<kSc1>", "make poll_peer that instruction"),
        ("mi300x", True, r"__attribute__\(\(address_space\(4\)\)\) (T\* place)", r"\1", "flat accesses"),
    ],
)
def test_a_link_with_the_wrong_access_fails_the_check(tiny, target, shared, old, new, message):
    rendered = render(BuildSpec(tiny("llama"), load_target(target), parallel=Parallelism(2, shared_gpu=shared)))
    with pytest.raises(kogen.ToolchainError, match=message):
        compile_kernel(with_fault(rendered.source, old, new), rendered.schedule)


@pytest.mark.full
def test_knobs_that_spill_are_a_build_error():
    lightest = {"held_stages": 0, "attention_slices": 1, "register_use": "auto"}  # Nothing is left to fall back to.
    with pytest.raises(kogen.ToolchainError, match=r"it spills .* lower warps \(now 16\)"):
        kogen.build("qwen3-0.6b", target="h200", knobs={"warps": 16, "held_fragments": 32, **lightest})


OWN_HEADS = ("llama", "qwen2-14-over-2", "qwen3-two-classes", "qwen3-head-128")  # Rows multiply their registers.


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "rows"),
    [(case, rows) for case in OWN_HEADS for rows in (1, 8)]
    + in_turn([case for case in CASES if case not in OWN_HEADS], (1, 8)),
)
def test_the_check_raises_no_false_alarm_on_any_family(tiny, case, rows):
    assert_gfx942(kogen.build(tiny(case), target="mi300x", knobs={"rows": rows}).binary)
