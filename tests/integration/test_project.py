"""`kogen.yaml`, what `kogen build` writes where, and `--check`. The compiler is replaced by one that takes no time."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from builds import edit, git, instant_compiler, invoke, save_build, save_config, snapshot

from kogen import KogenError, ToolchainError
from kogen.compiler import pipeline
from kogen.compiler.folder import read_folder
from kogen.compiler.folder_writer import write_folder
from kogen.resources import TARGETS
from kogen.review.project import read_project
from kogen.target.loading import load_target

REPOSITORY = Path(__file__).parents[2]
PROJECT = """\
format: 1
builds:
  - model: models/small.json
    target: h200
  - model: models/other
    target: H100
    knobs: {rows: 2, ring-stages: 4}
    output: generated/hopper/other
"""
FIRST, SECOND = Path("generated/small-h200"), Path("generated/hopper/other")


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "project"
    save_config(root / "models/small.json")
    save_config(root / "models/other/config.json", model_type="qwen3")
    (root / "kogen.yaml").write_text(PROJECT)
    monkeypatch.chdir(root)
    monkeypatch.setattr(pipeline, "compile_kernel", instant_compiler)
    return root


@pytest.fixture
def built(project):
    assert invoke("build").exit_code == 0
    return project


def folders(*words):
    result = invoke("build", *words, "--json")
    assert result.exit_code == 0, result.stderr
    return [Path(build["folder"]) for build in json.loads(result.stdout)["builds"]]


def test_the_entries_of_a_target_are_built_or_all_or_the_default(project):
    assert folders("--target", "h100") == [SECOND] and not FIRST.exists()
    assert "--set ring_stages=4 --set rows=2" in (SECOND / "kernel.cu").read_text()
    assert folders() == [FIRST, SECOND]
    edit(project / "kogen.yaml", "H100", "h200")
    assert folders("--target", "h100") == [Path("build/llama-3.2-1b-h100")]
    assert "kogen.yaml has no entry for h100" in invoke("build", "--target", "h100").stderr
    (project / "kogen.yaml").unlink()
    assert folders("--target", "h200") == [Path("build/llama-3.2-1b-h200")]


def test_each_kind_of_kernel_has_its_own_folder_and_its_banner_builds_it_again(built, monkeypatch):
    monkeypatch.setattr(pipeline, "compile_prefill", instant_compiler)
    kinds = ["batch: '4', speculate: Lookup", "draft: models/other, draft_tokens: 2", "prefill: true"]
    entries = "".join(f"  - {{model: models/small.json, target: h200, {kind}}}\n" for kind in kinds)
    Path("kogen.yaml").write_text(PROJECT + entries)
    made = folders()[2:]
    assert [folder.name for folder in made] == [f"small-h200-{end}" for end in ("batch4-lookup", "draft2", "prefill")]
    assert invoke("build", "--check").exit_code == 0
    for folder in made:
        banner = (folder / "kernel.cu").read_text().split("`")[1]
        words = ["build", "models/small.json", *banner.replace("other", "models/other").split()[3:]]
        assert invoke(*words, "-o", "again").exit_code == 0
        assert Path("again/kernel.cu").read_text() == (folder / "kernel.cu").read_text()
        assert "committed output" in invoke(*words[:4], "-o", folder).stderr
    assert "size=4" in invoke("diff", FIRST, made[0]).stdout
    assert "prefill" in invoke("diff", FIRST, made[2]).stdout
    Path("kogen.yaml").write_text(PROJECT)
    assert folders("--batch", 2) == [Path("build/small-h200-batch2"), Path("build/other-batch2")]
    assert "run: kogen build models/other --batch 3" in invoke("build", "models/other", "--batch", 3, "--check").stdout


def test_other_settings_leave_committed_output_alone(built):
    before = snapshot(built / "generated")
    Path("mine.py").write_text("from kogen.models.mistral import forward\n")
    shutil.copy(TARGETS / "h200.yaml", "mine.yaml")
    edit(Path("mine.yaml"), "sms: 132", "sms: 100")
    assert folders("--set", "rows=3") == [Path("build/small-h200"), Path("build/other")]
    assert "--set ring_stages=4 --set rows=3" in Path("build/other/kernel.cu").read_text()
    assert folders("--arch", "mine.py", "--target", "h200") == [Path("build/small-h200")]
    assert folders("--target", "h200", "-o", "one") == [Path("one")]
    assert folders("-o", "many") == [Path("many/small-h200"), Path("many/other")]
    assert folders("--target", "mine.yaml") == [Path("build/llama-3.2-1b-h200")]
    assert snapshot(built / "generated") == before


@pytest.mark.parametrize(
    "words",
    [
        f"--target h200 --set rows=2 -o {FIRST}",
        "--set rows=2 -o generated",
        f"models/other --target h200 -o {FIRST}",
        f"models/small.json --target h100 -o models/../{FIRST}/",
        f"models/other --target h100 -o {SECOND}",
    ],
)
def test_an_entrys_folder_refuses_other_settings(built, words):
    before = snapshot(built)
    result = invoke("build", *words.split())
    assert result.exit_code == 1 and "is the committed output of kogen.yaml:" in result.stderr
    assert snapshot(built) == before


def test_an_entrys_folder_is_known_from_elsewhere_and_takes_its_own_settings(built, monkeypatch):
    monkeypatch.chdir(built.parent)
    words = ["build", built / "models/small.json", "--target", "h200", "-o", built / FIRST]
    assert "committed output" in invoke(*words, "--set", "rows=2").stderr
    assert invoke(*words).exit_code == invoke(*words, "--check").exit_code == 0


def test_a_bad_project_file_stops_a_named_model_only_from_replacing_committed_output(built):
    edit(built / "kogen.yaml", "builds", "bulids")
    assert [invoke("build", "models/small.json").exit_code for _ in range(2)] == [0, 0]
    assert "did you mean builds?" in invoke("build", "models/other", "-o", FIRST).stderr


def test_git_takes_the_reviewable_files_only_and_keeps_their_bytes(built, tmp_path, monkeypatch):
    git("init")
    git("add", ".")
    git("commit", "-m", "Add builds")
    tracked = [Path(line).name for line in git("ls-files", str(FIRST)).split()]
    assert tracked == [".gitattributes", ".gitignore", "kernel.cu", "resources.json", "schedule.txt"]
    git("clone", "-c", "core.autocrlf=true", ".", str(tmp_path / "clone"))
    monkeypatch.chdir(tmp_path / "clone")
    assert b"\r\n" in Path("kogen.yaml").read_bytes()
    assert invoke("build", "--check").exit_code == 0


@pytest.mark.full
def test_output_is_the_same_in_any_process_folder_and_locale(project, tmp_path):
    """Each copy has another name, and reaches its checkpoint through a link to a folder of another name."""
    save_config(
        project / "config.json", model_type="qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1
    )
    shutil.copy(REPOSITORY / "examples/gpt2.py", project)
    sizes = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 64, "layer_norm_epsilon": 1e-5}
    save_config(project / "gpt2.json", model_type="gpt2", **sizes)
    more = "  - {model: ., target: mi300x}\n  - {model: gpt2.json, arch: gpt2.py, target: h200}\n"
    (project / "kogen.yaml").write_text(PROJECT + more)
    assert invoke("build").exit_code == 0
    for seed, locale in ((1, "C"), (2, "C.UTF-8"), (3, "tr_TR.ISO-8859-9")):
        root = shutil.copytree(project, tmp_path / f"checkout {seed}")
        (root / "models/other").symlink_to((root / "models/other").rename(tmp_path / f"snapshot{seed}"))
        settings = {"PYTHONHASHSEED": str(seed), "LC_ALL": locale, "PYTHONUTF8": "0", "PYTHONPATH": str(REPOSITORY)}
        command = [sys.executable, "-m", "kogen", "build", "--check"]
        done = subprocess.run(command, cwd=root, env={**os.environ, **settings}, capture_output=True, text=True)
        assert (done.returncode, done.stdout.count("up to date")) == (0, 4), done.stdout + done.stderr


@pytest.mark.full  # `make check-generated` does the same.
def test_this_repositorys_kernels_are_current(monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    result = invoke("build", "--check")
    assert result.exit_code == 0, result.output


def test_check_needs_no_compiler_and_no_card_and_ignores_their_files(built, monkeypatch):
    monkeypatch.delattr(pipeline, "compile_kernel")
    monkeypatch.delattr("kogen.compiler.spec.find_card")
    edit(FIRST / "compiler.json", "96", "97")
    (FIRST / "kernel.cubin").unlink()
    for name in (FIRST / "notes.txt", "generated/README.md"):
        Path(name).write_text("mine")
    result = invoke("build", "--check")
    assert (result.exit_code, result.stdout) == (0, f"{FIRST}: up to date\n{SECOND}: up to date\n")


def crlf(path):
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))


@pytest.mark.parametrize(
    ("spoil", "kind", "phrase"),
    [
        (lambda: edit(Path("kogen.yaml"), "stages: 4", "stages: 5"), "changed", "ring: stages 4 -> 5"),
        pytest.param(
            lambda: save_config(Path("models/small.json"), num_hidden_layers=3),
            "changed",
            "layers 0-1 -> 0-2",
            marks=pytest.mark.full,
        ),
        (lambda: edit(FIRST / "kernel.cu", "return kFinishFailed;", ""), "changed", "conclude +1 -1"),
        pytest.param(
            lambda: edit(FIRST / "resources.json", '"blocks": ', '"blocks": 9'),
            "changed",
            "blocks: 9",
            marks=pytest.mark.full,
        ),
        pytest.param(
            lambda: crlf(FIRST / "schedule.txt"),
            "changed",
            "schedule.txt, but only in line endings",
            marks=pytest.mark.full,
        ),
        (lambda: (FIRST / "schedule.txt").unlink(), "missing", "it lacks schedule.txt"),
        pytest.param(
            lambda: (FIRST / "resources.json").unlink(), "missing", "it lacks resources.json", marks=pytest.mark.full
        ),
        (lambda: shutil.rmtree(SECOND), "missing", "there is no build of other for h100"),
        pytest.param(
            lambda: (FIRST / "resources.json").write_text("<<<<<<< HEAD"),
            "damaged",
            "resources.json:1: not valid JSON",
            marks=pytest.mark.full,
        ),
        (lambda: (FIRST / "kernel.cu").write_text(""), "damaged", "the file is empty"),
    ],
)
def test_drift_fails_the_check_and_the_command_that_it_names_cures_it(built, spoil, kind, phrase):
    spoil()
    before = snapshot(built)
    result, report = invoke("build", "--check"), json.loads(invoke("build", "--check", "--json").stdout)
    assert result.exit_code == 1 and phrase in result.stdout, result.stdout
    force = ["--force"] if report["needs_force"] else []
    assert bool(force) == any(word in phrase for word in ("conclude", "blocks", "JSON"))
    assert result.stdout.endswith(f"run: {shlex.join(['kogen', 'build', *force])}\n")
    assert (report["passed"], [drift["kind"] for drift in report["drift"]]) == (False, [kind])
    assert snapshot(built) == before
    assert invoke(*shlex.split(report["refresh"])[1:], *force).exit_code == invoke("build", "--check").exit_code == 0


@pytest.mark.parametrize("stray", ["generated/old-h200", "generated/hopper/old", f"{FIRST}/kernel.hip"])
def test_what_no_entry_makes_is_drift_and_is_never_deleted(built, stray):
    port = (FIRST / "kernel.cu").read_text() + "// ported\n"
    Path(stray).write_text(port) if stray.endswith(".hip") else shutil.copytree(FIRST, stray)
    assert invoke("build").exit_code == 0 and Path(stray).exists()
    result = invoke("build", "--check", "--target", "h200")
    assert result.exit_code == 1 and f"{stray}: " in result.stdout and "delete it" in result.stdout
    assert "Drift in 1 place.\n" in result.stdout


def test_check_takes_a_model_and_a_folder(project):
    words = ["build", "models/small.json", "--target", "h100", "--set", "rows=2", "-o", "my folder"]
    result = invoke(*words, "--check")
    assert result.exit_code == 1 and result.stdout.endswith(f"run: kogen {shlex.join(words)}\n")
    assert invoke(*words).exit_code == invoke(*words, "--check").exit_code == 0
    assert "rows 2 -> 4" in invoke(*words, "--set", "rows=4", "--check").stdout


@pytest.mark.parametrize("text", [None, "format: 1\nbuilds: []\n", PROJECT.replace("H100", "h200")])
def test_check_does_not_pass_with_nothing_to_compare(project, text):
    (project / "kogen.yaml").write_text(text) if text else (project / "kogen.yaml").unlink()
    result = invoke("build", "--check", "--target", "h100")
    assert result.exit_code == 1 and "nothing to check" in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1", "format: 2", ":1: format: version 2 needs a newer kogen"),
        ("format: 1\n", "", ": format: this key is missing"),
        ("builds:", "bulids:", ":2: bulids: unknown or unsupported key; did you mean builds?"),
        ("    target: h200\n", "", ":3: builds.0.target: this key is missing"),
        ("target: h200", "target: h2000", ":4: builds.0.target: 'h2000' is not a file or a bundled target"),
        ("target: h200", "target: h200\n    target: h100", ":5: target: repeats the key on line 4"),
        ("target: h200", "target: h200\n    arch: absent.py", ":5: builds.0.arch: absent.py: no such architecture"),
        ("target: h200", "target: h200\n    batch: 0", ":3: builds.0: batch must be an integer from 1 to 16"),
        ("target: h200", "target: h200\n    batch: yes", ":5: builds.0.batch: input should be a valid integer"),
        ("target: h200", "target: h200\n    batch: 2\n    prefill: yes", ":3: builds.0: prefill has kernels of its"),
        ("knobs:", "knob:", ":7: builds.1.knob: unknown key; did you mean knobs?"),
        ("rows: 2", "row: 2", ":7: builds.1.knobs.row: unknown knob 'row'"),
        ("rows: 2", "rows: yes", ":7: builds.1.knobs.rows: knob rows must be an integer"),
        ("rows: 2", "ring_stages: 2", ":7: builds.1.knobs.ring-stages: this knob is set twice"),
        ("{rows: 2, ring-stages: 4}", "rows=2", ":7: builds.1.knobs: input should be a valid dictionary"),
        ("stages: 4", "stages: 64", ":5: builds.1: a block needs"),
        ("models/other\n", "models/absent.json\n", ":5: builds.1: 'models/absent.json' is not a file"),
        ("models/other\n", "\n", ":5: builds.1.model: input should be a valid string"),
        ("hopper/other", "Small-h200/", ":8: builds.1.output: generated/Small-h200 is also the folder of kogen.yaml:3"),
        ("generated/hopper/other", '"a\\0"', ":8: builds.1.output: it holds a control character"),
        (
            "  - model: models/small.json\n    target: h200",
            "  - small",
            ":3: builds.0: expected `model:` and `target:`",
        ),
        ("    target: h200", "\ttarget: h200", ":4: not valid YAML"),
        (PROJECT, "", ": expected YAML"),
    ],
)
def test_a_bad_project_file_gets_file_line_and_key_and_nothing_is_written(project, old, new, message):
    edit(project / "kogen.yaml", old, new)
    before = snapshot(project)
    result = invoke("build")
    assert result.exit_code == 1 and f"Error: kogen.yaml{message}" in result.stderr
    assert snapshot(project) == before


def test_a_compilers_error_names_the_entry(project, monkeypatch):
    def refuse_two_rows(source, schedule):
        if schedule.grid.rows == 2:
            raise ToolchainError("the kernel spills")
        return instant_compiler(source, schedule)

    monkeypatch.setattr(pipeline, "compile_kernel", refuse_two_rows)
    assert "Error: kogen.yaml:5: builds.1: the kernel spills" in invoke("build").stderr
    assert not SECOND.exists()


def test_a_project_file_with_the_other_suffix_is_not_passed_over(project):
    Path("kogen.yaml").rename("kogen.yml")
    assert "rename it to kogen.yaml" in invoke("build", "--check").stderr


def test_a_hand_edited_project_file_means_the_same(project):
    plain = read_project(Path("kogen.yaml"))
    edited = PROJECT.replace("models/", ".\\models\\").replace("rows: 2", "rows: '2'").replace("h200", "' H200 '")
    edited = edited.replace("format: 1", 'format: "1"')
    Path("kogen.yaml").write_bytes(edited.replace("\n", "\r\n").encode("utf-16"))
    assert read_project(Path("kogen.yaml")) == plain


def test_paths_are_relative_to_the_file(project, monkeypatch):
    shutil.copy(TARGETS / "h100.yaml", project / "card.yaml")
    edit(project / "kogen.yaml", "H100", "card.yaml")
    monkeypatch.chdir(project.parent)
    job = read_project(Path("project/kogen.yaml")).jobs[1]
    assert (job.spec.model, job.folder, job.spec.target) == (
        "project/models/other",
        "project" / SECOND,
        load_target("h100"),
    )


@pytest.fixture
def nvidia_and_amd(tmp_path):
    nvidia = read_folder(save_build(tmp_path / "made"))
    return nvidia, replace(nvidia, resources={**nvidia.resources, "vendor": "amd"})


def test_a_build_for_the_other_vendor_replaces_the_earlier_one_and_nothing_else(nvidia_and_amd, tmp_path):
    folder, (nvidia, amd) = tmp_path / "out", nvidia_and_amd
    write_folder(folder, nvidia, b"cubin", "sass")
    (folder / "notes.txt").write_text("mine")
    write_folder(folder, amd, b"hsaco", "s")
    names = ["compiler.json", "kernel.hip", "kernel.hsaco", "kernel.s", "notes.txt", "resources.json", "schedule.txt"]
    assert sorted(snapshot(folder)) == names

    (folder / "kernel.hip").unlink()  # As a checkout of the other vendor's build does. The ignored files stay.
    for name, content in nvidia.committed_files().items():
        (folder / name).write_bytes(content)
    write_folder(folder, nvidia, b"cubin", "sass")
    assert not {"kernel.hsaco", "kernel.s"} & set(snapshot(folder))


def test_a_change_of_vendor_is_one_drift_that_a_build_cures(built):
    edit(built / "kogen.yaml", "target: h200", f"target: mi300x\n    output: {FIRST}")
    result = invoke("build", "--check")
    assert "vendor: nvidia -> amd" in result.stdout and "Drift in 1 place" in result.stdout
    assert invoke("build").exit_code == invoke("build", "--check").exit_code == 0
    assert sorted(path.name for path in FIRST.glob("kernel.*")) == ["kernel.hip", "kernel.hsaco", "kernel.s"]


def test_a_port_by_hand_beside_a_build_is_kept(nvidia_and_amd, tmp_path, caplog):
    folder, (nvidia, amd) = tmp_path / "out", nvidia_and_amd
    write_folder(folder, nvidia, b"cubin", "sass")
    (folder / "kernel.hip").write_text(nvidia.source + "// ported\n")
    before = snapshot(folder)
    write_folder(folder, nvidia, b"cubin", "sass")
    assert "kernel.hip is not part of this build" in caplog.text
    with pytest.raises(KogenError, match=r"kernel\.hip has been edited"):
        write_folder(folder, amd, b"hsaco", "s")
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("kernel.cu", "// mine", "was not written by kogen"),
        ("kernel.cubin", "mine", "was not written by kogen"),
        ("schedule.txt", "Monday", "was not written by kogen"),
        ("resources.json", '{"format": 1}', "was not written by kogen"),
        ("compiler.json", "{}", "was not written by kogen"),
        ("resources.json", '{"format": 2}', "needs a newer kogen"),
    ],
)
def test_a_file_that_kogen_did_not_write_is_not_replaced(project, name, content, message):
    Path("out").mkdir()
    Path("out", name).write_text(content)
    result = invoke("build", "models/small.json", "-o", "out")
    assert result.exit_code == 1 and message in result.stderr
    assert snapshot(Path("out")) == {name: content.encode()}


def test_a_failed_write_leaves_the_earlier_build_whole(built, monkeypatch):
    def sync_until_full(descriptor):
        if os.fstat(descriptor).st_size == len("listing\n"):  # The last file.
            raise OSError(28, "No space left on device")

    save_config(Path("models/small.json"), num_hidden_layers=3)
    before = snapshot(built)
    monkeypatch.setattr(os, "fsync", sync_until_full)
    assert "No space left" in invoke("build").stderr
    assert snapshot(built) == before


@pytest.mark.parametrize("output", ["kogen.yaml", "kogen.yaml/below", "x" * 300])
def test_a_folder_that_cannot_be_made_is_an_error(project, output):
    assert "cannot write the build" in invoke("build", "models/small.json", "-o", output).stderr
    assert invoke("build", "models/small.json", "-o", output, "--check").exit_code == 1


def test_quantised_weights_have_their_own_folder_and_banner(project):
    Path("kogen.yaml").write_text(PROJECT + "  - {model: models/small.json, target: h200, weights: FP8}\n")
    made = folders()[-1]
    assert made.name == "small-h200-fp8" and "--weights fp8" in (made / "kernel.cu").read_text().splitlines()[0]
    assert " fp8 " in (made / "schedule.txt").read_text() and invoke("build", "--check").exit_code == 0
    edit(project / "kogen.yaml", "FP8", "int3")
    assert "kogen.yaml:9: " in invoke("build").stderr
