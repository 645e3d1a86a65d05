"""Each kind of bad input, through every command and every family that can meet it."""

import json
import shlex
import subprocess
import sys

import pytest
from builds import invoke, save_config
from checkpoints import DEEPSEEK_CASES, copy_with
from configs import CONFIGS

import kogen
from kogen import resources
from kogen.cli import measuring, profiling, tuning
from kogen.engine import hardware
from kogen.engine.context import choose_context
from kogen.models.source import open_model
from kogen.runtime.cards import find_card
from kogen.target.loading import load_target

LOADING = ["run", "chat", "serve", "verify", "bench", "profile"]
SCHEDULING = ["build", "plan", *LOADING]
# A published layout of each family and encoding that is not a plain decoder.
CHECKPOINTS = ["mixtral", "qwen3-moe", "granitemoe", "gpt-oss", *DEEPSEEK_CASES, "fp8-blocks", "mxfp4"]


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """A command's message. It must come before there is a device, and leave no file."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr(hardware, "simulate_gpus", None)
    for module in (measuring, profiling):
        monkeypatch.setattr(module, "require_gpu", lambda *given: None)
    monkeypatch.setattr(tuning, "_choose_harness", lambda device, target: (None, load_target(target)))

    def message(command, model, *words, target="H200"):
        own = ["hi"] * (command == "run") + ["--port=0"] * (command == "serve")
        own += ["--device", "sim"] * (command in LOADING)
        result = invoke(command, model, *own, "--target", target, *words)
        assert result.exit_code and not result.stdout and not list(work.iterdir())
        return result.stderr

    return message


@pytest.fixture
def checkpoint(request, tiny, tiny_quantised):
    return tiny_quantised(request.param)[0] if "fp" in request.param else tiny(request.param)


@pytest.mark.parametrize("command", [*SCHEDULING, "tune"])
def test_every_command_names_the_line_of_a_bad_file(refusal, tmp_path, command):
    model = save_config(tmp_path / "config.json")
    descriptor = (resources.TARGETS / "h200.yaml").read_text()
    (card := tmp_path / "card.yaml").write_text(descriptor.replace("  sms:", "  smss:"), "utf-16", newline="\r\n")
    assert "card.yaml:11: compute.smss: unknown" in refusal(command, model, target=card)
    card.write_text(descriptor.replace("format: 1", "format: 2"))
    assert "card.yaml:3: format: version 2 needs a newer kogen" in refusal(command, model, target=card)
    (arch := tmp_path / "arch.py").write_text("import sys\nsys.exit(0)\n")
    assert "arch.py:2: SystemExit" in refusal(command, model, "--arch", arch)
    arch.write_text("forward = 1\n", "utf-16")
    assert "arch.py:1: not UTF-8" in refusal(command, model, "--arch", arch)
    model.write_text(model.read_text()[:-1] + ',\n"rope_scaling": {\n"type": "dynamic"}}', "utf-8-sig", newline="\r\n")
    assert "config.json:3: rope_scaling.type" in refusal(command, model)
    model.write_text('{\n// mine\n"a": 1}')
    assert "config.json:2: not valid JSON: Expecting property name" in refusal(command, model)


@pytest.mark.parametrize("command", SCHEDULING)
def test_every_command_refuses_what_the_card_cannot_hold(refusal, tmp_path, command):
    model = save_config(tmp_path / "config.json")
    assert all(number in refusal(command, model, "--set", "blocks=133") for number in ("133", "132"))
    assert "allows 232,448" in refusal(command, save_config(model, head_dim=1 << 16))


@pytest.mark.parametrize("command", LOADING)
def test_every_command_that_loads_names_a_damaged_checkpoint(refusal, tmp_path, command):
    folder = save_config(tmp_path / "model/config.json").parent
    (folder / "pytorch_model.bin").touch()
    assert "does not unpickle" in refusal(command, folder)
    assert "a file of weights; name a folder" in refusal(command, folder / "pytorch_model.bin")
    (folder / "model.safetensors").symlink_to("lost")
    assert "model.safetensors: cannot read this shard" in refusal(command, folder)
    (folder / "generation_config.json").write_text('{\n"eos_token_id": [2,]}')
    assert "generation_config.json:2: not valid JSON" in refusal(command, folder)


@pytest.mark.parametrize("command", ["run", "chat", "bench", "profile"])
def test_a_bad_sampling_option_is_refused_before_the_model_loads(refusal, tmp_path, command):
    assert "top_p must be" in refusal(command, save_config(tmp_path / "config.json"), "--top-p", 2)


@pytest.mark.parametrize("command", ["run", "bench", "profile"])  # Chat's temperature is the checkpoint's.
def test_sampling_options_without_a_temperature_get_a_note(refusal, command):
    assert "do nothing to a greedy reply" in refusal(command, "absent", "--top-k", 50)
    assert "greedy" not in refusal(command, "absent", "--top-k", 50, "--temperature", 1)


@pytest.mark.parametrize(
    ("options", "message"), [({"knobs": "rows=2"}, "a mapping"), ({"simulation": {"seed": 1}}, "kogen.Simulation")]
)
def test_keywords_of_the_wrong_type(options, message):
    with pytest.raises(kogen.KogenError, match=message):
        kogen.load("qwen3-0.6b", device="sim", **options)


@pytest.mark.parametrize("length", [8, 8.0, "8"])
def test_a_models_length_is_its_context_however_it_is_written(tmp_path, length):
    path = save_config(tmp_path / "config.json", max_position_embeddings=length)
    assert choose_context(open_model(path, None, weights=False), None) == 8


@pytest.mark.parametrize(
    ("settings", "note"),
    [({"eos_token_ids": [7]}, "did you mean eos_token_id?"), ({"eos_token_id": 257}, "beyond the vocabulary")],
)
def test_an_end_token_that_ends_nothing_gets_a_note(tiny, tmp_path, caplog, settings, note):
    folder = copy_with(tiny("llama"), tmp_path / "m")
    open_model(folder, None, weights=True)
    assert not caplog.text
    (folder / "generation_config.json").write_text(json.dumps(settings))
    open_model(folder, None, weights=True)
    assert note in caplog.text


def test_a_tilde_is_the_home_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(save_config(tmp_path / "work/config.json").parent)
    (tmp_path / "arch.py").write_text("from kogen.models.llama import forward\n")
    assert invoke("plan", "~/work/config.json", "--arch=~/arch.py", "--output=~/plan.svg").exit_code == 0
    assert (tmp_path / "plan.svg").exists()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("$KOGEN run qwen3-0.6b - <&-", 1, "the prompt is empty"),
        ("$KOGEN targets >/dev/full", 1, "cannot write the output: No space left"),
        ("PYTHONIOENCODING=latin1 $KOGEN plan 東.json", 0, "?.json"),
    ],
)
def test_standard_streams_that_are_closed_full_or_not_utf8(tmp_path, line, status, message):
    save_config(tmp_path / "東.json")
    line = line.replace("$KOGEN", shlex.join([sys.executable, "-m", "kogen"]))
    done = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, encoding="latin1")
    assert done.returncode == status and message in done.stdout + done.stderr and "Traceback" not in done.stderr


@pytest.mark.skipif(find_card() is not None, reason="needs a machine without a GPU")
@pytest.mark.parametrize("words", ["bench qwen3-0.6b", "profile qwen3-0.6b", "tune qwen3-0.6b", "targets --probe"])
def test_what_needs_a_gpu_says_so(words):
    result = invoke(*words.split())
    assert result.exit_code == 1 and "GPU" in result.stderr


# Gemma 3 and 4 have settings for each layer type, in Phi-3 `yarn` means longrope, and the last two have no RoPE.
OTHER_ROPES = ("gemma3_text", "gemma4_text", "phi3", "nemotron_h", "kimi_linear")


@pytest.mark.parametrize("family", [name for name in CONFIGS if name not in OTHER_ROPES])
def test_every_family_reads_each_spelling_of_rope(tmp_path, family):
    def ropes(**changes):
        config = {**CONFIGS[family], "rope_scaling": None, "rope_parameters": None, **changes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        graph = open_model(tmp_path / "config.json", None, weights=False).graph
        return [node.op.rope for node in graph.nodes if node.op.name == "rope"]

    yarn = {"factor": 4.0, "original_max_position_embeddings": 64}
    old = ropes(rope_scaling={"type": "yarn", **yarn})
    assert old == ropes(rope_parameters={"rope_type": "yarn", **yarn}) and old[0].factor == 4
    for key in ("rope_scaling", "rope_parameters"):
        with pytest.raises(kogen.CheckpointError, match=f"{key}.rope_type.*dynamic"):
            ropes(**{key: {"rope_type": "dynamic"}})


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_refuses_a_misspelt_key(tmp_path, family):
    path = save_config(tmp_path / "config.json", **CONFIGS[family], tie_word_embedding=True)
    path.write_text(path.read_text().replace('"tie_word_embeddings": true, ', ""))
    with pytest.raises(kogen.CheckpointError, match="did you mean tie_word_embeddings"):
        open_model(path, None, weights=False)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, indirect=True)
def test_every_layout_has_its_ties_end_tokens_and_length_checked(checkpoint, tmp_path):
    tied = json.loads((checkpoint / "config.json").read_text())["tie_word_embeddings"]
    with pytest.raises(kogen.CheckpointError, match="no tensor lm_head.weight" if tied else "is tied to .* differs"):
        open_model(copy_with(checkpoint, tmp_path / "tie", tie_word_embeddings=not tied), None, weights=True)
    folder = copy_with(checkpoint, tmp_path / "ends", eos_token_id=2)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}', "utf-16")
    assert open_model(folder, None, weights=True).end_tokens == (2, 7)
    (shard := folder / "model.safetensors").write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(kogen.CheckpointError, match=r"model\.safetensors: truncated"):
        open_model(folder, None, weights=True)
