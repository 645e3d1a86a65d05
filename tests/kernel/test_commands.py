"""The command line, on tiny checkpoints."""

import json
import subprocess
import sys

import pytest
from builds import invoke
from checkpoints import EXAMPLES, copy_with, edit_tensors
from tokenizer_files import add_tokenizer

import kogen
from kogen.engine.launches import Launches
from kogen.io.digests import without_digest
from kogen.models.shapes import SHAPES
from kogen.runtime.cuda import find_card


@pytest.fixture(scope="module")
def talker(tiny, tmp_path_factory):
    return add_tokenizer(copy_with(tiny("llama"), tmp_path_factory.mktemp("talker") / "model"))


def test_run_streams_what_the_api_returns_and_says_where(talker, device):
    with kogen.load(talker, device=device) as engine:
        reply = engine.generate([{"role": "user", "content": "hi"}], 12, 0.9, top_k=40, top_p=0.9, seed=7)
        name = engine.device
    flags = ["--temperature", 0.9, "--top-k", 40, "--top-p", 0.9, "--seed", 7, "--max-tokens", 12, "--device", device]
    result = invoke("run", talker, "hi", "--chat", *flags)
    assert result.stdout_bytes.decode() == reply.text + "\n"
    assert f"[{name}: 12 tokens (length)" in result.stderr


def test_a_stop_string_ends_the_reply(talker, device):
    with kogen.load(talker, device=device) as engine:
        whole = engine.generate("hi", 40, 2.0, seed=1)
        stop = next(whole.text[n : n + 2] for n in range(5, 30) if whole.text[n : n + 2].isascii())
        cut = engine.generate("hi", 40, 2.0, seed=1, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert cut.token_ids == whole.token_ids[: len(cut.token_ids)] != whole.token_ids


def test_run_with_ids_on_random_weights_says_so(tiny, device):
    result = invoke("run", tiny("llama") / "config.json", "[1, 2]", "--ids", "--max-tokens", 3, "--device", device)
    assert len([int(word) for word in result.stdout.split()]) == 3
    assert "weights are random" in result.stderr


def test_chat_reuses_the_cache_between_turns(talker, device, monkeypatch):
    reused, admit = [], Launches.admit
    monkeypatch.setattr(Launches, "admit", lambda self, *given: (admit(self, *given), reused.append(self.reused)))
    result = invoke("chat", talker, "--max-tokens", 2, "--device", device, input="hello\n\nagain\n/reset\nother\n")
    assert result.exit_code == 0
    assert reused[0] == 0 and reused[1] >= len("_u:hello;a:") and reused[2] == len("_u:")


def test_verify_passes_a_sound_model_and_fails_a_wrong_architecture(tiny, tmp_path, device):
    result = invoke("verify", tiny("llama-biases-fp32-sharded"), "--tokens", 16, "--device", device, "--json")
    assert (result.exit_code, json.loads(result.stdout)["reference"]) == (0, "transformers")
    arch = tmp_path / "plain.py"
    arch.write_text("from kogen.models.mistral import forward\n")
    result = invoke("verify", tiny("llama-biases-fp32-sharded"), "--tokens", 16, "--device", device, "--arch", arch)
    assert result.exit_code == 1
    assert "is not the model that transformers runs" in result.stdout and "mlp.down_proj.bias" in result.stderr


def test_verify_finds_a_nan_that_its_tokens_miss_and_survives_transformers_refusing(tiny, tmp_path):
    folder = copy_with(tiny("llama"), tmp_path / "m", pad_token_id=999)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][77, 3].fill_(float("nan")))
    result = invoke("verify", folder, "--device", "sim", "--tokens", 2)
    assert result.exit_code == 1 and "against NumPy meaning" in result.stdout
    assert "not finite: model.embed_tokens.weight" in result.stdout


def test_build_writes_a_versioned_folder(tmp_path):
    (model := tmp_path / "model.json").write_text(json.dumps(SHAPES["qwen3-0.6b"]))
    result = invoke("build", model, "--target", "H200", "-o", tmp_path / "out")
    files = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert sorted(files) == [
        "compiler.json",
        "kernel.cu",
        "kernel.cubin",
        "kernel.sass",
        "resources.json",
        "schedule.txt",
    ]
    assert files["kernel.cubin"].startswith(b"\x7fELF")
    assert b"EXIT" in files["kernel.sass"]
    report, compiled = json.loads(files["resources.json"]), json.loads(files["compiler.json"])
    assert report["format"] == compiled["format"] == 1
    assert compiled["registers"] > 0 and report.keys() & compiled.keys() == {"format", "digest"}
    assert without_digest(files["schedule.txt"].decode()) in result.stdout
    assert str(tmp_path).encode() not in files["kernel.cu"]


@pytest.mark.full
def test_a_build_from_python_passes_the_check_and_diff_compares_its_registers(tiny, tmp_path):
    kogen.build(tiny("llama"), target="h200").write(tmp_path / "a")
    assert invoke("build", tiny("llama"), "--target", "h200", "-o", tmp_path / "a", "--check").exit_code == 0
    result = invoke("build", tiny("llama"), "--target", "h200", "--set", "warps=4", "-o", tmp_path / "b", "--json")
    assert (
        f"-> {json.loads(result.stdout)['registers']}"
        in invoke("diff", tmp_path / "a", tmp_path / "b").stdout.partition("Compiler\n  registers: ")[2]
    )


def test_targets_lists_the_descriptors():
    assert {"h100", "h200"} <= {line.split()[0] for line in invoke("targets").stdout.splitlines() if line}
    assert json.loads(invoke("targets", "h200", "--json").stdout)["h200"]["compute"]["sms"] == 132


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["build", "llama-3.2-1"], "did you mean llama-3.2-1b"),
        (["build", "~nobody/x"], "not a file"),
        (["build", "x" * 300, "--target", "y" * 300], "bundled target"),
        (["build", "--target", "h300"], "bundled target"),
        (["build", "--tp", "3"], "1, 2, 4 or 8"),
        (["build", "--set", "ring_stage=3"], "did you mean ring_stages"),
        (["build", "--set", "rows"], "KNOB=VALUE"),
        (["build", "--arch", "absent.py"], "no such architecture file"),
        (["build", "--arch", EXAMPLES / "gpt2.py"], "n_embd"),
        (["build", "--batch", "17"], "from 1 to 16"),
        (["build", "--batch", "2", "--prefill"], "build it apart"),
        (["run", "llama-3.2-1b", "hi", "--draft-tokens", "2"], "nothing makes drafts"),
        (["verify", "llama-3.2-1b", "--prefill", "--tokens", "1"], "--tokens 2 or more"),
        (["bench", "llama-3.2-1b", "--device", "sim"], "needs a GPU"),
        (["run", "llama-3.2-1b", "hi", "--device", "hip"], "AMD"),
        (["run", "llama-3.2-1b", "hi", "--ids"], "numbers"),
    ],
)
def test_bad_input_gets_a_short_message(words, message):
    result = invoke(*words)
    assert result.exit_code != 0 and message in result.stderr and not result.stdout


def test_the_installed_command_prints_no_traceback():
    if find_card():
        pytest.skip("needs a machine without a GPU")
    command = [sys.executable, "-m", "kogen", "run", "llama-3.2-1b", "hi", "--device", "cuda"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()) == (
        1,
        ["Error: no NVIDIA GPU was found; check `nvidia-smi`, or use --device sim"],
    )
