"""`doctor` names the ROCm that is loaded, and calls it found only if it compiles the prelude."""

import json
import os
import subprocess
import sys

import pytest

from kogen import ToolchainError
from kogen.cli import setup as commands
from kogen.target.card import Card
from kogen.toolchain import rocm, trial

# The line of `doctor`, and the files of ROCm that the process has mapped.
REPORT = """if True:
    import json, re
    from kogen.cli import setup
    print(json.dumps([setup._rocm(), re.findall(r"/\\S*libhiprtc\\.so\\S*", open("/proc/self/maps").read())]))
"""
# As in AMD's wheels, a library has only its versioned name, and `find_libraries` gives a list of paths.
ROCM_SDK = """
from pathlib import Path

def find_libraries(name):
    found = sorted((Path(__file__).parent / "_rocm_sdk_core/lib").glob(f"lib{name}.so.*"))
    if not found:
        raise %s(name)
    return found[:1]
"""


def pip_rocm(site, libraries=rocm.LIBRARIES, error="ModuleNotFoundError"):
    """hiprtc is a copy, so that the process's map tells it from the original."""
    real, folder = rocm.require_rocm().folder / "lib", site / "_rocm_sdk_core"
    (folder / "lib").mkdir(parents=True)
    (site / "rocm_sdk.py").write_text(ROCM_SDK % error)
    for file in real.glob("*.so.*"):
        name = file.name.removeprefix("lib").partition(".so")[0]
        if name == "hiprtc":
            (folder / "lib" / file.name).write_bytes(file.read_bytes())
        elif name in libraries or name not in rocm.LIBRARIES:
            (folder / "lib" / file.name).symlink_to(file)
    return folder


def report(site, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *sys.path]), **variables}
    done = subprocess.run([sys.executable, "-c", REPORT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("beside_another", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_rocm_from_pip_is_the_one_that_is_named(tmp_path, beside_another):
    folder, other = pip_rocm(tmp_path), str(rocm.require_rocm().folder)
    line, mapped = report(tmp_path, ROCM_PATH=other * beside_another, XDG_DATA_HOME=str(tmp_path))
    assert mapped and all(file.startswith(str(folder)) for file in mapped)
    assert f" in {folder} (from pip)" in line and line.endswith("compiles the prelude for gfx942")
    assert (f"prefers to ROCM_PATH ({other})" in line) == beside_another


@pytest.mark.full
def test_a_library_that_comes_from_elsewhere_is_named_too(tmp_path):
    folder = pip_rocm(tmp_path, libraries=["hiprtc", "amd_comgr"])
    line, _ = report(tmp_path)
    assert f" in {rocm.require_rocm().folder} " in line and f", with {folder}/lib/libhiprtc.so" in line


def test_a_damaged_rocm_from_pip_is_an_error_with_a_way_out(tmp_path, monkeypatch):
    pip_rocm(tmp_path, libraries=["hiprtc"], error="FileNotFoundError")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with pytest.raises(ToolchainError, match=r"from pip cannot find its amd_comgr.* uninstall"):
            rocm.find_rocm()
    finally:
        del sys.modules["rocm_sdk"]


def test_a_compiler_that_rejects_the_prelude_is_not_called_found(monkeypatch):
    render = trial.render_support
    monkeypatch.setattr(trial, "render_support", lambda *given: render(*given).replace("_s_sleep", "_s_slumber"))
    with pytest.raises(ToolchainError, match=r"does not compile the prelude for gfx942 \(.*undeclared .*_s_slumber"):
        commands._rocm()


def test_a_compiler_that_ends_its_process_does_not_end_doctor(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'Unable to add internal header'); os._exit(9)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ToolchainError, match=r"does not compile the prelude .*Unable to add internal header"):
        commands._rocm()


def test_the_prelude_is_tried_for_the_card_that_is_present(monkeypatch):
    card = Card("AMD Instinct", "gfx99f", 256, 65536, None, 4 << 20, 288 << 30)
    monkeypatch.setattr(commands, "find_card", lambda vendor: card)
    with pytest.raises(ToolchainError, match="does not know gfx99f"):
        commands._rocm()
