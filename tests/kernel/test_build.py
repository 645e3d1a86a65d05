"""Builds through NVRTC, and their cache."""

import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from combinations import cases

import kogen
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.ops.projection import lowering
from kogen.render import kernel, sources
from kogen.resources import TARGETS, TEMPLATES
from kogen.target.loading import load_target
from kogen.toolchain.cache import Binary, cached
from kogen.toolchain.nvrtc import compile_cuda


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KOGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("shape", cases(["llama-3.2-1b", "llama-3.1-8b", "qwen3-0.6b"], quick=["llama-3.1-8b"]))
def test_a_cold_build_is_quick_short_and_does_not_spill(cold_cache, shape):
    start = time.process_time()
    built = kogen.build(shape, target="h200")
    assert time.process_time() - start < 20
    unfiltered = render(BuildSpec(shape, load_target("h200"), knobs={"head_filter": "none"})).source
    assert built.source.count("\n") - unfiltered.count("\n") < 450
    # A plain request runs none of these sections, so a reader can pass over them.
    sections = re.split(r"(?m)^(?=// ---- )", unfiltered)
    optional = sum(text.count("\n") for text in sections if re.match("// ---- (Token masks|Log-probabilities)", text))
    assert 0 < optional < 250 and unfiltered.count("\n") - optional < 2900
    assert (built.resources.spill_bytes, built.resources.stack_bytes) == (0, 0)
    assert built.resources.registers == built.schedule.grid.launch_registers


@pytest.mark.full
def test_eight_rows_do_not_spill():
    assert kogen.build("llama-3.2-1b", target="h100", knobs={"rows": 8}).resources.spill_bytes == 0


def test_the_simulator_runs_the_same_source_below_the_prelude():
    """The head filter is left out, since it includes an instruction of its own."""
    built = render(BuildSpec("llama-3.2-1b", load_target("h200"), knobs={"head_filter": "none"}))
    marker = "// ---- The schedule ----"
    assert kernel.render_kernel(built.schedule, "sim", "").split(marker)[1] == built.source.split(marker)[1]


@pytest.mark.full
def test_an_edited_template_with_its_old_time_is_rebuilt(tiny, tmp_path, monkeypatch):
    shutil.copytree(TEMPLATES, tmp_path / "templates")
    monkeypatch.setattr(sources._environment().loader, "searchpath", [str(tmp_path / "templates")])
    before = kogen.build(tiny("llama"), target="h200").binary
    prelude = tmp_path / "templates" / "isa" / "ptx" / "prelude.j2"
    times = prelude.stat()
    prelude.write_text(prelude.read_text().replace("kSpinsPerCheck = 256", "kSpinsPerCheck = 512"))
    os.utime(prelude, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert kogen.build(tiny("llama"), target="h200").binary != before


def test_the_cache_compiles_once_and_again_after_damage(cold_cache):
    calls = []

    def compile_it():
        calls.append(1)
        time.sleep(0.2)
        return Binary(b"\0code", "log")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: cached(["a"], compile_it), range(2))) == [Binary(b"\0code", "log")] * 2
    assert len(calls) == 1
    (entry,) = (file for file in cold_cache.iterdir() if not file.suffix)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cached(["a"], compile_it).code == b"\0code" and len(calls) == 2
    assert cached(["a", "another option"], compile_it) and len(calls) == 3


def test_a_cache_that_cannot_be_written_is_passed_by(cold_cache, caplog):
    cold_cache.write_text("a file")
    assert cached(["a"], lambda: Binary(b"code", "")).code == b"code"
    assert "KOGEN_CACHE" in caplog.text


def test_compiler_errors_are_kogen_errors(tiny, monkeypatch):
    with pytest.raises(kogen.ToolchainError, match="undefined"):
        compile_cuda("__global__ void f() { missing(); }", "sm_90a")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(kogen.ToolchainError, match="no-such-compiler was not found"):
        kogen.load(tiny("llama"), device="sim")


@pytest.mark.full
def test_defaults_that_spill_give_way_to_lighter_ones(monkeypatch, caplog):
    monkeypatch.setattr(lowering, "_PROJECTION_REGISTERS", -100)
    monkeypatch.setattr(lowering, "_MAX_HELD_STAGES", 12)
    built = kogen.build("llama-3.2-1b", "h200")  # It has tuned knobs, which spill too.
    assert built.resources.spill_bytes == 0 and "held_stages=0" in str(built.schedule)
    assert "the default knobs spill" in caplog.text and "--set held_fragments=" in built.source.splitlines()[0]
    assert "--no-tuned" in built.source.splitlines()[0] and "do not fit" not in caplog.text
    heavy = {"held_fragments": 4, "held_stages": 12, "attention_slices": 1, "register_use": "auto"}
    with pytest.raises(kogen.ToolchainError, match="it spills"):
        kogen.build("qwen3-0.6b", "a100", knobs=heavy)


def test_the_banner_does_not_pass_an_edited_descriptor_off_as_the_bundled_one(tmp_path):
    (tmp_path / "card.yaml").write_text((TARGETS / "h200.yaml").read_text().replace("sms: 132", "sms: 100"))
    assert "<the descriptor of h200>" in render(BuildSpec("qwen3-0.6b", load_target(tmp_path / "card.yaml"))).source
