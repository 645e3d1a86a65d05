"""Every loader gets damaged copies of a sound file, and may raise nothing but a KogenError.

KOGEN_FUZZ=100 runs a hundred times the examples, from a new seed.
"""

import json
import os
import shutil
from contextlib import suppress
from itertools import cycle

import numpy as np
import pytest
import yaml
from builds import invoke, save_build, save_config
from configs import CONFIGS, QUANTISATIONS
from damage import damaged_bytes, damaged_data, damaged_lines, damaged_text
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save
from tokenizer_files import add_tokenizer

from kogen import KogenError, resources
from kogen.checkpoint.shards import read_entries
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.compiler.tuned_file import read_winner
from kogen.io.documents import read_json, read_yaml
from kogen.models.families import FAMILIES
from kogen.models.source import open_model
from kogen.review.project import read_project
from kogen.target.loading import load_target
from kogen.text.chats import Conversation
from kogen.text.tokenizer import Tokenizer

SCALE = int(os.environ.get("KOGEN_FUZZ", 1))
PROJECT = {
    "format": 1,
    "builds": [
        {"model": "qwen3-0.6b", "target": "h200", "tp": 2, "knobs": {"warps": 8}, "weights": "fp8", "output": "a"},
        {"model": "llama-3.2-1b", "target": "mi300x", "batch": 2, "draft": "qwen3-0.6b", "draft_tokens": 2},
    ],
}


def fuzzed(examples):
    quiet = list(HealthCheck)
    patient = settings(
        max_examples=examples * SCALE, derandomize=SCALE == 1, suppress_health_check=quiet, phases=[Phase.generate]
    )
    return lambda test: patient(given(data=st.data())(test))


def as_json(data):
    return json.dumps(data, indent=1).encode()


def as_yaml(data):
    return yaml.safe_dump(data).encode()


def damaged(sound, write):
    return damaged_data(sound).map(write) | damaged_text(write(sound))


def assert_answers(*words):
    """`invoke` lets any other exception through."""
    result = invoke(*words)
    assert result.stdout if result.exit_code == 0 else "Error: " in result.stderr


def assert_plans_and_renders(model, target, *words):
    assert_answers("plan", model, "--target", target, "--no-tuned", "--tokens", 1, *words)
    with suppress(KogenError):
        rendered = render(BuildSpec(model, load_target(target), tuned=False))
        assert all(rendered.contents.committed_files().values())
        assert all(np.isfinite(one.rope.table(one.head_dim, 2)).all() for one in rendered.schedule.rope_tables)


@pytest.mark.parametrize(("read", "write"), [(read_json, as_json), (read_yaml, as_yaml)])
@fuzzed(150)
def test_documents(tmp_path, read, write, data):
    (path := tmp_path / "file").write_bytes(data.draw(damaged_text(write(PROJECT)) | damaged_bytes(write(PROJECT))))
    try:
        document = read(path, KogenError)
    except KogenError as error:
        assert str(error).startswith(f"{path}:")
    else:
        assert all(1 <= line <= len(path.read_bytes()) for line in document.lines.values())


def test_the_sound_configs_have_every_family_and_plan(tmp_path):
    assert {FAMILIES[family] for family in CONFIGS} == set(FAMILIES.values())
    for config, quantisation in zip(reversed(CONFIGS.values()), cycle([None, *QUANTISATIONS])):
        (tmp_path / "config.json").write_bytes(as_json({**config, "quantization_config": quantisation}))
        result = invoke("plan", tmp_path / "config.json", "--target", "h200", "--no-tuned", "--tokens", 1)
        assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("family", CONFIGS)
@fuzzed(8)
def test_configs(tmp_path, family, data):
    config = {**CONFIGS[family], "quantization_config": data.draw(st.sampled_from([None, *QUANTISATIONS]))}
    (tmp_path / "config.json").write_bytes(as_json(data.draw(damaged_data(config))))
    assert_plans_and_renders(tmp_path / "config.json", "h200")


@pytest.mark.parametrize("name", ["h200", "mi300x"])
@fuzzed(20)
def test_descriptors(tmp_path, name, data):
    sound = read_yaml(resources.TARGETS / f"{name}.yaml", KogenError).data
    (path := tmp_path / "card.yaml").write_bytes(data.draw(damaged_data(sound).map(as_yaml)))
    assert_answers("targets", path)
    model = save_config(tmp_path / "config.json", num_hidden_layers=1)
    assert_plans_and_renders(model, path, "-o", tmp_path / "plan.svg")


@fuzzed(30)
def test_project_files(tmp_path, data):
    (path := tmp_path / "kogen.yaml").write_bytes(data.draw(damaged(PROJECT, as_yaml)))
    try:
        assert all(job.entry.startswith(f"{path}:") for job in read_project(path).jobs)
    except KogenError as error:
        assert str(error).startswith(f"{path}:")


@fuzzed(80)
def test_tuned_files(tmp_path, data):
    sound = read_yaml(resources.TUNED / "llama-3.1-8b-h200.yaml", KogenError).data
    (path := tmp_path / "tuned.yaml").write_bytes(data.draw(damaged(sound, as_yaml)))
    try:
        assert all(type(value) in (int, str) for value in read_winner(path).knobs.values())
    except KogenError as error:
        assert str(error).startswith(f"{path}:")


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """The smallest model's config.json, and the header and the data of its weights."""
    config = save_config(tmp_path_factory.mktemp("shard") / "config.json", num_hidden_layers=1)
    weights = open_model(config, None, weights=False).graph.weights
    whole = save({weight.names[0]: np.zeros(weight.shape, np.float16) for weight in weights})
    end = 8 + int.from_bytes(whole[:8], "little")
    return config, json.loads(whole[8:end]), whole[end:]


@fuzzed(80)
def test_safetensors_headers_and_indexes(tmp_path, shard, data):
    config, header, body = shard
    sound = {"header": header, "index": {"metadata": {}, "weight_map": dict.fromkeys(header, "1.safetensors")}}
    files, chosen = {name: as_json(sound[name]) for name in sound}, data.draw(st.sampled_from(list(sound)))
    files[chosen] = data.draw(damaged(sound[chosen], as_json))
    length = len(files["header"]).to_bytes(8, "little")
    length = data.draw(st.one_of(*[st.just(length)] * 3, st.binary(max_size=8)))
    (tmp_path / "1.safetensors").write_bytes(length + files["header"] + body)
    (tmp_path / "model.safetensors.index.json").write_bytes(files["index"])
    shutil.copy(config, tmp_path)
    try:
        model = open_model(tmp_path, None, weights=True)
    except KogenError as error:
        assert str(error).startswith(str(tmp_path))
    else:
        assert all(model.files.read(weight).shape == weight.shape for weight in model.graph.weights)
        assert len(read_entries(tmp_path)) >= len(header)


@fuzzed(80)
def test_tokenizer_files(tmp_path, data):
    name = data.draw(st.sampled_from(["tokenizer.json", *["tokenizer_config.json"] * 2]))
    sound = json.loads((add_tokenizer(tmp_path) / name).read_text())
    if "model" in sound:
        sound["model"]["vocab"] = {"h": 0, "i": 1}
    else:
        sound["eos_token"] = {"content": "<s>"}
        sound["chat_template"] = [{"name": "default", "template": sound["chat_template"]}]
    (tmp_path / name).write_bytes(data.draw(damaged(sound, as_json)))
    with suppress(KogenError):
        tokenizer = Tokenizer(tmp_path)
        assert isinstance(tokenizer.decode(tokenizer.encode("hi")), str)
        assert all(
            token >= 0 for token in tokenizer.encode_chat(Conversation([{"role": "user", "content": "hi"}])).token_ids
        )


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return save_build(tmp_path_factory.mktemp("builds") / "sound", **CONFIGS["mixtral"])


@fuzzed(40)
def test_build_folders(tmp_path, built, data):
    shutil.copytree(built, tmp_path, dirs_exist_ok=True)
    name = data.draw(st.sampled_from([*["schedule.txt"] * 3, "resources.json", "kernel.cu"]))
    sound = (built / name).read_bytes()
    damage = damaged(json.loads(sound), as_json) if name.endswith("json") else damaged_lines(sound)
    (tmp_path / name).write_bytes(data.draw(damage))
    form = data.draw(st.sampled_from([[], ["--json"], ["--markdown"]]))
    assert_answers("diff", *data.draw(st.permutations([built, tmp_path])), *form)
