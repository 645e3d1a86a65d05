"""The install commands of errors and docs. `kernel/test_installs.py` runs them in real environments."""

import re
import shlex
import sys
import tomllib
from importlib import metadata

import pytest
from distributions import ROOT
from hatchling.metadata.core import ProjectMetadata
from hatchling.metadata.spec import construct_metadata_file_2_3
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement

from kogen import KogenError, extras
from kogen.cli import setup

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(params=["checkout", "installed"])
def install(request, monkeypatch):
    """A wheel, an sdist and a git URL all leave the same metadata, and no pyproject.toml."""
    if request.param == "installed":
        text = construct_metadata_file_2_3(ProjectMetadata(str(ROOT), PluginManager()))
        monkeypatch.setattr(extras, "PROJECT_FILE", None)
        monkeypatch.setattr(metadata, "requires", lambda name: re.findall(r"(?m)^Requires-Dist: (.*)", text))


def pins(lines):
    return {(one.name.lower().replace("_", "-"), *one.extras, one.specifier) for one in map(Requirement, lines)}


@pytest.mark.parametrize("extra", extras.EXTRAS)
def test_an_extras_command_has_this_interpreter_and_kogens_pins(install, extra):
    words, declared = shlex.split(extras.install_command(extra)), PROJECT["optional-dependencies"]
    expected = [line for line in declared[extra] if not line.startswith("kogen[")]
    expected += declared["serve"] if extra == "ray" else []
    assert words[:4] == [sys.executable, "-m", "pip", "install"] and pins(words[4:]) == pins(expected)


@pytest.mark.parametrize("package", ["nvidia-cuda-nvrtc", "nvidia-cuda-nvdisasm"])
def test_a_compiler_is_reinstalled_within_kogens_pin(install, package):
    *_, option, requirement = shlex.split(extras.reinstall_command(package))
    assert option == "--force-reinstall" and requirement.startswith(package)
    assert pins([requirement]) < pins(PROJECT["dependencies"])


@pytest.mark.parametrize(
    ("uv", "start"), [(True, "uv pip install --python '/my env/python' "), (False, "'/my env/python' -m ensurepip && ")]
)
def test_an_environment_without_pip(monkeypatch, uv, start):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr("shutil.which", lambda name: "/bin/uv" if uv else None)
    assert extras.install_command("tune").startswith(start)


def test_kogens_own_command_runs_this_install(monkeypatch, tmp_path):
    (tmp_path / "kogen").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shlex.split(extras.own_command("setup rocm")) == [sys.executable, "-m", "kogen", "setup", "rocm"]
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert extras.own_command("setup rocm") == "kogen setup rocm"


def test_doctor_does_not_take_a_folder_for_a_package(monkeypatch, tmp_path):
    (tmp_path / "a_users_folder").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(extras.EXTRAS, "ray", ("a_users_folder",))
    with pytest.raises(KogenError, match="a_users_folder is not installed; run `"):
        setup._libraries("ray")


def test_nothing_tells_the_user_to_get_kogen_from_pypi_or_a_compiler_unpinned():
    files = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), *(ROOT / "kogen").rglob("*.py")]
    wrong = re.compile(r"""pip install (-\S+ )*['"]?(kogen(?!\S* @ |[-\w])|nvidia-)""")
    assert wrong.search("pip install -U 'kogen[serve]'") and not wrong.search("pip install 'kogen[serve] @ git+URL'")
    assert [file.name for file in files if wrong.search(file.read_text())] == []
