"""Reading AWQ, GPTQ and compressed-tensors checkpoints. No kernel runs."""

import json

import numpy as np
import pytest
import torch
from adapters import meaning_logits
from builds import save_config
from checkpoints import copy_with, edit_tensors
from int4_checkpoints import INT4_CASES
from safetensors.numpy import load_file

from kogen.bench.accuracy import relative_error
from kogen.checkpoint.dequantised import dequantised_tensors
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.encodings.int4 import INT4, quantise_int4
from kogen.errors import CheckpointError
from kogen.ir.meaning import Interpreter
from kogen.models.source import open_model
from kogen.schedule.passes.sharding import shard

DOWN, UP = "model.layers.0.mlp.down_proj.", "model.layers.0.mlp.up_proj."


def read_all(folder):
    model = open_model(folder, None, weights=True)
    return dequantised_tensors(model.files, model.graph.weights)


def encodings(folder, weights):
    return [weight.encoding for weight in open_model(folder, None, weights=weights).graph.weights]


def with_settings(folder, to, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    return copy_with(folder, to, quantization_config=settings | changes)


def scheme(**changes):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 128, **changes}}}}


@pytest.mark.parametrize("case", [case for case in INT4_CASES if case != "several-chunks"])
def test_every_weight_is_read_exactly_and_the_settings_alone_give_the_same_encodings(int4, case, caplog):
    folder, twin = int4(case)
    found, expected = read_all(folder), load_file(twin / "model.safetensors")
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name], tensor, name)
    assert encodings(folder, weights=True) == encodings(folder, weights=False)
    assert "does not use" not in caplog.text
    assert any(encodings(folder, weights=True)) and ("act-order" in caplog.text) == ("act-order-experts" in case)


@pytest.mark.parametrize("ranks", [1, 2])
def test_with_act_order_the_input_follows_the_columns_and_one_order_serves_the_matrices_of_an_input(
    int4, tmp_path, ranks
):
    def own_order_for_up(tensors):
        tensors[UP + "g_idx"] = tensors[UP + "g_idx"].flip(0)

    def own_columns_for_up(tensors):
        tensors[UP + "weight"] = torch.from_numpy(read_all(changed)[UP + "weight"])

    folder, twin = int4("gptq-act-order")
    changed = edit_tensors(copy_with(folder, tmp_path / "m"), own_order_for_up)
    model = open_model(changed, None, weights=True)
    other = open_model(edit_tensors(copy_with(twin, tmp_path / "twin"), own_columns_for_up), None, weights=True)
    sharded = shard(model.graph, ranks)
    counts = [sum(node.op.name == "reorder" for node in layer.nodes) for layer in sharded.layers]
    assert counts[:2] == ([5, 4] if ranks == 1 else [3, 2])
    found = Interpreter([3, 4, 5], model.files.read, model_lanes=ranks).logits(sharded)
    assert relative_error(found, meaning_logits(other, [3, 4, 5])) < 1e-5


def test_act_order_compiles_where_the_norms_come_after_the_sublayers(tmp_path, caplog):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    config = save_config(tmp_path / "m.json", model_type="olmo2", quantization_config=settings)
    render(BuildSpec.of(config, target="h200"))
    assert "q_proj, k_proj, v_proj take 16 bits on the device: they have act-order" in caplog.text


def test_unpacked_zero_points_of_early_compressed_tensors_are_read(int4, tmp_path):
    def unpack(tensors):
        words = tensors[DOWN + "weight_zero_point"]
        each = words[:, None] >> torch.arange(0, 32, 4)[:, None] & 15
        tensors[DOWN + "weight_zero_point"] = (each.flatten(0, 1) - 8).to(torch.int8)

    folder = int4("w4a16-act-order")[0]
    early = edit_tensors(copy_with(folder, tmp_path / "m"), unpack)
    np.testing.assert_array_equal(read_all(early)[DOWN + "weight"], read_all(folder)[DOWN + "weight"])
    with pytest.raises(CheckpointError, match="zero point outside -8 to 7"):
        read_all(edit_tensors(early, lambda tensors: tensors[DOWN + "weight_zero_point"][3].fill_(8)))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("awq-64", {"bits": 8}, "AWQ's bits is 8, which is not supported; kogen reads 4"),
        ("awq-64", {"version": "GEMV"}, "AWQ's version is 'gemv'"),
        ("awq-64", {"version": None, "format": "gemv_fast"}, "AWQ's version is 'gemv_fast'"),
        ("awq-64", {"backend": "llm-awq"}, "AWQ's version is 'llm-awq'"),
        ("awq-64", {"zero_point": False}, "AWQ's zero_point is False"),
        ("awq-64", {"group_size": 0}, "group_size"),
        ("awq-64", {"group_size": 128}, r"scales is \[3, 256\], but config.json .* \[2, 256\]"),
        ("awq-64", {"quant_method": "gptq"}, r"qweight is \[160, 32\], but config.json .* \[20, 256\]"),
        ("awq-64", {"quant_method": "fp8"}, "qweight holds packed codes, but config.json does not say how"),
        ("gptq-32", {"bits": 3}, "GPTQ's bits is 3"),
        ("gptq-32", {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "GPTQ's bits is 8"),
        ("gptq-32", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'.* gptq or gptq_v2"),
        ("gptq-32", {"is_marlin_format": True}, "checkpoint_format is 'marlin'"),
        ("gptq-32", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("gptq-32", {"rotation": "hadamard"}, "its rotation asks for a transform of the activations"),
        ("awq-64", {"rotation": "random"}, "its rotation asks for a transform of the activations"),
        ("gptq-symmetric", {"format": "gptq_v2"}, "other version of GPTQ; set checkpoint_format to gptq in"),
        ("w4a16", {"format": "marlin-24"}, "'marlin-24', which is not supported"),
        ("w4a16", scheme(num_bits=8), "num_bits of packed weights is 8"),
        ("w4a16", scheme(type="float"), "type of packed weights is 'float'"),
        ("w4a16", scheme(strategy="block"), "strategy of packed weights is 'block'"),
        ("w4a16", scheme(symmetric=False), "weight_zero_point, which is missing"),
        ("w4a16", scheme(actorder="group"), "weight_g_idx, which is missing"),
    ],
)
def test_settings_that_are_unsupported_or_do_not_fit_are_refused_by_name(int4, tmp_path, case, changes, message):
    with pytest.raises(CheckpointError, match=message):
        read_all(with_settings(int4(case)[0], tmp_path / "m", **changes))


def test_gptq_modules_may_have_group_sizes_of_their_own(int4, tmp_path):
    folder = int4("gptq-32")[0]
    changed = with_settings(folder, tmp_path / "m", group_size=128, dynamic={"+:.*": {"group_size": 32}, "-:x": {}})
    assert encodings(changed, weights=True) == encodings(folder, weights=True)


def test_the_settings_alone_leave_the_modules_that_gptq_excludes_in_16_bits(int4, tmp_path):
    dynamic = {"lm_head": {}, "-:.*attn.*": {}, "-:.*up_proj": False, "-:down_proj": {}}
    model = open_model(with_settings(int4("gptq-32")[0], tmp_path / "m", dynamic=dynamic), None, weights=False)
    assert {weight.label for weight in model.graph.weights if weight.encoding} == {"gate_proj", "down_proj"}


def test_awq_scales_behind_the_activation_function_are_refused(int4, tmp_path):
    added = {"model.layers.0.mlp.act.scales": torch.full([256], 2.0)}
    with pytest.raises(CheckpointError, match=r"act\.scales rescales a matrix's input"):
        read_all(edit_tensors(copy_with(int4("awq-64")[0], tmp_path / "m"), lambda tensors: tensors.update(added)))


@pytest.mark.parametrize(
    ("case", "ending", "damage", "message"),
    [
        ("awq-64", "scales", lambda x: x.index_fill(1, torch.tensor(9), torch.nan), "scale that is not finite"),
        ("w4a16", "weight_scale", lambda x: x.index_fill(0, torch.tensor(9), torch.inf), "scale that is not finite"),
        ("awq-64", "scales", None, "needs model.layers.0.mlp.down_proj.scales, which is missing"),
        ("gptq-32", "qzeros", None, "qzeros, which is missing"),
        ("gptq-act-order", "g_idx", None, "g_idx, which is missing"),
        ("gptq-32", "qzeros", lambda x: x[1:], r"qzeros is \[8, 20\], but"),
        ("gptq-32", "qweight", lambda x: x[1:], r"qweight is \[35, 160\], but"),
        ("w4a16", "weight_packed", lambda x: x.float(), "weight_packed is F32; kogen reads I32"),
        ("gptq-32", "g_idx", lambda x: x + 1, "does not give each of the groups 0 to 8 its 32 columns"),
        ("gptq-32", "g_idx", torch.zeros_like, "does not give each of the groups"),
    ],
)
def test_damaged_tensors_are_refused(int4, tmp_path, case, ending, damage, message):
    def spoil(tensors):
        tensor = tensors.pop(DOWN + ending)
        tensors.update({DOWN + ending: damage(tensor)} if damage else {})

    with pytest.raises(CheckpointError, match=message):
        read_all(edit_tensors(copy_with(int4(case)[0], tmp_path / "m"), spoil))


def test_rounding_at_load_is_within_half_a_step_and_a_shard_is_padded_with_zeros():
    matrix = np.random.default_rng(0).normal(size=(5, 288)).astype(np.float32)
    matrix[0], matrix[1], matrix[2], matrix[3, 7] = 0, abs(matrix[1]) + 1, -3, 1000
    quantised = quantise_int4(matrix)
    for first in range(0, 288, 128):
        own, found = matrix[:, first : first + 128], quantised.values()[:, first : first + 128]
        step = (own.max(axis=1, initial=0) - own.min(axis=1, initial=0)) / 15
        assert (abs(found - own).max(axis=1) <= 0.56 * step).all()  # The scale's rounding adds 15 / 256 of a step.
    shard = quantised.columns(range(256, 288), 256, INT4).values()
    np.testing.assert_array_equal(shard, np.pad(quantised.values()[:, 256:], ((0, 0), (0, 224))))
