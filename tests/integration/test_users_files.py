"""No command replaces or deletes a file that kogen did not write, or one edited since, without --force."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest
from builds import edit, git, instant_compiler, invoke, save_config, snapshot
from hypothesis import given
from hypothesis import strategies as st

import kogen
from kogen.compiler import pipeline
from kogen.compiler.folder import read_folder
from kogen.compiler.tuned_file import read_winner, write_winner
from kogen.io import outputs
from kogen.io.digests import is_unedited, with_digest, without_digest
from kogen.io.outputs import check_file, write_file

BUILD = ("build", "small.json", "--target", "h200", "-o", "out")
OTHER_KNOBS, OTHER_VENDOR = (*BUILD, "--set", "rows=2"), (*BUILD, "--target", "mi300x")
PLAN = ("plan", "small.json", "--target", "h200")
NVIDIA_FILES = ["compiler.json", "kernel.cu", "kernel.cubin", "kernel.sass", "resources.json", "schedule.txt"]
PROJECT = "format: 1\nbuilds:\n  - {model: small.json, target: h200}\n  - {model: small.json, target: h100}\n"
OURS, NEW = with_digest("earlier\n", "hash"), with_digest("new\n", "hash")
FILE = Path("file")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "compile_kernel", instant_compiler)
    save_config(Path("small.json"), num_hidden_layers=1)


def succeeds(*words):
    result = invoke(*words)
    assert result.exit_code == 0, result.output
    return result


def state():
    return snapshot(Path()), {path: path.lstat().st_mtime_ns for path in Path().rglob("*")}


def refusal(*words):
    """The lines that name files. The command must have changed nothing."""
    before = state()
    result = invoke(*words)
    assert result.exit_code == 1 and "--force" in result.stderr, result.output
    assert state() == before
    return [line.strip() for line in result.stderr.splitlines() if line.startswith("  ")]


def append(path, text=b"\n// mine\n"):
    Path(path).write_bytes(Path(path).read_bytes() + text)


def commit():
    git("add", ".")
    git("commit", "-m", "Save")


@given(st.text("a é#/<>-{}\t\r\n"), st.sampled_from(["hash", "cpp", "markup"]), st.data())
def test_a_digest_notices_any_changed_character_and_comes_off_again(body, syntax, data):
    text = with_digest(body + "\n", syntax)
    assert is_unedited(text) and without_digest(text) == body + "\n"
    place = data.draw(st.integers(0, len(text) - 1))
    assert not is_unedited(text[:place] + "x" + text[place:])


@pytest.mark.parametrize("name", NVIDIA_FILES)
def test_an_edit_to_any_file_of_a_build_is_kept_unless_forced(name):
    succeeds(*BUILD)
    clean = snapshot(Path("out"))
    edit(Path("out", name), "i", "I") if name != "resources.json" else edit(Path("out", name), "small", "mine")
    for words in (BUILD, OTHER_VENDOR):
        assert refusal(*words) == [f"out/{name} has been edited since kogen wrote it"]
    succeeds(*BUILD, "--force")
    assert snapshot(Path("out")) == clean


def test_force_deletes_the_other_vendors_edited_source_and_no_file_of_another_name():
    succeeds(*BUILD)
    append("out/kernel.cu")
    Path("out/notes.txt").write_text("mine")
    succeeds(*OTHER_VENDOR, "--force")
    assert not Path("out/kernel.cu").exists() and Path("out/notes.txt").read_text() == "mine"


def test_the_default_folder_is_guarded_too():
    succeeds(*BUILD[:-2])
    append("build/small-h200/kernel.cu")
    assert len(refusal(*BUILD[:-2])) == 1


def test_one_refusal_names_the_files_of_every_entry_and_no_entry_is_written():
    Path("kogen.yaml").write_text(PROJECT)
    succeeds("build")
    save_config(Path("small.json"), num_hidden_layers=2)
    append("generated/small-h100/kernel.sass")
    assert len(refusal("build")) == 1
    edited = ["generated/small-h200/kernel.cu", "generated/small-h100/schedule.txt"]
    for path in edited:
        append(path)
    assert [line.split()[0] for line in refusal("build")] == edited
    report = json.loads(invoke("build", "--check", "--json").stdout)
    assert (report["refresh"], report["needs_force"]) == ("kogen build", edited)
    assert invoke("build", "--check").stdout.endswith("discard what is named above, run: kogen build --force\n")
    succeeds("build", "--force")
    succeeds("build", "--check")


def test_a_build_from_python_takes_force():
    built = kogen.build("small.json", "h200")
    built.write("out")
    built.write("out")
    append("out/kernel.cu")
    with pytest.raises(kogen.KogenError, match=r"out/kernel\.cu has been edited.*\n.*force=True"):
        built.write("out")
    built.write("out", force=True)
    assert read_folder(Path("out")).source == built.source


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data.rstrip(b"\n"),
        lambda data: data.decode().encode("utf-16"),
    ],
    ids=["crlf", "bom", "utf-16"],
)
def test_an_unedited_build_is_replaced_after_a_move_and_with_other_line_endings(resave):
    succeeds(*BUILD[:-1], "elsewhere")
    Path("elsewhere").rename("out")
    for path in Path("out").iterdir():
        if path.suffix != ".cubin":
            path.write_bytes(resave(path.read_bytes()))
    succeeds(*OTHER_KNOBS)
    succeeds(*OTHER_KNOBS, "--check")


def test_a_clone_with_crlf_is_built_again_and_a_committed_edit_is_not(monkeypatch):
    succeeds(*BUILD)
    git("init")
    commit()
    git("clone", "-c", "core.autocrlf=true", ".", "clone")
    monkeypatch.chdir("clone")
    assert b"\r\n" in Path("out/kernel.sass").read_bytes()
    succeeds(*OTHER_KNOBS)
    source = Path("out/kernel.cu")
    source.write_text(without_digest(source.read_text()) + "// mine\n")
    commit()
    assert refusal(*BUILD) == ["out/kernel.cu has been edited since kogen wrote it"]


def test_a_merge_conflict_between_two_builds_is_built_again_until_it_is_edited():
    Path("kogen.yaml").write_text(PROJECT.rpartition("  - ")[0])
    git("init", "-b", "first")
    for branch, layers in (("base", 1), ("second", 2), ("third", 3)):
        git("checkout", "-b", branch, *([] if branch == "base" else ["base"]))
        save_config(Path("small.json"), num_hidden_layers=layers)
        succeeds("build")
        commit()
    with pytest.raises(subprocess.CalledProcessError):
        git("merge", "second")
    save_config(Path("small.json"), num_hidden_layers=4)
    source = Path("generated/small-h200/kernel.cu")
    conflict = source.read_text()
    assert "<<<<<<<" in conflict
    append(source)
    assert len(refusal("build")) == 1
    source.write_text(conflict)
    succeeds("build")


def test_a_link_in_a_build_folder_is_refused_and_force_spares_what_it_leads_to():
    succeeds(*BUILD)
    Path("out/kernel.cu").rename("kept.cu")
    Path("out/kernel.cu").symlink_to("../kept.cu")
    kept = Path("kept.cu").read_bytes()
    for words in (OTHER_KNOBS, OTHER_VENDOR):
        assert refusal(*words) == ["out/kernel.cu is a symbolic link to ../kept.cu"]
    succeeds(*OTHER_KNOBS, "--force")
    assert Path("kept.cu").read_bytes() == kept and not Path("out/kernel.cu").is_symlink()


def test_a_link_to_a_folder_is_followed():
    Path("disk").mkdir()
    Path("out").symlink_to("disk")
    succeeds(*BUILD)
    assert sorted(snapshot(Path("disk"))) == NVIDIA_FILES and Path("out").is_symlink()


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_force_replaces_no_folder_or_pipe_in_a_build_folder(make):
    Path("out").mkdir()
    make("out/resources.json")
    assert "not even --force" in invoke(*BUILD, "--force").stderr
    assert list(snapshot(Path("out"))) == ["resources.json"] and invoke(*BUILD, "--check").exit_code == 1


@pytest.mark.parametrize("more", [(), ("--scaling",)])
def test_plan_replaces_only_its_own_unedited_picture(more):
    Path("logo.svg").write_text("<svg/>")
    assert refusal(*PLAN, *more, "-o", "logo.svg") == ["logo.svg was not written by kogen"]
    succeeds(*PLAN, *more, "-o", "logo.svg", "--force")
    assert ElementTree.parse("logo.svg").getroot().tag.endswith("svg")
    shutil.copy("logo.svg", "copy.svg")
    succeeds(*PLAN, "--position", 9, "-o", "copy.svg")
    edit(Path("logo.svg"), "13px", "14px")
    assert refusal(*PLAN, *more, "-o", "logo.svg") == ["logo.svg has been edited since kogen wrote it"]


@pytest.mark.parametrize("content", ["mine", OURS, None], ids=["a user's", "kogen's", "dangling"])
def test_a_symbolic_link_is_refused_and_force_replaces_only_the_link(content):
    if content:
        FILE.write_text(content)
    Path("link.svg").symlink_to(FILE)
    assert refusal(*PLAN, "-o", "link.svg") == ["link.svg is a symbolic link to file"]
    write_file(Path("link.svg"), NEW, force=True)
    assert Path("link.svg").read_text() == NEW and snapshot(Path()).get("file") == (content and content.encode())


def test_other_hard_links_keep_their_content_and_the_file_keeps_its_permissions():
    FILE.write_text(OURS)
    FILE.chmod(0o640)
    os.link(FILE, "backup")
    write_file(FILE, NEW)
    assert (FILE.read_text(), Path("backup").read_text(), stat.S_IMODE(FILE.stat().st_mode)) == (NEW, OURS, 0o640)


def test_a_read_only_file_needs_force_and_an_empty_one_does_not():
    FILE.touch()
    write_file(FILE, OURS)
    FILE.chmod(0o444)
    with pytest.raises(kogen.KogenError, match="file is read-only"):
        write_file(FILE, NEW)
    write_file(FILE, NEW, force=True)
    assert FILE.read_text() == NEW


def test_a_huge_file_is_refused_without_being_read():
    with FILE.open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(kogen.KogenError, match="was not written by kogen"):
        check_file(FILE)


def test_a_pipe_is_written_to_and_one_without_a_reader_is_an_error(monkeypatch):
    os.mkfifo(FILE)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(FILE.read_text)
        write_file(FILE, NEW, force=True)
    assert read.result() == NEW and FILE.is_fifo()
    monkeypatch.setattr(outputs, "_READER_TIMEOUT_S", 0)
    with pytest.raises(kogen.KogenError, match="nothing opened the pipe"):
        write_file(FILE, NEW)


def test_a_link_to_redirected_standard_output_gets_the_picture_alone():
    Path("stdout").symlink_to("/proc/self/fd/1")  # As /dev/stdout is.
    with Path("log").open("w") as log:
        print("<!-- earlier -->", file=log, flush=True)
        command = [sys.executable, "-m", "kogen", *PLAN, "-o", "stdout"]
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, env=variables, text=True)
    assert done.returncode == 0 and "h200" in done.stderr and Path("stdout").is_symlink()
    assert Path("log").read_text().startswith("<!-- earlier -->\n<svg") and ElementTree.parse("log")


@pytest.fixture
def older():
    """What `build`, `plan`, `profile` and `tune` wrote at commit b2706fc, before digests. The listing is left out."""
    with tarfile.open(Path(__file__).parents[1] / "stored/outputs-without-digests.tar.xz") as archive:
        archive.extractall(filter="data")


def test_older_files_open_diff_and_check(older):
    assert read_winner(Path("tuned/small-h200.yaml")).knobs == {"poll_delay_cycles": 1}
    assert read_folder(Path("out")).compiled["registers"] > 0
    succeeds(*OTHER_KNOBS[:5], "new", "--set", "rows=2")
    assert "rows 1 -> 2" in succeeds("diff", "out", "new").stdout
    assert "rows 1 -> 2" in invoke(*OTHER_KNOBS, "--check").stdout


def test_a_current_build_without_digests_passes_the_check_and_gains_them():
    succeeds(*BUILD)
    written = snapshot(Path("out"))
    for name in ("kernel.cu", "schedule.txt", "resources.json"):
        Path("out", name).write_text(without_digest(Path("out", name).read_text()))
    succeeds(*BUILD, "--check")
    succeeds(*BUILD)
    assert snapshot(Path("out")) == written


def test_outside_git_only_the_older_files_with_no_recorded_digest_are_refused(older):
    lines = refusal(*OTHER_VENDOR)
    assert [line.split()[0] for line in lines] == ["out/schedule.txt", "out/resources.json"]
    assert all("has no digest" in line for line in lines)
    for name in ("schedule.txt", "resources.json"):
        Path("out", name).unlink()
    append("out/kernel.cu")
    assert [line.split()[0] for line in refusal(*OTHER_KNOBS)] == ["out/kernel.cu"]
    edit(Path("out/kernel.cu"), "\n// mine\n", "")
    succeeds(*OTHER_KNOBS)


def test_an_older_build_that_git_holds_is_replaced_unless_it_was_edited_since(older):
    for name in ("compiler.json", "kernel.cubin"):  # A fresh clone lacks them.
        Path("out", name).unlink()
    git("init")
    commit()
    append("out/schedule.txt")
    assert [line.split()[0] for line in refusal(*OTHER_VENDOR)] == ["out/schedule.txt"]
    git("checkout", ".")
    succeeds(*OTHER_VENDOR)
    assert not Path("out/kernel.cu").exists()


def test_a_committed_edit_to_an_older_kernel_is_kept(older):
    append("out/kernel.cu")
    git("init")
    commit()
    assert refusal(*BUILD) == ["out/kernel.cu has been edited since kogen wrote it"]


def test_outside_git_an_older_build_of_the_same_command_needs_force_once(older):
    """Its schedule and resources differ from today's, and nothing shows that no user made the difference."""
    assert [line.split()[0] for line in refusal(*BUILD)] == ["out/schedule.txt", "out/resources.json"]
    succeeds(*BUILD, "--force")
    succeeds(*OTHER_KNOBS)


@pytest.mark.parametrize("name", ["plan.svg", "profile/trace.json", "profile/timeline.html", "tuned/small-h200.yaml"])
def test_an_older_single_file_is_replaced_once_git_holds_it(older, name):
    with pytest.raises(kogen.KogenError, match="has no digest"):
        check_file(Path(name))
    git("init")
    commit()
    write_file(Path(name), NEW)
    with pytest.raises(kogen.KogenError, match="was not written by kogen"):
        check_file(Path("small.json"))


def test_a_tuned_file_with_a_changed_knob_or_a_comment_is_kept(older):
    winner = read_winner(Path("tuned/small-h200.yaml"))
    for old, new in (("poll_delay_cycles: 1", "poll_delay_cycles: 2"), ("knobs:", "knobs:  # mine")):
        write_winner(FILE, winner, force=True)
        assert read_winner(FILE) == winner
        edit(FILE, old, new)
        with pytest.raises(kogen.KogenError, match="has been edited"):
            write_winner(FILE, winner)


def test_an_older_kogens_partial_files_are_removed_and_a_backup_is_not(older):
    shutil.copy("out/kernel.cu", "out/.kernel.cu.1")
    for name in ("kernel.cubin", "compiler.json"):  # It was killed after renaming the source.
        Path("out", name).rename(f"out/.{name}.4711")
    git("init")
    git("add", "out/schedule.txt", "out/resources.json")
    git("commit", "-m", "Save")
    succeeds(*OTHER_KNOBS)
    assert sorted(snapshot(Path("out"))) == [".kernel.cu.1", *NVIDIA_FILES]
