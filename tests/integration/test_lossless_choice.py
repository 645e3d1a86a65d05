"""Which matrices `--weights lossless` compresses, and that the devices then hold them exactly."""

import json

import ml_dtypes
import numpy as np
import pytest
from awkward_weights import awkward
from builds import CONFIG, invoke
from click.testing import CliRunner
from safetensors.numpy import save_file

from benchmarks import lossless as benchmark
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.models import compressing
from kogen.models.shapes import SHAPES
from kogen.models.source import open_model
from kogen.runtime.packing import DeviceWeights, read_back
from kogen.runtime.simulator import SimulatedDevice, Simulation
from kogen.runtime.upload import upload_weights

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(compressing, "_FEWEST_LAYER_WEIGHTS", 0)
    monkeypatch.setattr(compressing, "_FEWEST_TASK_WEIGHTS", 0)


def save(folder, kind_of=lambda name: "ordinary", element=ml_dtypes.bfloat16, **sizes):
    (folder / "config.json").write_text(json.dumps(CONFIG | SIZES | sizes))
    tensors = {
        weight.names[0]: awkward(kind_of(weight.names[0]), *weight.shape, seed)
        if weight.role == "matrix"
        else np.ones(weight.shape)
        for seed, weight in enumerate(open_model(folder, None, weights=False).graph.weights)
    }
    save_file({name: tensor.astype(element) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def compressed(folder, weights=True):
    graph = open_model(folder, None, weights, quantised="lossless").graph
    labels = {weight.label for weight in graph.weights if weight.encoding}
    assert all(weight.encoding for weight in graph.weights if weight.label in labels)  # In every layer.
    return labels


def test_the_layers_matrices_are_compressed_with_or_without_their_weights(tmp_path, caplog):
    assert compressed(save(tmp_path)) == compressed(tmp_path, weights=False) == ATTENTION | MLP
    assert not caplog.text


def test_a_pruned_matrix_keeps_its_like_and_its_neighbour_in_16_bits(tmp_path, caplog):
    save(tmp_path, lambda name: "pruned" if "layers.1.mlp.up" in name else "ordinary")
    assert compressed(tmp_path) == ATTENTION | {"down_proj"}
    assert "gate_proj, up_proj take 16 bits on the device: they have so many zeros" in caplog.text


@pytest.mark.parametrize("columns", [128, 320, 488])
def test_a_matrix_that_would_be_mostly_padding_stays(tmp_path, caplog, columns):
    assert compressed(save(tmp_path, intermediate_size=columns)) == (ATTENTION | MLP) - {"down_proj"}
    assert "down_proj take 16 bits" in caplog.text


def test_layers_that_would_not_gain_stay(monkeypatch, caplog):
    monkeypatch.undo()
    assert compressed("llama-3.2-1b", weights=False) == ATTENTION | MLP and not caplog.text
    assert not compressed("qwen3-0.6b", weights=False)
    assert "read 15,728,640 lossless weights a layer" in caplog.text
    assert not compressed("qwen3-30b-a3b", weights=False)  # Only a token's own experts count.
    assert "read 56,623,104 lossless weights a layer" in caplog.text


def test_large_experts_are_compressed_but_not_their_router(tmp_path, monkeypatch):
    monkeypatch.undo()
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3-30b-a3b"] | {"moe_intermediate_size": 2048}))
    assert compressed(tmp_path / "config.json", weights=False) == ATTENTION | MLP


@pytest.mark.parametrize("shared_gpu", [False, True])
def test_what_each_gpu_reads_decides(tmp_path, monkeypatch, caplog, shared_gpu):
    monkeypatch.setattr(compressing, "_FEWEST_LAYER_WEIGHTS", 400_000)  # A layer has about half as many again.
    spec = BuildSpec.of(save(tmp_path), target="h200", weights="lossless", tp=2, shared_gpu=shared_gpu)
    assert render(spec).schedule.grid.quantised == shared_gpu
    assert ("no faster" in caplog.text) != shared_gpu


@pytest.mark.parametrize(("columns", "copies"), [(8192, 2), (8200, 3)])
def test_matrices_that_stay_get_enough_copies_in_flight(tmp_path, monkeypatch, columns, copies):
    monkeypatch.setattr(compressing, "_obstacle", lambda weights, *_: "pruned" if 8200 in weights[0].shape else None)
    (config := tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-3.2-1b"] | {"intermediate_size": columns}))
    schedule = render(BuildSpec.of(config, target="h200", weights="lossless")).schedule
    assert schedule.grid.long_places and schedule.stream.copies_in_flight == copies


def test_fp16_stays_fp16(tmp_path, caplog):
    assert not compressed(save(tmp_path, element=np.float16))
    assert open_model(tmp_path, None, True, quantised="lossless").weight_type == "fp16"
    assert "they are fp16" in caplog.text


@pytest.mark.parametrize("target", ["h200", "mi300x"])
def test_each_rank_holds_any_bits_exactly(tmp_path, monkeypatch, caplog, target):
    monkeypatch.setattr(compressing, "_MOST_OVERFLOWING", 1)
    kinds = {"gate_proj": "any bits", "up_proj": "a few zeros", "down_proj": "not finite", "q_proj": "pruned"}
    model = open_model(save(tmp_path, lambda name: kinds.get(name.split(".")[-2], "outliers")), None, True)
    schedule = render(BuildSpec.of(tmp_path, target=target, weights="lossless", tp=2)).schedule
    assert "o_proj take 16 bits" in caplog.text  # Each rank has 128 of its columns.
    ranks = [DeviceWeights(SimulatedDevice(schedule.target, Simulation()), schedule, rank=rank) for rank in range(2)]
    upload_weights(model.files, ranks, lambda size: None)
    assert {weight.label for weight in ranks[0].placed if weight.encoding} == (ATTENTION | MLP) - {"o_proj"}
    for weight in (weight for weight in model.graph.weights if weight.role == "matrix"):
        assert read_back(ranks, weight).tobytes() == model.files.read(weight).tobytes(), weight


def test_plan_counts_the_bytes_that_are_saved(tmp_path):
    save(tmp_path)
    plain, lossless = (
        render(BuildSpec.of(tmp_path, target="h200", weights=weights)).schedule for weights in (None, "lossless")
    )
    graph = open_model(tmp_path, None, weights=False).graph
    saved = sum(w.rows * w.columns for w in graph.weights if w.label in ATTENTION | MLP) * (16 - 12.25) / 8
    assert plain.weight_bytes - lossless.weight_bytes == plain.bytes_per_token(1) - lossless.bytes_per_token(1) == saved
    assert invoke("plan", tmp_path, "--target", "h200", "--weights", "lossless").exit_code == 0


def test_the_benchmark_counts_escapes_and_bits(tmp_path):
    save(tmp_path, lambda name: "dead column" if "down_proj" in name else "ordinary")
    figures = json.loads(CliRunner().invoke(benchmark.main, [str(tmp_path)]).stdout)[str(tmp_path)]
    assert (figures["bits_per_weight"], figures["overflowing_pieces"]) == (12.25, 0)
    assert 0 <= figures["matrices"]["down_proj"]["escapes_per_million"] - 1e6 / 512 < 300
