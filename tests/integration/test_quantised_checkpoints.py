"""Reading, quantising and packing quantised weights on the host."""

import numpy as np
import pytest
import torch
import transformers
from checkpoints import copy_with, edit_tensors
from quantised_checkpoints import BLOCK, QUANTISED_CASES, quantised_values
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import FP8Linear

import kogen
from kogen.encodings.fp8 import quantise_fp8
from kogen.models.quantising import in_16_bits
from kogen.models.source import open_model
from kogen.schedule.passes.sharding import shard

Q_PROJ, DOWN = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.experts.down_proj"
ATTENTION = dict.fromkeys(["q_proj", "k_proj", "v_proj", "o_proj"], "fp8")


def encodings(model):
    return {weight.label: weight.encoding.name for weight in model.graph.weights if weight.encoding}


@pytest.mark.parametrize("case", QUANTISED_CASES)
def test_every_ranks_share_has_the_values_that_transformers_dequantises(tiny_quantised, case, caplog):
    model, twin = (open_model(folder, None, weights=True) for folder in tiny_quantised(case))
    assert encodings(model) and "kogen" not in (record.name for record in caplog.records)
    assert open_model(tiny_quantised(case)[0], None, weights=False).graph.weights == model.graph.weights
    assert in_16_bits(model.graph).weights == twin.graph.weights
    for ranks in (1, 2, 8):
        for weight in (one for whole in shard(model.graph, ranks).weights for one in whole.each_expert[-2:]):
            for own in {weight.on(0), weight.on(ranks // 2), weight.on(ranks - 1)}:
                expected = twin.files.read(own)
                np.testing.assert_array_equal(model.files.read(own).astype(np.float32), expected)
                if own.encoding:
                    np.testing.assert_array_equal(quantised_values(model.files, own), expected)


def test_the_test_checkpoints_are_laid_out_as_transformers_expects(tiny_quantised):
    folder, twin = tiny_quantised("mxfp4")
    load, settings = transformers.AutoModelForCausalLM.from_pretrained, transformers.Mxfp4Config(dequantize=True)
    found, expected = load(folder, quantization_config=settings).state_dict(), load(twin).state_dict()
    assert all(torch.equal(found[name].float(), tensor.float()) for name, tensor in expected.items())
    tensors = load_file(tiny_quantised("fp8-blocks")[0] / "model.safetensors")
    for name, tensor in FP8Linear(160, 256, BLOCK).state_dict().items():
        stored = tensors[Q_PROJ.replace("weight", name)]
        assert (stored.shape, stored.dtype) == (tensor.shape, tensor.dtype)


def test_experts_can_have_fewer_bits_than_the_rest_and_the_setting_has_two_places(tiny_quantised, tmp_path):
    expected = dict.fromkeys(ATTENTION, "fp8_blocks") | dict.fromkeys(["gate_proj", "up_proj", "down_proj"], "mxfp4")
    assert encodings(open_model(tiny_quantised("fp8-with-fp4-experts")[0], None, weights=True)) == expected
    outside = copy_with(tiny_quantised("fp8-blocks")[0], tmp_path / "m", expert_dtype="fp4")
    assert encodings(open_model(outside, None, weights=False)) == expected
    with pytest.raises(kogen.CheckpointError, match=r"config.json:.*expert_dtype.*fp4"):
        open_model(copy_with(outside, tmp_path / "other", expert_dtype="int4"), None, weights=False)


def test_quantising_leaves_the_embedding_the_head_the_router_and_quantised_weights_alone(tiny_quantised):
    folder, twin = tiny_quantised("mxfp4")
    for source, experts in ((folder, "mxfp4"), (twin, "fp8")):
        expected = ATTENTION | {"gate_up_proj": experts, "down_proj": experts}
        assert encodings(open_model(source, None, weights=True, quantised="fp8")) == expected


def test_matrices_that_stay_16_bit_are_named(tiny, tiny_quantised, tmp_path, caplog):
    assert not encodings(open_model(tiny("llama"), None, weights=True, quantised="fp8"))
    assert "down_proj take 16 bits on the device: their columns are no multiple of 32" in caplog.text
    settings = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    folder = copy_with(tiny_quantised("fp8-blocks")[0], tmp_path / "m", quantization_config=settings)
    assert not encodings(open_model(folder, None, weights=False))
    assert "their scales serve 64 columns" in caplog.text


def test_quantising_rounds_as_pytorch_does():
    random = np.random.default_rng(0)
    matrix = (random.normal(size=(600, 256)) * 2.0 ** random.integers(-16, 2, (600, 256))).astype(np.float32)
    every = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    halfway = np.concatenate([(every[1:] + every[:-1]) / 2, [448, -448]], dtype=np.float32)
    for row, towards in enumerate((halfway, 0, 448)):
        matrix[row, :128] = np.nextafter(halfway, np.float32(towards))
    rows = torch.from_numpy(matrix)
    scales = rows.abs().amax(-1, keepdim=True) / 448
    quantised = quantise_fp8(matrix)
    np.testing.assert_array_equal(quantised.scales, scales)
    np.testing.assert_array_equal(quantised.codes, (rows / scales).to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_quantising_keeps_zeros_and_hides_no_broken_weight(bad):
    matrix = np.zeros((2, 160), np.float32)
    matrix[1, 150] = bad
    values = quantise_fp8(matrix).values()
    assert not values[0].any() and np.isnan(values[1, 150])


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    ("case", "damage", "message"),
    [
        ("fp8-blocks", lambda t: t.pop(f"{Q_PROJ}_scale_inv"), "q_proj.weight has no scales"),
        ("fp8-blocks", change(f"{Q_PROJ}_scale_inv", lambda x: x[:1]), r"is \[1, 2\], which is no scale for"),
        ("fp8-blocks", change(f"{Q_PROJ}_scale_inv", torch.Tensor.int), "scale_inv is I32"),
        ("fp8-blocks", change(Q_PROJ, lambda x: x.view(torch.float8_e5m2)), "is F8_E5M2; kogen reads"),
        ("fp8-blocks", change(Q_PROJ, lambda x: x.view(torch.int8)), "is I8; kogen reads"),
        ("mxfp4", lambda t: t.pop(f"{DOWN}_scales"), "down_proj_blocks has no scales"),
        ("mxfp4", change(f"{DOWN}_scales", lambda x: x[..., :4]), r"down_proj_scales is \[6, 96, 4\], but"),
        ("mxfp4", change(f"{DOWN}_blocks", lambda x: x[:5]), r"down_proj_blocks is \[5, 96, 5, 16\], but"),
        ("mxfp4", lambda t: t[f"{DOWN}_scales"][5, 95, 4].fill_(255), "has a scale that is NaN"),
        ("mxfp4", lambda t: t[f"{DOWN}_scales"][0, 0, 0].fill_(161), r"a scale of 2\^34, and the limit is 2\^33"),
        ("fp8-with-fp4-experts", lambda t: t.pop("model.layers.0.mlp.experts.4.up_proj.scale"), "has no scales"),
        ("nvfp4-modelopt", lambda t: t.pop(f"{Q_PROJ}_scale"), "lacks .*q_proj.weight_scale$"),
        ("nvfp4-modelopt", lambda t: t.pop(f"{Q_PROJ}_scale_2"), "lacks .*q_proj.weight_scale_2"),
        ("nvfp4-modelopt", change(f"{Q_PROJ}_scale", lambda x: x[:, :5]), r"is \[256, 5\], but"),
        ("nvfp4-modelopt", change(f"{Q_PROJ}_scale", lambda x: x.view(torch.uint8)), "is U8; kogen reads F8_E4M3"),
        ("nvfp4-modelopt", change(Q_PROJ, lambda x: x[:, 1:]), r"is \[256, 79\], but"),
        ("nvfp4-modelopt", lambda t: t[f"{Q_PROJ}_scale"].view(torch.uint8)[9, 3].fill_(0x7F), "scale that is NaN"),
        ("nvfp4-stacked", lambda t: t[f"{DOWN}_weight_scale"].view(torch.uint8)[5, 3].fill_(0x90), "is negative"),
        ("nvfp4-modelopt", lambda t: t[f"{Q_PROJ}_scale_2"].fill_(torch.inf), "scale_2 is .inf., which is no scale"),
        ("nvfp4-modelopt", change(f"{Q_PROJ}_scale_2", lambda x: x.repeat(3)), r"scale_2 is \[3\], but"),
        ("nvfp4-several-stages", lambda t: t[f"{Q_PROJ}_global_scale"].zero_(), "which is no scale"),
        ("nvfp4-several-stages", lambda t: t.pop(f"{Q_PROJ}_global_scale"), "lacks .*weight_global_scale"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tiny_quantised, tmp_path, case, damage, message):
    folder = edit_tensors(copy_with(tiny_quantised(case)[0], tmp_path / "m"), damage)
    with pytest.raises(kogen.CheckpointError, match=f"model.safetensors: .*{message}"):
        model = open_model(folder, None, weights=True)
        for weight in (one for whole in model.graph.weights if whole.encoding for one in whole.each_expert):
            quantised_values(model.files, weight)


def compressed(**scheme):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", **scheme}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, "'hqq' are not supported; known: fp8"),
        ("fp8", "it has no quant_method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "not a regular expression"),
        (compressed(type="int"), "type"),
        (compressed(num_bits=4), "num_bits"),
        (compressed(symmetric=False), "symmetric"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed(block_structure=[64, 64]) | {"weight_block_size": [128, 128]}, "blocks of several sizes"),
    ],
)
def test_other_quantisations_are_refused(tiny, tmp_path, settings, message):
    folder = copy_with(tiny("llama"), tmp_path / "m", quantization_config=settings)
    with pytest.raises(kogen.CheckpointError, match=f"config.json:.*quantization_config.*{message}"):
        open_model(folder, None, weights=False)
