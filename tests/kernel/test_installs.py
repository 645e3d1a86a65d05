"""Each way to install kogen, in a new environment with no extra, used from another folder. It needs a package index."""

import json
import os
import re
import shutil
import subprocess
import venv

import pytest
from builds import git
from checkpoints import copy_with
from distributions import ROOT, build_distribution
from tokenizer_files import add_tokenizer

# The simulator's clock says nothing about a GPU, but it takes `profile` through all of its templates.
PROFILE = (
    "import kogen.cli.profiling as p; p.require_gpu = lambda *given: None; p.measurement.PLAIN_TOKENS = 2; p.profile()"
)


def requirement(way, folder):
    if way in ("wheel", "sdist"):
        return [build_distribution(way, ROOT, folder)]
    repository = folder / "repository"
    for name in ("kogen", "templates", "targets", "tuned"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    if way != "git":
        return ["--editable", repository] if way == "editable" else [repository]
    for words in (["init"], ["add", "."], ["commit", "-m", "The tree"]):
        git("-C", repository, *words)
    return [f"git+{repository.as_uri()}"]


@pytest.mark.full
@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "checkout", "editable"])
def test_an_install_works_outside_the_checkout(way, tiny, tmp_path):
    work = tmp_path / "work"
    add_tokenizer(copy_with(tiny("llama"), work / "model"))
    environment = {**os.environ, "PYTHONPATH": "", "KOGEN_CACHE": str(tmp_path / "cache")}

    def run(program, *words, status=0):
        command = [tmp_path / "venv/bin" / program, *words]
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    def kogen(line, status=0):
        return run("kogen", *line.split(), status=status)

    venv.create(tmp_path / "venv", with_pip=True)
    run("pip", "install", "--no-compile", *requirement(way, tmp_path))
    if way != "editable":
        shutil.rmtree(tmp_path / "repository", ignore_errors=True)
    assert kogen("--version").startswith("kogen, version ")
    assert "mi300x" in kogen("targets")
    assert "tokens/s" in kogen("plan llama-3.2-1b --target mi300x -o plan.svg")
    assert "using the shipped llama-3.2-1b-h200.yaml" in kogen("build llama-3.2-1b --target h200 -o tuned-build")
    assert "0 bytes spilled" in kogen("build model --target h200 -o tiny-build")
    assert "tuned knobs" in kogen("diff tiny-build tuned-build")
    assert "3 tokens (length)" in kogen("run model hi --chat --device sim --max-tokens 3")
    pip = rf"{re.escape(str(tmp_path))}/venv/bin/python[\d.]* -m pip install"
    verdict = kogen("verify model --device sim --tokens 2")
    assert "PASS" in verdict and re.search(f"{pip} 'torch", verdict)
    run("python", "-c", PROFILE, "model", "--device", "sim", "--position", "2", "-o", "profile")
    assert {path.suffix for path in (work / "profile").iterdir()} == {".html", ".json"}
    assert re.search(f"{pip} 'hip-python", kogen("build model --target mi300x", status=1))

    def doctor():
        return json.loads(kogen("doctor --json"))

    run("pip", "uninstall", "--yes", "nvidia-cuda-nvrtc")
    before = doctor()
    for part in ("nvrtc", "fastapi"):  # Each command is run as it is printed, with no environment activated.
        command = re.search(r"run `(.*)`", before[part]["detail"])[1]
        subprocess.run(command, shell=True, cwd=work, env=environment, check=True)
    after = doctor()
    assert after["nvrtc"]["found"] and after["fastapi"]["found"] and "No broken requirements" in run("pip", "check")
    shutil.rmtree(tmp_path / "venv")
