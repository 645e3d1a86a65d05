"""What a kill, a full disk or a second writer does to the files that kogen writes."""

import errno
import itertools
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from builds import instant_compiler, invoke, save_build, save_config, snapshot

from kogen import KogenError
from kogen.compiler import pipeline
from kogen.compiler.folder import read_folder
from kogen.compiler.folder_writer import write_folder
from kogen.io import atomic
from kogen.io.digests import with_digest
from kogen.io.outputs import write_file, write_files
from kogen.toolchain import host, nvdisasm


@pytest.fixture(scope="module")
def write_build(tmp_path_factory):
    """Writes a build in which every file depends on `version`."""
    base = read_folder(save_build(tmp_path_factory.mktemp("builds") / "base"))

    def write(folder, version, vendor="nvidia"):
        resources = {**base.resources, "vendor": vendor, "blocks": version}
        contents = replace(base, source=f"int a{version};\n", schedule=f"version {version}\n", resources=resources)
        write_folder(folder, contents, bytes([0, version]), f"listing {version}\n")

    return write


def killed_at(step, work):
    """Runs `work` in a child that gets SIGKILL before its step-th change to the disk. False if it finished first."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def counted(call):
            def run(*given, **options):
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*given, **options)

            return run

        try:
            for name in ("mkdir", "open", "fchmod", "fsync", "replace", "unlink"):
                setattr(os, name, counted(getattr(os, name)))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("killed", "following"),
    [("nvidia", "nvidia"), ("amd", "nvidia"), pytest.param("amd", "amd", marks=pytest.mark.full)],
)
def test_after_a_kill_at_any_point_the_next_build_is_clean(write_build, tmp_path, killed, following):
    write_build(tmp_path / "clean", 3, following)
    write_build(tmp_path / "first", 1)
    for step in itertools.count():
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(step))
        if not killed_at(step, lambda folder=folder: write_build(folder, 2, killed)):
            break
        write_build(folder, 3, following)
        assert snapshot(folder) == snapshot(tmp_path / "clean"), step
    assert step > 20


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_a_kill_a_file_is_whole_and_the_next_write_in_its_folder_cleans_up(tmp_path):
    old, new = with_digest("old", "hash"), with_digest("new", "hash")
    for step in itertools.count():
        write_file(tmp_path / "a", old)
        if not killed_at(step, lambda: write_file(tmp_path / "a", new)):
            break
        write_file(tmp_path / "b", new)
        assert (tmp_path / "a").read_text() in (old, new) and sorted(snapshot(tmp_path)) == ["a", "b"]
    assert step > 4


@contextmanager
def file_size_limit(size):
    """A module that is first imported under the limit would leave its bytecode cut short, for every later process."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.dont_write_bytecode", True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("words", [("build", "-o", "new/out"), ("plan", "-o", "new/plan.svg")], ids=["build", "plan"])
def test_a_file_size_limit_gives_a_message_and_changes_nothing(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "compile_kernel", instant_compiler)
    for layers in (1, 2):  # First with nothing there, then over an earlier output.
        save_config(Path("small.json"), num_hidden_layers=layers)
        before = snapshot(tmp_path)
        with file_size_limit(4096):
            result = invoke(*words, "small.json", "--target", "h200")
        assert result.exit_code == 1 and "File too large; raise the limit" in result.stderr
        assert snapshot(tmp_path) == before
        assert invoke(*words, "small.json", "--target", "h200").exit_code == 0


@pytest.mark.parametrize("code", [errno.EFBIG, errno.ENOSPC, errno.EDQUOT])
def test_no_room_for_a_compilers_temporary_file_gives_a_message(tmp_path, monkeypatch, code):
    def no_room(source, schedule):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pipeline, "compile_kernel", no_room)
    result = invoke("build", save_config(tmp_path / "small.json"), "--target", "h200", "-o", tmp_path / "out")
    assert result.exit_code == 1 and os.strerror(code) in result.stderr


@pytest.mark.parametrize(
    "compile_it", [lambda: host.compile_simulated("", " " * 8192), lambda: nvdisasm.disassemble(bytes(8192))]
)
def test_a_temporary_file_past_the_limit_is_kogens_error_and_blames_no_cache(compile_it, caplog):
    with file_size_limit(4096), pytest.raises(KogenError, match=r"File too large; set TMPDIR .*ulimit -f"):
        compile_it()
    assert not caplog.records


def test_writers_take_turns_so_that_files_belong_together(tmp_path):
    def write(number):
        write_files(tmp_path, dict.fromkeys("abc", with_digest(str(number), "hash")))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(12)))
    files = snapshot(tmp_path)
    assert sorted(files) == ["a", "b", "c"] and len(set(files.values())) == 1


def test_the_wait_for_another_writer_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_LOCK_TIMEOUT_S", 0.05)
    with atomic.lock_folder(tmp_path), pytest.raises(KogenError, match="another kogen has been writing there"):
        write_file(tmp_path / "a", "text")
