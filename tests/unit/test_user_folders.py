"""The documented places of the cache, the fetched ROCm and the studies."""

import pwd

import pytest

from kogen.cli import hardware
from kogen.target.card import Card
from kogen.toolchain.cache import Binary, cache_folder, cached
from kogen.toolchain.rocm import FETCHED_VERSION, fetched_folder, has_fetched_rocm
from kogen.tune.storage import state_folder


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("KOGEN_CACHE", "XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("find", "variable", "default", "below"),
    [
        (cache_folder, "XDG_CACHE_HOME", ".cache", "kogen"),
        (fetched_folder, "XDG_DATA_HOME", ".local/share", f"kogen/rocm-{FETCHED_VERSION}"),
        (state_folder, "XDG_STATE_HOME", ".local/state", "kogen/studies"),
    ],
)
def test_a_folder_follows_its_variable_or_else_the_home(tmp_path, monkeypatch, find, variable, default, below):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "")
    assert find() == tmp_path / default / below
    monkeypatch.setenv(variable, str(tmp_path / "chosen"))
    assert find() == tmp_path / "chosen" / below
    assert not list(tmp_path.iterdir())


def test_an_account_without_a_home_can_still_compile(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert not has_fetched_rocm()
    assert cached(["a"], lambda: Binary(b"code", "")).code == b"code" and "KOGEN_CACHE" in caplog.text
    assert not list(tmp_path.iterdir())


def test_an_account_without_a_home_gets_the_doctors_report(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(
        hardware, "find_card", lambda: Card("NVIDIA H200", "sm_90", 132, 232448, 65536, 60 << 20, 141 << 30)
    )
    monkeypatch.setattr(hardware.Examination, "run", lambda self: [])
    hardware.examine_to(tmp_path, force=False, as_json=False, parts={})
    assert "PASS" in (tmp_path / hardware.REPORT).read_text()
