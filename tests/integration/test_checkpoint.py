"""Configurations and weight files, sound and damaged."""

import json

import numpy as np
import pytest
import torch
import transformers
from checkpoints import CASES, LLAMA3, copy_with, edit_tensors, random_ids
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import kogen
from kogen.bench.accuracy import relative_error, transformers_logits
from kogen.engine import hardware
from kogen.ir.meaning import Interpreter
from kogen.models.shapes import SHAPES
from kogen.models.source import open_model


@pytest.fixture
def refused(monkeypatch):
    """Asserts that loading fails with this message before there is a device."""
    monkeypatch.setattr(hardware, "simulate_gpus", None)

    def check(folder, message):
        with pytest.raises(kogen.CheckpointError, match=message):
            kogen.load(folder, device="sim")

    return check


@pytest.mark.parametrize("case", CASES)
def test_the_numpy_meaning_equals_transformers(tiny, case):
    model, ids = open_model(tiny(case), None, weights=True), random_ids(tiny(case), 20)
    logits = Interpreter(ids, model.files.read).logits(model.graph)
    assert relative_error(logits, transformers_logits(tiny(case), ids)[0]) < 1e-5


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.1-70b", 70_553_706_496),
        ("laneformer-2b", 2_320_069_632),
        ("qwen3-0.6b", 596_049_920),
    ],
)
def test_bundled_shapes_have_the_published_number_of_parameters(shape, parameters):
    assert sum(np.prod(weight.stored_shape) for weight in open_model(shape, None, False).graph.weights) == parameters


YARN = {"factor": 4.0, "original_max_position_embeddings": 512}


FACTORS = {"short_factor": np.linspace(1, 2, 16).tolist(), "long_factor": np.linspace(3, 9, 16).tolist()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rope_theta": 5e5, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": SHAPES["llama-3.2-1b"]["rope_parameters"]},
        {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", **YARN}},
        {"rope_scaling": {"rope_type": "yarn", **YARN, "beta_fast": 8, "beta_slow": 2, "truncate": False}},
        {"rope_scaling": {"rope_type": "yarn", **YARN, "mscale": 0.7, "mscale_all_dim": 1.3}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.5}},
        {"rope_scaling": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.3}},
        *(
            {"rope_scaling": {"rope_type": "longrope", "original_max_position_embeddings": original, **FACTORS}}
            for original in (299, 300)
        ),
    ],
    ids=str,
)
def test_rope_tables_equal_those_of_transformers(tiny, tmp_path, settings):
    folder = copy_with(
        tiny("llama-head-32-of-64"), tmp_path / "m", drop={"rope_parameters"} - set(settings), **settings
    )
    nodes = open_model(folder, None, False).graph.layers[0].nodes
    table = next(node.op.rope for node in nodes if node.op.name == "rope").table(32, 300)
    rotary = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(folder))
    expected = torch.stack(rotary(torch.zeros(1), torch.arange(300)[None]), -1)[0, :, :16]
    np.testing.assert_allclose(table, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "dynamic"}}, r"config.json:\d+: rope_scaling.type: .*'dynamic'"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope scaling needs short_factor"),
        ({"rope_scaling": {"type": "linear"}}, "linear scaling needs factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fastt": 3}}, "beta_fastt: .*did you mean beta_fast"),
        ({"rope_scaling": {"full_attention": {"rope_type": "yarn"}}}, "full_attention has settings of its own"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_thetaa": 5.0}, "did you mean rope_theta"),
        ({"rope_scaling": None, "rope_scalling": {"type": "yarn"}}, "did you mean rope_scaling"),
        ({"rope_theta": 7.0, "rope_parameters": {"rope_theta": 8.0}}, "rope_theta: rope_parameters has another, 8"),
        ({"rope_parameters": {"rope_theta": 8.0}, "rope_scaling": {"type": "yarn"}}, "of 8 would become 10000"),
        ({"rope_parameters": {"rope_type": "default", "type": "yarn"}}, "type is yarn, but its rope_type is default"),
        ({"rope_parameters": {"rope_type": "linear", "factor": True}}, "factor: expected a number, not True"),
        ({"rms_norm_eps": True}, "rms_norm_eps: expected a number, not True"),
        ({"num_key_value_heads": True}, "num_key_value_heads: expected a number, not True"),
        ({"hidden_act": "swiglu"}, "hidden_act"),
        ({"hidden_size": -4}, "hidden_size: input should be greater than 0"),
        ({"hidden_size": 96}, r"embed_tokens.weight is \[257, 72\].* \[257, 96\]"),
        ({"num_key_value_heads": 4}, "4 does not divide 6"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised"),
        ({"model_type": "mamba", "auto_map": {"AutoModel": "code.Model"}}, "not built in.*--arch"),
        ({"model_type": None}, "model_type: this key is missing.*--arch"),
        ({"eos_token_id": "2"}, "eos_token_id"),
    ],
    ids=str,
)
def test_unsupported_settings_are_refused(tiny, tmp_path, refused, changes, message):
    refused(copy_with(tiny("llama"), tmp_path / "m", **changes), message)


def test_a_tied_file_marked_untied_names_the_tensor(tiny, tmp_path, refused):
    refused(copy_with(tiny("llama-tied-fp16"), tmp_path / "m", tie_word_embeddings=False), "no tensor lm_head.weight")


def test_tied_tensors_that_differ_are_refused_and_equal_ones_pass(tiny, tmp_path, refused):
    folder = copy_with(tiny("llama"), tmp_path / "m", tie_word_embeddings=True)
    refused(folder, "lm_head.weight is tied to .* but differs")
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]))
    assert open_model(folder, None, weights=True).files


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "cannot read this shard"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-9]), "truncated"),
        (lambda shard: shard.write_bytes(b""), "truncated"),
        (lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1\n"), "this is a Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named(tiny, tmp_path, refused, damage, message):
    folder = copy_with(tiny("llama-biases-fp32-sharded"), tmp_path / "m")
    shard = sorted(folder.glob("model-*.safetensors"))[1]
    damage(shard)
    refused(folder, f"{shard.name}: {message}")


def test_pickles_are_never_opened(tiny, tmp_path, refused):
    folder = copy_with(tiny("llama"), tmp_path / "m")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "pytorch_model.bin: kogen does not unpickle")


def test_an_integer_tensor_is_refused(tiny, tmp_path, refused):
    def quantise(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)

    refused(edit_tensors(copy_with(tiny("llama"), tmp_path / "m"), quantise), "lm_head.weight is I8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_graph(tiny, tmp_path, encoding):
    text = (tiny("llama") / "config.json").read_text()
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    graphs = (open_model(folder / "config.json", None, False).graph for folder in (tmp_path, tiny("llama")))
    assert len({str(graph) for graph in graphs}) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n"a": 2}', "config.json:2: a: this key is repeated"),
        ('{"a": 1,\n}', "config.json:[12]: not valid JSON"),
        ("[]", "expected a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps({"model_type": "llama"}), "vocab_size: this key is missing"),
    ],
    ids=range(5),
)
def test_a_broken_config_names_line_and_cause(tmp_path, refused, text, message):
    (tmp_path / "config.json").write_text(text)
    refused(tmp_path, message)
