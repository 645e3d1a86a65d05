"""Small models as configurations, and build folders made without a compiler."""

import json
import re
import struct
import subprocess

from click.testing import CliRunner

from kogen.cli import main
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.target.loading import load_target
from kogen.toolchain import clang
from kogen.toolchain.elf import EXECUTABLE
from kogen.toolchain.fetching import fetch_clang
from kogen.toolchain.kernels import Compiled
from kogen.toolchain.usage import Usage

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 512,
}


def invoke(*words, **options):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False, **options)


def save_config(path, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**CONFIG, **changes}))
    return path


def save_build(folder, target="h200", arch=None, knobs=None, **changes):
    """The committed files only, as a fresh checkout has them."""
    config = save_config(folder.parent / f".{folder.name}" / "small.json", **changes)
    folder.mkdir()
    for name, content in (
        render(BuildSpec(config, load_target(target), arch=arch, knobs=knobs)).contents.committed_files().items()
    ):
        (folder / name).write_bytes(content)
    return folder


def instant_compiler(source, schedule):
    """In place of `compile_kernel`, for tests of what is written and where. Its ELF has one empty section of code."""
    elf = struct.pack("<40xQ10xHH2x", 64, 64, 1) + struct.pack("<4xIQ48x", 1, EXECUTABLE)
    return Compiled(elf + f"binary of {len(source)}".encode(), Usage("some compiler 1.0", 96, 0, 0), "listing\n")


def require_compiler(target):
    """Only `full` tests call this for mi355x, since its clang is a large download."""
    if load_target(target).architecture in clang.ARCHITECTURES:
        fetch_clang()


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def with_fault(source, pattern, replacement):
    """Replaces the first match, which must exist."""
    source, count = re.subn(pattern, replacement, source, count=1)
    assert count == 1, pattern
    return source


def snapshot(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def git(*words):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *settings, *words], check=True, capture_output=True, text=True).stdout
