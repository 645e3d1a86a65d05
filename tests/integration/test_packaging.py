"""What an install holds and needs. `kernel/test_installs.py` runs real ones."""

import email
import os
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import pytest
from builds import invoke
from distributions import ROOT, build_distribution
from packaging.requirements import Requirement

import kogen
from kogen.cli import main
from kogen.extras import EXTRAS, install_command
from kogen.toolchain import hiprtc, rocm

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, and unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    with tarfile.open(build_distribution("sdist", ROOT, folder)) as sdist:
        sdist.extractall(folder / "source", filter="data")
    with zipfile.ZipFile(build_distribution("wheel", next((folder / "source").iterdir()), folder)) as built:
        built.extractall(folder / "site")
    return folder / "site"


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in found}


def python(script, **options):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, **options)


def test_the_wheel_has_the_package_and_its_data_and_nothing_else(wheel):
    data = {f"data/{part}/{name}" for part in ("templates", "targets", "tuned") for name in files_in(ROOT / part)}
    assert files_in(wheel / "kogen") == files_in(ROOT / "kogen") | data
    assert {path.name for path in wheel.iterdir()} == {"kogen", f"kogen-{PROJECT['version']}.dist-info"}


def test_the_base_install_asks_for_no_extras_package(wheel):
    described = email.message_from_bytes(next(wheel.glob("*.dist-info/METADATA")).read_bytes())
    base = {Requirement(line).name for line in described.get_all("Requires-Dist") if "extra ==" not in line}
    assert "numpy" in base and not base & {"hip-python", "py-rattler", "optuna", "torch"}
    assert set(EXTRAS) <= set(described.get_all("Provides-Extra"))


def test_the_unpacked_wheel_finds_its_data_with_no_extra(wheel, tmp_path):
    absent = [name for modules in EXTRAS.values() for name in modules]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import kogen.cli; print(kogen.__file__);"
        "[kogen.cli.main([name, '--help'], standalone_mode=False) for name in kogen.cli.main.commands];"
        "kogen.cli.main('plan qwen3-0.6b --target h100 -o plan.svg'.split())"
    )
    done = python(script, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(wheel)})
    assert done.stdout.startswith(str(wheel)) and "using the shipped qwen3-0.6b-h100.yaml" in done.stderr
    assert all(f" {name} [OPTIONS]" in done.stdout for name in main.commands)
    assert "<svg" in (tmp_path / "plan.svg").read_text()


def test_help_and_the_version_load_no_compiler():
    script = (
        "import sys, kogen.cli; [kogen.cli.main([flag], standalone_mode=False) for flag in ('--help', '--version')];"
        "print({'numpy', 'pydantic', 'jinja2', 'cuda'} & set(sys.modules))"
    )
    assert python(script, cwd=ROOT).stdout.endswith(f"version {PROJECT['version']}\nset()\n")


def test_every_public_name_loads():
    assert [getattr(kogen, name).__name__ for name in kogen.__all__] == kogen.__all__
    assert set(kogen.__all__) <= set(dir(kogen)) and not hasattr(kogen, "absent")


def test_each_missing_extra_names_its_command(tmp_path, monkeypatch):
    for name in (name for modules in EXTRAS.values() for name in modules):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(hiprtc, "_libraries", hiprtc._libraries.__wrapped__)
    monkeypatch.setattr("kogen.cli.tuning._choose_harness", lambda device, target: (None, None))
    monkeypatch.setattr(rocm, "find_rocm", lambda: None)
    assert f"`{install_command('tune')}`" in invoke("tune", "qwen3-0.6b").stderr
    with pytest.raises(kogen.ToolchainError, match=r"`\S+ -m pip install 'hip-python.* && .*kogen setup rocm`"):
        hiprtc.version()
    monkeypatch.setattr(rocm, "find_rocm", lambda: rocm.Rocm(tmp_path, fetched=False))
    monkeypatch.setattr("kogen.cli.setup.compile_simulated", lambda *source: None)
    report = invoke("doctor").stdout
    assert all(f"`{install_command(extra)}`" in report for extra in EXTRAS)
