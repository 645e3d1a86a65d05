"""Checkpoints in the forms in which transformers and ModelOpt save them, and weights that would be passed over."""

import copy
import json
import re

import numpy as np
import pytest
import torch
import transformers
from adapters import meaning_logits
from checkpoints import DEEPSEEK_CASES, EXPERT_CASES, copy_with, edit_tensors, random_ids, save_checkpoint
from click.testing import CliRunner
from quantised_checkpoints import fp8, quantised_values
from safetensors.torch import load_file

import kogen
from kogen.bench.accuracy import relative_error, transformers_logits
from kogen.cli import main
from kogen.models.shapes import SHAPES
from kogen.models.source import open_model
from kogen.schedule.passes.sharding import shard

_SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 128, "num_hidden_layers": 1}
LLAMA = {"family": "llama", **_SIZES}
QWEN = {"family": "qwen3_moe", **_SIZES, "moe_intermediate_size": 128, "num_experts": 3, "num_experts_per_tok": 2}


def invoke(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def assert_same_weights(folder, twin):
    model, other = (open_model(path, None, weights=True) for path in (folder, twin))
    for ranks in (1, 2):
        for weight in (one for whole in shard(model.graph, ranks).weights for one in whole.each_expert[-3:]):
            own = weight.on(ranks - 1)
            found = quantised_values(model.files, own) if own.encoding else model.files.read(own)
            np.testing.assert_array_equal(found.astype("f4"), other.files.read(own).astype("f4"), str(weight))
    return model


@pytest.mark.parametrize("case", [*list(EXPERT_CASES)[:4], *DEEPSEEK_CASES, "kimi-linear", "nemotron-h"])
def test_transformers_own_names_and_fused_experts_load(tiny, tmp_path, case, caplog):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(case))
    model.save_pretrained(tmp_path, save_original_format=False, max_shard_size="200KB")
    assert any(
        name.endswith("experts.down_proj") for file in tmp_path.glob("*.safetensors") for name in load_file(file)
    )
    assert_same_weights(tmp_path, tiny(case))
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("original", [True, False])
def test_a_bare_model_with_a_tied_head_loads_in_both_forms(tiny, tmp_path, original):
    transformers.AutoModel.from_pretrained(tiny("granitemoe")).save_pretrained(tmp_path, save_original_format=original)
    assert_same_weights(tmp_path, tiny("granitemoe"))


def test_stacked_experts_that_were_taken_apart_load(tiny, tmp_path, caplog):
    """As ModelOpt writes Granite."""

    def take_apart(tensors):
        for name in [name for name in tensors if name.endswith("put_linear.weight")]:
            parts = ["gate_proj", "up_proj"] if "input" in name else ["down_proj"]
            for expert, matrices in enumerate(tensors.pop(name)):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    tensors[f"{name.rsplit('.', 2)[0]}.experts.{expert}.{part}.weight"] = matrix.clone()

    assert_same_weights(edit_tensors(copy_with(tiny("granitemoe"), tmp_path / "m"), take_apart), tiny("granitemoe"))
    assert "does not use" not in caplog.text


def fuse(tensors):
    """Codes and scales alike, as transformers joins them."""
    for name in [name for name in tensors if re.search(r"experts\.0\.(gate|down)_proj\.(weight|scale)", name)]:
        layer, own = name.rsplit(".0.", 1)
        matrix, ending = own.split(".")
        parts = ["gate_proj", "up_proj"] if matrix == "gate_proj" else [matrix]
        count = sum(key.startswith(layer) and key.endswith(own) for key in tensors)
        each = [torch.cat([tensors.pop(f"{layer}.{e}.{part}.{ending}") for part in parts]) for e in range(count)]
        fused = "gate_up_proj" if len(parts) == 2 else matrix
        tensors[f"{layer}.{fused}{'' if ending == 'weight' else '_scale_inv'}"] = torch.stack(each)


def quantised(folder, sizes, block, shape, scale_name="_scale"):
    """A checkpoint with FP8 matrices whose scales have the shape that `shape` makes, and its dequantised twin."""
    twin, stored = save_checkpoint(folder / "twin", **sizes), {}

    def quantise(tensors):
        for name, tensor in tensors.items():
            stored[name] = tensor
            if name.endswith("_proj.weight"):
                stored[name], scales, values = fp8(tensor, block or tensor.shape)
                stored[name + scale_name], tensors[name] = shape(scales), values.contiguous()

    edit_tensors(twin, quantise)
    return edit_tensors(copy_with(twin, folder / "m"), lambda tensors: tensors.update(stored)), twin


@pytest.mark.parametrize("block", [(128, 128), None])
def test_fused_experts_in_fp8_load(tmp_path, block):
    folder, twin = quantised(tmp_path, QWEN, block, lambda scales: scales, "_scale_inv")
    settings = {"quant_method": "fp8", "weight_block_size": block}
    fused = edit_tensors(copy_with(folder, tmp_path / "fused", quantization_config=settings), fuse)
    assert all(weight.encoding for weight in assert_same_weights(fused, twin).graph.weights if weight.experts)


def test_fused_experts_in_mxfp4_load(tiny_quantised, tmp_path):
    folder, twin = tiny_quantised("fp8-with-fp4-experts")
    assert_same_weights(edit_tensors(copy_with(folder, tmp_path / "m"), fuse), twin)


def test_fused_scales_whose_blocks_may_span_gate_and_up_are_refused(tmp_path):
    folder, _ = quantised(tmp_path, QWEN | {"moe_intermediate_size": 96}, (128, 128), lambda x: x, "_scale_inv")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    with pytest.raises(kogen.CheckpointError, match="gate_up_proj_scale_inv has blocks of 128 rows"):
        open_model(edit_tensors(copy_with(folder, tmp_path / "f", quantization_config=settings), fuse), None, True)


@pytest.mark.parametrize("extra", [{"attn_factor": 0.878}, {"extrapolation_factor": 1, "short_factor": [1.0]}])
def test_rope_keys_that_transformers_ignores_are_ignored_with_one_note(tiny, tmp_path, caplog, extra):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, **extra}
    changes = {"rope_scaling": rope, "rope_theta": 1e4, "_sliding_window": 3}
    folder = copy_with(tiny("deepseek-v3"), tmp_path / "m", drop=["rope_parameters"], **changes)
    ids = random_ids(folder, 12)
    logits = meaning_logits(open_model(folder, None, weights=True), ids)
    (note,) = [record.message for record in caplog.records if record.name == "kogen"]
    assert re.search(rf"config.json:\d+: rope_scaling: ignoring '{next(iter(extra))}'.*as transformers does", note)
    assert relative_error(logits, transformers_logits(folder, ids)[0]) < 1e-5


def modelopt_file(folder, algorithm, **more):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"], **more}
    text = json.dumps({"producer": {"name": "modelopt"}, "quantization": settings}, indent=1)
    (folder / "hf_quant_config.json").write_text(text)
    return folder


@pytest.mark.parametrize(
    ("algorithm", "block", "shape"),
    [
        ("FP8", None, lambda scales: scales.reshape(())),
        ("FP8_PER_CHANNEL_PER_TOKEN", (1, 256), torch.flatten),
        ("FP8_PB_WO", (128, 128), lambda scales: scales[:, None, :, None].contiguous()),
    ],
)
def test_modelopt_fp8_loads_and_is_planned_alike(tmp_path, caplog, algorithm, block, shape):
    folder, twin = quantised(tmp_path, LLAMA, block, shape)
    unused = {f"model.layers.0.self_attn.k_proj.{name}": torch.tensor(2.0) for name in ("input_scale", "k_scale")}
    edit_tensors(folder, lambda tensors: tensors.update(unused))
    settings = {"quant_algo": algorithm, "ignore": ["lm_head"], "config_groups": {"group_0": {"weights": {}}}}
    forms = [copy_with(folder, tmp_path / "old", quantization_config=settings)]
    forms += [copy_with(folder, tmp_path / "new", quantization_config=settings | {"quant_method": "modelopt"})]
    for form in (*forms, modelopt_file(folder, algorithm)):
        weights = assert_same_weights(form, twin).graph.weights
        assert sum(bool(weight.encoding) for weight in weights) == 7
        for name in (form, form / "config.json"):
            assert open_model(name, None, weights=False).graph.weights == weights
    assert "does not use" not in caplog.text


def test_transposed_fp8_experts_with_one_scale_load(tiny, tmp_path):
    """As ModelOpt writes gpt-oss."""
    names = [f"model.layers.{layer}.mlp.experts.{name}" for layer in (0, 1) for name in ("gate_up_proj", "down_proj")]
    codes = {
        name: (load_file(tiny("gpt-oss") / "model.safetensors")[name] * 64).to(torch.float8_e4m3fn) for name in names
    }
    scales = {f"{name}_weight_scale": torch.tensor(1 / 64) for name in names}
    values = {name: code.float() / 64 for name, code in codes.items()}
    folder = edit_tensors(copy_with(tiny("gpt-oss"), tmp_path / "m"), lambda tensors: tensors.update(codes | scales))
    twin = edit_tensors(copy_with(tiny("gpt-oss"), tmp_path / "twin"), lambda tensors: tensors.update(values))
    assert any(weight.encoding for weight in assert_same_weights(modelopt_file(folder, "FP8"), twin).graph.weights)


@pytest.mark.full
@pytest.mark.parametrize(
    ("sizes", "recipe"),
    [
        (LLAMA, "FP8_DEFAULT_CFG"),
        (LLAMA, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        (LLAMA, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
        (QWEN, "FP8_DEFAULT_CFG"),
        (EXPERT_CASES["gpt-oss"], "FP8_DEFAULT_CFG"),
        (LLAMA | {"family": "granitemoe", "num_local_experts": 3}, "FP8_DEFAULT_CFG"),
        (DEEPSEEK_CASES["deepseek-v3"] | {"hidden_size": 96}, "FP8_DEFAULT_CFG"),
        (LLAMA | {"family": "mixtral", "num_local_experts": 3}, "FP8_DEFAULT_CFG"),
        (LLAMA, "NVFP4_DEFAULT_CFG"),
        (QWEN, "NVFP4_DEFAULT_CFG"),
        (EXPERT_CASES["gpt-oss"], "NVFP4_DEFAULT_CFG"),
    ],
)
def test_what_modelopt_itself_exports_is_within_rounding_of_the_original(tmp_path, caplog, sizes, recipe):
    quantisation = pytest.importorskip("modelopt.torch.quantization")
    original = save_checkpoint(tmp_path / "original", **sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    quantisation.quantize(model, copy.deepcopy(getattr(quantisation, recipe)), lambda m: m(torch.arange(60)[None]))
    pytest.importorskip("modelopt.torch.export").export_hf_checkpoint(model, export_dir=tmp_path / "m")
    found, expected = (open_model(folder, None, weights=True) for folder in (tmp_path / "m", original))
    assert open_model(tmp_path / "m", None, weights=False).graph.weights == found.graph.weights
    assert any(weight.encoding for weight in found.graph.weights) and "does not use" not in caplog.text
    for weight in (one for whole in found.graph.weights for one in whole.each_expert):
        values = quantised_values(found.files, weight) if weight.encoding else found.files.read(weight)
        exact = expected.files.read(weight).astype("f4")
        if "NVFP4" in recipe:  # e2m1's codes leave an error of 10% in normal weights, and a misplaced scale far more.
            assert relative_error(values.astype("f4"), exact) <= 0.11
        else:  # e4m3 rounds by up to 2^-4, after ModelOpt has divided in bf16.
            np.testing.assert_allclose(values.astype("f4"), exact, 0.07, 1e-5)


def test_modelopt_exclusions_and_a_quantised_cache_alone_stay_in_16_bits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-3.2-1b"]))
    modelopt_file(tmp_path, "FP8", exclude_modules=["model.layers.1.*", "model.layers.0.self_attn*"])
    weights = open_model(tmp_path, None, weights=False).graph.weights
    assert sum(bool(weight.encoding) for weight in weights) == 16 * 7 - 7 - 4
    assert not any(weight.encoding for weight in open_model(modelopt_file(tmp_path, None), None, False).graph.weights)


@pytest.mark.parametrize("command", ["plan", "build", "run", "verify"])
def test_other_modelopt_formats_are_refused_by_name(tiny, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    stale = modelopt_file(
        copy_with(tiny("llama"), tmp_path / "a", quantization_config={"quant_method": "fp8"}), "NVFP4_AWQ"
    )
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "INT8"}}}
    inside = copy_with(tiny("llama"), tmp_path / "b", quantization_config=mixed)
    for folder, named in ((stale, r"hf_quant_config.json:\d+: .*'NVFP4_AWQ'"), (inside, "'INT8'")):
        result = invoke(command, folder, *["Hello"] * (command == "run"))
        assert result.exit_code == 1 and re.search(f"{named} are not supported", result.stderr), result.output


@pytest.mark.parametrize("case", ["llama", "deepseek-v3", "deepseek-v4"])
def test_attention_that_is_not_causal_is_refused(tiny, tmp_path, case):
    with pytest.raises(kogen.CheckpointError, match="is_causal: only causal attention"):
        open_model(copy_with(tiny(case), tmp_path / "m", is_causal=False), None, weights=False)


def test_smoothed_weights_are_refused(tiny, tmp_path):
    added = {"model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(72)}
    with pytest.raises(kogen.CheckpointError, match="pre_quant_scale rescales"):
        open_model(edit_tensors(copy_with(tiny("llama"), tmp_path / "m"), lambda t: t.update(added)), None, True)


def test_verify_gives_no_verdict_on_random_weights_beside_real_ones(tiny):
    result = invoke("verify", tiny("llama") / "config.json", "--device", "sim")
    assert result.exit_code == 1 and "PASS" not in result.output
    assert f"to use them, name their folder: {tiny('llama')}" in result.stderr


def test_other_commands_say_that_the_weights_are_there(tiny, tmp_path, caplog):
    assert open_model(tiny("llama") / "config.json", None, weights=True).files is None
    assert f"to use them, name their folder: {tiny('llama')}" in caplog.text
    caplog.clear()
    (tmp_path / "config.json").write_bytes((tiny("llama") / "config.json").read_bytes())
    open_model(tmp_path / "config.json", None, weights=True)
    assert "name their folder" not in caplog.text


@pytest.mark.parametrize("file", ["model.safetensors", "model-00001-of-00002.safetensors", "qwen.gguf"])
def test_a_folder_of_weights_is_not_taken_for_the_shape_of_its_name(tmp_path, monkeypatch, caplog, file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qwen3-0.6b").mkdir()
    assert open_model("qwen3-0.6b", None, weights=True).files is None
    (tmp_path / "qwen3-0.6b" / file).write_bytes(b"")
    for name in ("qwen3-0.6b", "qwen3-0.6b/", "./qwen3-0.6b"):
        with pytest.raises(kogen.CheckpointError, match=rf"has weights \({file}\) but no config.json; put the model's"):
            kogen.load(name, device="sim")
    assert open_model("qwen3-0.6b", None, weights=False).name == "qwen3-0.6b"
    assert f"the folder has weights ({file})" in caplog.text
