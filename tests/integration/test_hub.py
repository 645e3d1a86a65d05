"""What is fetched from the hub, and what is refused before that."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from adapters import meaning_logits, save_adapter
from checkpoints import copy_with
from hubs import Hub

import kogen
from kogen.engine import hardware
from kogen.models.shapes import SHAPES
from kogen.models.source import open_model
from kogen.review.project import read_project
from kogen.runtime.simulator import SimulatedDevice

SHARDED, INDEX = "llama-biases-fp32-sharded", "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return Hub(tmp_path / "cache", monkeypatch)


def logits_of(model):
    return meaning_logits(open_model(model, None, weights=True), [1, 2, 3])


def with_shards(source, target, rename, move=True):
    index = json.loads((copy_with(source, target) / INDEX).read_text())
    names = {old: rename(number) for number, old in enumerate(sorted(set(index["weight_map"].values())))}
    for old, new in names.items() if move else ():
        (target / new).parent.mkdir(exist_ok=True)
        (target / old).rename(target / new)
    index["weight_map"] = {tensor: names[old] for tensor, old in index["weight_map"].items()}
    (target / INDEX).write_text(json.dumps(index))
    return target, sorted(str(Path(name)) for name in names.values())


@pytest.mark.parametrize("name", ["weights_{}.safetensors", "./parts/{}.safetensors", "[{}]*.safetensors", "shard{}"])
def test_what_the_index_lists_is_fetched_and_nothing_else(tiny, tmp_path, hub, name):
    folder, shards = with_shards(tiny(SHARDED), tmp_path / "m", name.format)
    for other in ("consolidated.safetensors", "model-old.safetensors", "0a.safetensors", "pytorch_model.bin", "a.py"):
        (folder / other).write_text("unused")
    hub.publish("owner/name", folder)
    np.testing.assert_array_equal(logits_of("owner/name"), logits_of(tiny(SHARDED)))
    assert hub.weights == shards


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../{}.safetensors", "not a file inside"),
        ("/tmp/{}.safetensors", "not a file inside"),
        ("..\\{}.safetensors", "not a file inside"),
        ("parts{}/", "not a file inside"),
        ("pytorch_model-{}.bin", "does not fetch pickles"),
        ("lost-{}.safetensors", "lists 'lost-0.safetensors', which is not in the repository"),
    ],
)
def test_an_index_that_lists_what_cannot_be_fetched_is_refused(tiny, tmp_path, hub, name, message):
    folder, _ = with_shards(tiny(SHARDED), tmp_path / "m", name.format, move=False)
    (folder / "pytorch_model-0.bin").write_text("pickle")
    hub.publish("owner/name", folder)
    with pytest.raises(kogen.CheckpointError, match=message):
        logits_of("owner/name")
    assert not hub.weights


def test_the_config_can_name_the_file_of_weights(tiny, tmp_path, hub):
    folder = copy_with(tiny("llama"), tmp_path / "m", transformers_weights="other.safetensors")
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    hub.publish("owner/name", folder)
    np.testing.assert_array_equal(logits_of("owner/name"), logits_of(tiny("llama")))
    with pytest.raises(kogen.CheckpointError, match=r"transformers_weights: .*inside"):
        logits_of(copy_with(folder, tmp_path / "n", transformers_weights="../m/other.safetensors"))


def test_a_repository_of_pickles_is_refused(tiny, tmp_path, hub):
    folder = copy_with(tiny("llama"), tmp_path / "m")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.publish("owner/name", folder)
    with pytest.raises(kogen.CheckpointError, match=r"owner/name has no model\.safetensors.*does not fetch pickles"):
        logits_of("owner/name")
    assert not hub.weights


def test_a_revision_is_a_branch_or_a_commit(tiny, hub):
    hub.publish("owner/name", tiny("llama"))
    commit = hub.publish("owner/name", tiny(SHARDED), "refs/pr/1")
    for name, case in (("", "llama"), ("@refs/pr/1", SHARDED), (f"@{commit}", SHARDED)):
        np.testing.assert_array_equal(logits_of(f"owner/name{name}"), logits_of(tiny(case)))
    with pytest.raises(kogen.CheckpointError, match="owner/name has no branch, tag or commit 'v9'"):
        logits_of("owner/name@v9")
    for name in ("owner/name@", "owner/name@a/../../b"):
        with pytest.raises(kogen.CheckpointError, match="owner/name@revision"):
            logits_of(name)


def test_all_files_come_from_one_commit_though_the_branch_moves(tiny, hub):
    hub.publish("owner/name", tiny("llama"))
    hub.after_fetch = lambda: hub.publish("owner/name", tiny(SHARDED))
    np.testing.assert_array_equal(logits_of("owner/name"), logits_of(tiny("llama")))


def test_a_project_names_revisions_for_the_model_and_the_draft(tiny, tmp_path, hub):
    hub.publish("owner/name", tiny("llama"), "refs/pr/1")
    hub.publish("owner/small", tiny(SHARDED), "v2")
    entry = "{model: owner/name@refs/pr/1, draft: owner/small@v2, target: h200}"
    (tmp_path / "kogen.yaml").write_text(f"format: 1\nbuilds:\n  - {entry}\n")
    (job,) = read_project(tmp_path / "kogen.yaml").jobs
    assert job.folder.name == "name@refs-pr-1-h200-draft"
    assert "build owner/name@refs/pr/1 --target h200 --draft owner/small@v2" in job.render().planned.command
    assert not hub.weights


def test_an_adapter_and_its_base_at_a_revision_come_from_the_hub(tiny, tmp_path, hub):
    adapter = save_adapter(tmp_path / "a", tiny("llama"), target_modules=["q_proj"])
    expected, file = logits_of(adapter), adapter / "adapter_config.json"
    named = {"base_model_name_or_path": "owner/base", "revision": "v1"}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    hub.publish("owner/base", tiny(SHARDED))
    hub.publish("owner/base", tiny("llama"), "v1")
    hub.publish("owner/adapter", adapter)
    assert open_model("owner/adapter", None, weights=False).graph.vocabulary == 257 and not hub.weights
    for model in ("owner/adapter", adapter):
        np.testing.assert_array_equal(logits_of(model), expected)
    assert hub.weights == ["adapter_model.safetensors", "model.safetensors"]

    file.write_text(file.read_text().replace("owner/base", "owner/gone"))
    with pytest.raises(kogen.CheckpointError, match="base_model_name_or_path: 'owner/gone' is not a folder here"):
        logits_of(adapter)
    hub.publish("owner/both", shutil.copytree(adapter, copy_with(tiny("llama"), tmp_path / "b"), dirs_exist_ok=True))
    np.testing.assert_array_equal(logits_of("owner/both"), expected)


def test_an_adapter_that_does_not_fit_its_base_costs_no_download(tiny, tmp_path, hub):
    file = save_adapter(tmp_path / "a", tiny("llama"), target_modules=["q_proj"]) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "owner/other"}))
    hub.publish("owner/other", tiny("llama-head-32-of-64"))
    with pytest.raises(kogen.CheckpointError, match="check that this is the adapter's base"):
        logits_of(file.parent)
    assert not hub.weights


def test_a_model_that_cannot_fit_is_refused_from_its_config(tmp_path, hub):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text(json.dumps(SHAPES["deepseek-v3"]))
    (tmp_path / "m/model.safetensors").write_text("690 GB")
    hub.publish("owner/name", tmp_path / "m")
    with pytest.raises(kogen.KogenError, match=r"6\d\d\.\d+ GB"):
        kogen.load("owner/name", "h100", device="sim")
    assert not hub.weights


@pytest.mark.parametrize("remote", ["model", "draft"])
def test_free_memory_is_checked_before_either_model_is_fetched(tiny, hub, monkeypatch, remote):
    hub.publish("owner/name", tiny("llama"))
    monkeypatch.setattr(SimulatedDevice, "free_bytes", lambda self: 100_000)
    with pytest.raises(kogen.DeviceError, match="GB free"):
        kogen.load(device="sim", **{"model": tiny("llama"), "draft": tiny("llama"), remote: "owner/name"})
    assert not hub.weights


def test_a_gpu_that_cannot_be_opened_costs_no_download(tiny, hub, monkeypatch):
    def refuse(*_):
        raise kogen.DeviceError("the driver is too old")

    hub.publish("owner/name", tiny("llama"))
    monkeypatch.setattr(hardware, "simulate_gpus", refuse)
    with pytest.raises(kogen.DeviceError, match="too old"):
        kogen.load("owner/name", device="sim")
    assert not hub.weights


def test_other_refusals_cost_no_download(tiny, tmp_path, hub):
    hub.publish("owner/name", tiny("llama"))
    broken = copy_with(tiny("llama"), tmp_path / "m")
    (broken / "model.safetensors").write_bytes(b"")
    for options in ({"context": 0}, {"draft": "owner/none"}, {"first_prompt": "Hello"}, {"draft": broken}):
        with pytest.raises(kogen.KogenError):
            kogen.load("owner/name", device="sim", **options)
    assert not hub.weights
