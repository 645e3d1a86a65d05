"""AMD's own ROCm 6 has an older clang than the ROCm that kogen fetches. Every kind of kernel must pass on it."""

import clang18
import pytest
from builds import save_config, with_fault

import kogen
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.models.shapes import SHAPES
from kogen.render.kernel import render_kernel
from kogen.render.support import render_support
from kogen.target.loading import load_target
from kogen.toolchain import code_object, hiprtc
from kogen.toolchain.check import gcn
from kogen.toolchain.kernels import compile_kernel, compile_source

LARGER_TWINS = ("llama-3.1-70b", "gpt-oss-120b", "deepseek-v4-pro")  # Each has the tasks of a smaller shape.
KINDS = [
    ("llama-3.2-1b", {"batch": 4, "speculate": "lookup", "weights": "fp8"}),
    ("llama-3.2-1b", {"draft": "llama-3.2-1b"}),
    ("llama-3.2-1b", {"tp": 8, "shared_gpu": True}),
    ("llama-3.2-1b", {"tp": 2, "batch": 8, "speculate": "lookup"}),
    ("llama-3.2-1b", {"knobs": {"exchange": "counter", "rows": 4}}),
    ("llama-3.1-8b", {"weights": "fp8"}),
    ("laneformer-2b", {"tp": 8}),
    ("laneformer-2b", {"tp": 8, "prefill": True}),
    ("gpt-oss-20b", {"batch": 4}),
    ("gpt-oss-20b", {"prefill": True}),
    ("qwen3-30b-a3b", {"tp": 2, "prefill": True, "weights": "fp8"}),
    ("deepseek-v3", {"tp": 8, "speculate": "mtp"}),
]


@pytest.fixture
def on_clang_18(monkeypatch):
    monkeypatch.setattr(hiprtc, "compile_hip", clang18.compile_hip)


def assert_passes(model, **options):
    """`build` raises unless the binary passes the check."""
    built = kogen.build(model, "mi300x", **options)
    assert b"clang version 18." in built.binary and "v_mfma" in built.listing


def test_the_support_kernels_compile(on_clang_18):
    code = compile_source(render_support("hip", load_target("mi300x")), "gfx942").code
    kernels = code_object.kernels(code)
    assert b"clang version 18." in code and {"fill_random", "read_plain"} <= set(kernels)
    for name in kernels:
        assert not list(gcn.code_faults(gcn.parse(code_object.disassemble(code, "gfx942", name))))


def test_a_small_kernel_passes_the_check(on_clang_18, tmp_path):
    assert_passes(save_config(tmp_path / "config.json"), tp=2)


@pytest.mark.full
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape not in LARGER_TWINS])
def test_every_kind_of_bundled_shape_passes_the_check(on_clang_18, shape):
    assert_passes(shape, tp=8 if shape.startswith(("deepseek-v3", "deepseek-v4")) else 1)


@pytest.mark.full
@pytest.mark.parametrize(("model", "options"), KINDS, ids=str)
def test_every_kind_of_kernel_passes_the_check(on_clang_18, model, options):
    assert_passes(model, **options)


@pytest.mark.full
def test_a_profiled_kernel_in_fp16_passes_the_check(on_clang_18, tmp_path):
    schedule = render(BuildSpec(save_config(tmp_path / "config.json", dtype="float16"), load_target("mi300x"))).schedule
    compiled = compile_kernel(render_kernel(schedule, "hip", "a test", profile=True), schedule)
    assert b"clang version 18." in compiled.code and "v_mfma_f32_16x16x16_f16" in compiled.listing


@pytest.mark.full
def test_clang_19_without_the_buffer_builtins_passes_the_check():
    """As in AMD's ROCm 6.4, which was cut from LLVM before they came."""
    rendered = render(BuildSpec("llama-3.2-1b", load_target("mi300x")))
    source = with_fault(rendered.source, r"#if __has_builtin\(\w+\)", "#if 0")
    assert compile_kernel(source, rendered.schedule).usage.spill_bytes == 0
