"""A driver or a card that cannot run the kernel is named first: by `doctor`, and before any download."""

import huggingface_hub
import pytest
from builds import invoke
from cuda_driver import Driver, Status

import kogen
from kogen.cli import setup as commands
from kogen.compiler.spec import BuildSpec
from kogen.runtime import cards, cuda

ADVICE = ("supports CUDA 12.4", "driver 580", "cuda-compat-13-0", "LD_LIBRARY_PATH")


@pytest.fixture
def driver(monkeypatch):
    fake = Driver()
    monkeypatch.setattr(cuda, "driver", fake)
    monkeypatch.setattr(cards, "_find_amd_card", lambda: None)
    return fake


@pytest.fixture
def cuda_12(driver, monkeypatch):
    driver._cuDriverGetVersion = lambda: [12040]
    for name in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, lambda *given, **named: pytest.fail("it asked the hub"))


def doctors_line(monkeypatch):
    monkeypatch.setattr(commands, "_PARTS", {"gpu": commands._PARTS["gpu"]})
    return invoke("doctor").stdout


@pytest.mark.parametrize(
    "line", ["run M hi", "chat M", "serve M --port 0", "verify M", "bench M", "profile M", "tune M"]
)
def test_a_cuda_12_driver_is_refused_before_any_download(cuda_12, monkeypatch, tmp_path, line):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    result = invoke(*line.replace("M", "owner/model").split())
    assert result.exit_code == 1 and all(words in result.stderr for words in ADVICE), result.stderr


def test_doctor_reports_a_cuda_12_driver(cuda_12, monkeypatch):
    line = doctors_line(monkeypatch)
    assert line.split()[:2] == ["gpu", "missing"] and all(words in line for words in ADVICE)


def test_a_cuda_12_driver_still_lets_one_build_for_its_card_and_simulate(cuda_12):
    assert BuildSpec("llama-3.2-1b").chosen_target.name == "h200" and cards.choose_card("sim") is None
    with pytest.raises(kogen.DeviceError, match="driver 580"):
        cards.open_device(cards.find_card())


def test_cuda_compat_on_a_card_that_does_not_take_it(driver, monkeypatch):
    driver._cuInit = lambda flags: Status.CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE
    assert "take cuda-compat out of LD_LIBRARY_PATH" in doctors_line(monkeypatch)


def test_doctor_reports_a_card_that_is_too_old(driver, monkeypatch):
    driver.gpus[0].major = 7
    line = doctors_line(monkeypatch)
    assert line.split()[1] == "missing" and "needs sm_80 or later" in line


def test_amd_graphics_without_rocm_does_not_hide_a_working_card(driver, monkeypatch):
    def unusable():
        raise kogen.ToolchainError("AMD targets need ROCm")

    monkeypatch.setattr(cards, "_find_amd_card", unusable)
    line = doctors_line(monkeypatch)
    assert line.split()[1] == "found" and "H200" in line and "need ROCm" in line
