"""The limits in docs/reference: what is at one passes, and what is past one is refused quickly."""

import json
import time
from contextlib import contextmanager

import numpy as np
import pytest
from builds import invoke, save_config
from configs import CONFIGS
from safetensors.numpy import save_file

from kogen import KogenError
from kogen.checkpoint import shards
from kogen.checkpoint.config import read_config
from kogen.dsl import tracing
from kogen.io.documents import read_json, read_yaml
from kogen.models.source import open_model

ALIASES = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGES = ALIASES.replace("[", "{<<: [").replace("]", "]}")


@contextmanager
def refused_quickly(message):
    start = time.process_time()
    with pytest.raises(KogenError, match=message):
        yield
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_json, lambda: "{}" + " " * (8 << 20), "limit of 8 MiB"),
        (read_json, lambda: '{"a":' + "[" * 32 + "]" * 32 + "}", "limit is 32 levels"),
        (read_json, lambda: "[" * 10**6, "limit is 32 levels"),
        (read_json, lambda: '{\n"a": 1' + "0" * 40 + "}", ":2: .*limit of 40 digits"),
        (read_json, lambda: '{"a": ' + "9" * 10**6 + "}", "limit of 40 digits"),
        (read_json, lambda: '{"a": 1,\n"a": 2,\n"b": {"a": 3}}', ":2: a: this key is repeated"),
        (read_yaml, lambda: "a: 1\n" + "#" * (256 << 10), "limit of 256 KiB"),
        (read_yaml, lambda: "a: " + "[" * 10**5, ":1: .*limit is 32 levels"),
        (read_yaml, lambda: "a: &a [*a]", "limit is 32 levels"),
        (read_yaml, lambda: "a: [" + "1," * 10**5 + "]", "limit of 5,000 keys and values"),
        (read_yaml, lambda: ALIASES, "aliases expanded"),
        (read_yaml, lambda: MERGES, "aliases expanded"),
        (read_yaml, lambda: "\na: " + "9" * 41, ":2: .*limit of 40 digits"),
        (read_yaml, lambda: "\na: 2024-02-30", ":2: .*is no timestamp"),
        (read_yaml, lambda: "\na: !!bool maybe", ":2: .*is no bool"),
        (read_yaml, lambda: "\na: \x07", ":2: .*control character 0x07"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.__name__.strip("<>"),
)
def test_a_document_past_a_limit(tmp_path, read, text, message):
    (tmp_path / "file").write_text(text())
    with refused_quickly(message):
        read(tmp_path / "file", KogenError)


@pytest.mark.parametrize("read", [read_json, read_yaml])
def test_a_document_at_the_limits(tmp_path, read):
    text = '{"deep": ' + "[" * 31 + "]" * 31 + ', "long": -' + "9" * 40 + "}"
    (tmp_path / "file").write_text(text)
    assert read(tmp_path / "file", KogenError).data == json.loads(text)


def test_aliases_and_merges_within_the_limit_are_expanded(tmp_path):
    (tmp_path / "file").write_text("a: &a {k: 1}\nb: {<<: *a, j: 2}\n")
    assert read_yaml(tmp_path / "file", KogenError).data["b"] == {"k": 1, "j": 2}


def test_a_leading_zero_never_makes_a_number_octal(tmp_path):
    (path := tmp_path / "a.yaml").write_text("a: [010, +010, -010]")
    assert read_yaml(path, KogenError).data == {"a": [10, 10, -10]}


def test_a_config_of_too_many_keys(tmp_path):
    with refused_quickly("limit is 1,000"):
        read_config(save_config(tmp_path / "config.json", **dict.fromkeys(map(str, range(1000)))))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"num_hidden_layers": 501}, r"config.json:1: num_hidden_layers: .* 500"),
        ("llama", {"num_hidden_layers": True}, "expected a number"),
        ("deepseek_v4", {"num_hidden_layers": 251}, r"num_hidden_layers: .* 250"),
        ("laneformer", {"num_attention_heads": 4098}, r"num_attention_heads: .* 4096"),
        ("gpt_oss", {"rope_scaling": {"type": "yarn", "beta_slow": 5e-324}}, "beta_slow must be a positive"),
        ("mixtral", {"num_local_experts": 1025}, r"num_local_experts: .* 1024"),
        ("mistral", {"sliding_window": (1 << 32) + 3}, r"sliding_window: .* 1073741824"),
        ("qwen2", {"sliding_window": (1 << 32) + 3}, r"config.json: .*window is above the limit"),
        ("deepseek_v3", {"n_shared_experts": 1 << 20}, r"config.json: .*limit is 16,777,216 \(decoder.py:\d+\)"),
    ],
)
def test_a_model_past_a_limit(tmp_path, family, changes, message):
    with refused_quickly(message):
        open_model(save_config(tmp_path / "config.json", **CONFIGS[family] | changes), None, weights=False)


@pytest.mark.parametrize(
    ("layers", "steps", "message"),
    [
        (10**6, 0, "1,000,000 layers; the limit is 500"),
        (500, 100, "limit of 2,000 operators"),
        (1, 1000, "1,000 in a layer"),
    ],
)
def test_an_architecture_past_a_limit(tmp_path, monkeypatch, layers, steps, message):
    monkeypatch.setattr(tracing, "MAX_OPERATORS", 2000)
    (tmp_path / "arch.py").write_text(f"""
import kogen.dsl as kg

def forward(tokens, w, config):
    def block(x, index):
        x = kg.linear(x, w.layers[index], 16)
        for _ in range({steps}):
            x = kg.tanh(x)
        return x

    return kg.linear(kg.layers(block, kg.embedding(tokens, w.table, 16, 16), {layers}), w.head, 16)
""")
    result = invoke("plan", save_config(tmp_path / "config.json"), "--arch", tmp_path / "arch.py", "--target", "h200")
    assert "arch.py:" in result.stderr and message in result.stderr


def save_index(folder, homes):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}, indent=0))


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        ({f"t{n}": f"{n}.safetensors" for n in range(4097)}, "4,097 shards; kogen reads from 1 to 4,096"),
        ({}, "0 tensors"),
        ({"a": "1.safetensors", "b": "../other.safetensors"}, ":4: weight_map.b: .* not a file inside"),
        ({"a": "\0"}, "not a file inside"),
        ({"a": "x" * 300}, "cannot read this shard"),
    ],
    ids=range(5),
)
def test_a_bad_index(tmp_path, homes, message):
    save_index(tmp_path, homes)
    with refused_quickly(message):
        shards.read_entries(tmp_path)


def test_the_index_chooses_between_copies_and_tensors_are_counted(tmp_path, monkeypatch):
    for number, names in ((1, "ab"), (2, "abc")):
        save_file(dict.fromkeys(names, np.float32([number])), tmp_path / f"{number}.safetensors")
    save_index(tmp_path, {"a": "1.safetensors", "b": "2.safetensors"})
    assert {name: entry.read()[0] for name, entry in shards.read_entries(tmp_path).items()} == {"a": 1, "b": 2, "c": 2}
    monkeypatch.setattr(shards, "MAX_TENSORS", 2)
    with refused_quickly("limit of 2 tensors"):
        shards.read_entries(tmp_path)


def test_a_header_that_is_too_long(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(((32 << 20) + 1).to_bytes(8, "little"))
        file.truncate(33 << 20)
    with refused_quickly("limit is 32 MiB"):
        shards.read_entries(tmp_path)
