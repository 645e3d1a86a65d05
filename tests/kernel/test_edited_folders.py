"""The commands that run a build folder run its source as it was edited."""

import json

import pytest
from builds import invoke, snapshot, with_fault

import kogen
from kogen.cli import measuring, profiling
from kogen.profile import measurement

# Each RMS norm of a projection multiplies by this.
SCALE = r"\* op::rsqrt\("
WRONG_SCALE, SAME_SCALE = "* 3.0f * op::rsqrt(", "* 1.0f * op::rsqrt("


@pytest.fixture
def folder(tiny, device, tmp_path):
    """Builds for the card that is present, or for the simulator with few blocks."""

    def write(target=None, **options):
        knobs = {"blocks": 4} if device == "sim" else {}
        kogen.build(tiny("llama"), target, knobs=knobs, **options).write(tmp_path / "mine")
        return tmp_path / "mine"

    return write


def change(folder, pattern, replacement):
    (source,) = [path for path in folder.iterdir() if path.suffix in (".cu", ".hip")]
    source.write_text(with_fault(source.read_text(), pattern, replacement))


def verify(folder, device):
    result = invoke("verify", folder, "--tokens", 12, "--device", device, "--json")
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def reply(model, device):
    result = invoke("run", model, "1 2 3 4 5", "--ids", "--max-tokens", 6, "--device", device)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.mark.full_on_cpu
def test_a_harmless_edit_passes_and_verify_finds_a_fault(folder, tiny, device):
    mine = folder()
    change(mine, SCALE, SAME_SCALE)
    before = snapshot(mine)
    assert verify(mine, device)["passed"] and reply(mine, device) == reply(tiny("llama"), device)
    assert "--force" in invoke("build", tiny("llama"), "-o", mine).stderr
    assert snapshot(mine) == before
    change(mine, r"\* 1.0f \* op::rsqrt\(", WRONG_SCALE)
    found = verify(mine, device)
    assert not found["passed"] and found["first_difference"]["region"] == "layer 0"


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "pattern", "replacement"),
    [
        ({"batch": 2}, SCALE, WRONG_SCALE),
        ({"prefill": True}, rf"(?s)((?:{SCALE}.*?){{2}})(?={SCALE})", r"\1* -9.0f "),  # The third scales the values.
    ],
    ids=["batch", "prefill"],
)
def test_other_kernels_run_as_edited_even_for_one_short_request(folder, tiny, device, options, pattern, replacement):
    mine, sound = folder(**options), reply(tiny("llama"), device)
    assert verify(mine, device)["passed"] and reply(mine, device) == sound
    change(mine, pattern, replacement)
    assert not verify(mine, device)["passed"]
    assert reply(mine, device) != sound


@pytest.mark.full
def test_an_amd_source_runs_in_the_simulator(tiny, tmp_path):
    kogen.build(tiny("llama"), "mi300x", knobs={"blocks": 8}).write(tmp_path)
    assert verify(tmp_path, "sim")["passed"]
    change(tmp_path, SCALE, WRONG_SCALE)
    assert not verify(tmp_path, "sim")["passed"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("oops();", "oops"),
        ("volatile int many[64]; many[launch.context % 64] = 1; b.shared.gate = many[thread % 64];", "binary check"),
        ("b.shared.gate = __clz(thread);", "not for the simulator"),
    ],
    ids=["syntax", "stack", "intrinsic"],
)
def test_an_edited_source_is_compiled_and_checked_for_its_target(tiny, tmp_path, code, message):
    kogen.build(tiny("llama"), "h200", knobs={"blocks": 4}).write(tmp_path)
    change(tmp_path, r"  serve\(b\);\n", rf"\g<0>{code}\n")
    result = invoke("verify", tmp_path, "--device", "sim")
    assert result.exit_code == 1 and "kernel.cu" in result.stderr and message in result.stderr


@pytest.mark.full
def test_profile_and_bench_time_the_edited_source(folder, device, tmp_path, monkeypatch):
    for module in (profiling, measuring):
        monkeypatch.setattr(module, "require_gpu", lambda *_: None)
    monkeypatch.setattr(measurement, "PLAIN_TOKENS", 2)
    monkeypatch.chdir(tmp_path)
    mine, few = folder(), ("--device", device, "--position", 3)
    result = invoke("profile", mine, *few, "--json")
    assert json.loads(result.stdout)["trace"] == "profiles/mine/trace.json"
    assert json.loads(result.stdout)["with_marks"]["us_per_token"] > 0
    change(mine, SCALE, "* INFINITE * 0.0f * op::rsqrt(")
    for command in (("profile",), ("bench", "--tokens", 2, "--repeats", 1)):
        assert "finite" in invoke(*command, mine, *few).stderr
