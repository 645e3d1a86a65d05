"""What a build folder says of how it was built, and whether its source fits the host. No compiler runs."""

import json
import shutil
from types import SimpleNamespace

import pytest
from builds import edit, instant_compiler, invoke, save_config, with_fault

import kogen
from kogen import resources
from kogen.cli import profiling
from kogen.compiler import pipeline
from kogen.compiler.folder_spec import find_build_folder, read_spec
from kogen.io.digests import with_digest, without_digest

LOOP = "// ---- The main loop ----\n"
ADDED = "DEVICE int added() { return 7; }\n"


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "compile_kernel", instant_compiler)
    monkeypatch.setattr(pipeline, "compile_prefill", instant_compiler)

    def write(target="h200", **options):
        kogen.build(save_config(tmp_path / "model" / "config.json"), target, **options).write(tmp_path / "out")
        return tmp_path / "out"

    return write


def simulated(folder, model=None, **given):
    """The source that the simulator would compile."""
    device = SimpleNamespace(prelude="sim", compile=lambda source, architecture: source)
    return pipeline.compile_for(device, pipeline.render(read_spec(folder, model, given)))


def refusal(*words):
    result = invoke(*words, "--device", "sim")
    assert result.exit_code and not result.stdout
    return result.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"knobs": {"stream": "direct", "rows": 2}, "weights": "fp8"},
        {"target": "mi300x", "tp": 2, "shared_gpu": True},
        {"batch": 2, "draft": "model/config.json", "draft_tokens": 2},
        {"target": "mi300x", "prefill": True},
    ],
    ids=str,
)
def test_a_folder_gives_back_its_build_from_anywhere(build, monkeypatch, options):
    folder = build(**options)
    monkeypatch.chdir(folder)
    kernel = pipeline.render(read_spec(folder, None, {}))
    code = [line.partition("//")[0].strip() for line in (simulated(folder).split("\n"))]
    expected = [line.partition("//")[0].strip() for line in kernel.render("sim").split("\n")]
    assert list(filter(None, code)) == list(filter(None, expected))


def test_a_committed_folder_keeps_its_tuned_knobs():
    folder = resources.TUNED.parent / "generated" / "llama-3.2-1b-h200"
    spec = read_spec(folder, None, {})
    kernel = pipeline.render(spec).with_command(spec.edited.command)
    assert spec.knobs and not spec.tuned
    spec.edited.require_fit(kernel.source, kernel.contents.schedule)
    assert "--no-tuned contradicts" in refusal("verify", folder, "--no-tuned")


def test_a_descriptor_of_ones_own_travels_with_the_folder(build, tmp_path):
    (card := tmp_path / "card.yaml").write_text((resources.TARGETS / "mi300x.yaml").read_text())
    edit(card, "name: mi300x", "name: ours")
    folder = build(card)
    assert simulated(folder)
    (folder / "compiler.json").unlink()
    assert "give --target FILE" in refusal("verify", folder)
    assert simulated(folder, "model/config.json", target=card)


def test_a_model_that_has_moved_or_is_not_recorded_is_asked_for(build, tmp_path):
    folder = build()
    shutil.move("model", "moved")
    assert "no longer there; give its place with --model" in refusal("verify", folder)
    assert simulated(folder, "moved/config.json")
    (folder / "compiler.json").unlink()
    assert "does not say where that is; give it with --model" in refusal("verify", folder)
    other = save_config(tmp_path / "other.json", rope_theta=5e5)
    assert "for another model" in refusal("verify", folder, "--model", other)
    assert "is none" in refusal("verify", other, "--model", other)


def test_options_that_contradict_the_folder_are_refused(build):
    folder = build(knobs={"rows": 2}, tp=2, prefill=True)
    for option in ("--tp 1", "--shared-gpu", "--weights fp8", "--set rows=3", "--set warps=4", "--batch 2"):
        assert f"contradicts {folder}" in refusal("verify", folder, *option.split())
    for option in ("--speculate lookup", "--draft llama-3.2-1b", "--no-prefill", "--target h100"):
        assert f"{option.split()[0]} contradicts" in refusal("verify", folder, *option.split())
    assert simulated(folder, tp=2, knobs={"rows": 2}, target="H200", tuned=False, prefill=True)


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "message"),
    [
        ("schedule.txt", "rows=1", "rows=2", "schedule.txt:3: the folder's schedule has"),
        ("kernel.cu", "kRows = 1", "kRows = 12", "relies on kRows = 1;"),
        ("kernel.cu", "kRows = 1;", "/* kRows = 1; */ kRows = 2;", "relies on kRows = 1;"),
        (
            "kernel.cu",
            "(WEIGHTS_O_PROJ WeightPlace[^0-9]*)",
            r"\g<1>9",
            "packs the weights by `#define WEIGHTS_O_PROJ ",
        ),
        ("kernel.cu", "int position;(.*\n)  int length;", r"int length;\1int position;", "`struct Request {`"),
        ("kernel.cu", "sha256:.{8}", "sha256:00000000", "did not begin as the source"),
        ("kernel.cu", "--target h200", "--frobnicate", "banner is not a command"),
        ("kernel.cu", "asm volatile", "asm", "the simulator replaces with its own"),
        ("kernel.cu", LOOP, "#ifdef __CUDA_ARCH__\n#endif\n", "another branch"),
    ],
)
def test_edits_that_would_not_run_as_written_are_refused(build, file, pattern, replacement, message):
    path = build() / file
    path.write_text(with_fault(path.read_text(), pattern, replacement))
    with pytest.raises(kogen.KogenError, match=message.replace("{", r"\{")):
        simulated(path.parent, "model/config.json")


@pytest.mark.parametrize("digest", [False, True])
def test_the_source_of_another_version_is_refused_though_its_schedule_is_the_same(build, digest):
    path = build() / "kernel.cu"
    older = without_digest(path.read_text()).replace(LOOP, ADDED)
    path.write_text(with_digest(older, "cpp") if digest else older)
    (path.parent / "compiler.json").write_text(json.dumps({"format": 1, "sha256": {"kernel.cu": "0" * 64}}))
    assert "another version of kogen" in refusal("verify", path.parent, "--model", "model/config.json")


@pytest.mark.parametrize(
    ("encoding", "newline", "lines"),
    [("utf-8-sig", "\r\n", slice(None)), ("utf-16", "  \n", slice(None)), ("utf-8", "\n", slice(1, -1))],
)
def test_an_edit_counts_however_the_file_was_saved(build, encoding, newline, lines):
    path = build() / "kernel.cu"
    text = with_fault(path.read_text().replace(LOOP, ADDED), r"kPollDelayCycles = \d+", "kPollDelayCycles = 9")
    text = with_fault(text, "(#define WEIGHTS_O_PROJ) ", r"\1 /* Wrapped. */ \\\n  ")
    path.write_bytes(newline.join(["// Mine.", *text.replace("  ", "\t").splitlines()[lines]]).encode(encoding))
    source = simulated(path.parent)
    assert ADDED.strip() in source and "kPollDelayCycles = 9" in source and "asm volatile" not in source


def test_a_spill_in_an_edited_source_is_an_error_and_no_other_knobs_are_tried(build, monkeypatch):
    folder, compiled = build(), []

    def spilling(source, schedule):
        compiled.append(source)
        raise kogen.errors.SpillError("it spills")

    edit(folder / "kernel.cu", LOOP, ADDED)
    monkeypatch.setattr(pipeline, "compile_kernel", spilling)
    assert "kernel.cu: it spills" in refusal("verify", folder)
    assert compiled == [(folder / "kernel.cu").read_text()]


def test_a_batch_kernels_folder_has_no_profile(build, monkeypatch):
    monkeypatch.setattr(profiling, "require_gpu", lambda *_: None)
    assert "time it with `kogen bench`" in refusal("profile", build(batch=2))


def test_a_prefill_folder_has_the_profile_of_a_prompt(build):
    assert "prefill reads only prompts of over 16" in refusal("profile", build(prefill=True), "--prompt", "3")


def test_a_checkpoint_with_a_build_in_it_stays_a_model(build, caplog):
    folder = build()
    save_config(folder / "config.json")
    edit(folder / "kernel.cu", LOOP, ADDED)
    assert find_build_folder(str(folder)) is None and "kernel.cu is not used" in caplog.text
    assert find_build_folder(str(folder / "kernel.cu")) == folder
