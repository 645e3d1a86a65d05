"""LoRA adapters give peft's own logits, or are refused by name."""

import json
import shutil
import time

import numpy as np
import pytest
import torch
from adapters import ATTENTION, meaning_logits, peft_logits, save_adapter
from checkpoints import EXAMPLES, copy_with, random_ids, save_checkpoint
from quantised_checkpoints import quantised_values
from safetensors.torch import load_file, save_file

import kogen
from kogen.bench.accuracy import relative_error
from kogen.checkpoint import adapter_config
from kogen.encodings.fp8 import quantise_fp8
from kogen.models.source import open_model
from kogen.schedule.passes.sharding import shard

BIASED, TIED = "llama-biases-fp32-sharded", "llama-tied-fp16"
TABLES = ["embed_tokens", "lm_head"]
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
Q = "base_model.model.model.layers.0.self_attn.q_proj"
PATTERNS = {
    "rank_pattern": {"layers.1.self_attn.q_proj": 2, "^model.layers.0.*v_proj": 7, "q_proj": 3},
    "alpha_pattern": {"[qo]_proj": 1.5, "o_proj": 30, "_proj": 99},
}
ADAPTERS = {
    "all-linear": ("llama", {"target_modules": "all-linear"}),
    "rslora-patterns": ("llama", {"use_rslora": True, **PATTERNS}),
    "expression": ("llama", {"target_modules": r"(?!.*\.0\.).*(up|down)_proj", "fan_in_fan_out": True}),
    "some-layers": ("llama", {"layers_to_transform": [1], "exclude_modules": ["v_proj"], "lora_dropout": 0.5}),
    "dora": (BIASED, {"target_modules": [*ATTENTION, "down_proj", *TABLES], "use_dora": True}),
    "biases": (BIASED, {"bias": "all", "lora_bias": True}),
    "saved-modules": ("llama", {"modules_to_save": [*TABLES, "norm", "mlp"]}),
    "added-tokens": ("llama", {"modules_to_save": TABLES, "vocabulary": 270}),
    "trained-tokens": ("llama", {"trainable_token_indices": {"embed_tokens": list(range(200, 0, -2)), "lm_head": [3]}}),
    "tied-untouched": (TIED, {}),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}),
    "tied-both-apart": (TIED, {"target_modules": TABLES}),
    "tied-both-together": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-saved-embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-head": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied-saved-together": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-added-tokens": (TIED, {"target_modules": ["embed_tokens", "q_proj"], "vocabulary": 270}),
    "tied-trained-tokens": (TIED, {"trainable_token_indices": [269, 3, 260], "vocabulary": 270}),
    "mixtral": ("mixtral", {"target_modules": "all-linear"}),
    "qwen3-moe": ("qwen3-moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "qwen3-moe-one-tensor": ("qwen3-moe", {"target_parameters": FUSED[:1]}),
    "granitemoe": ("granitemoe", {"target_parameters": ["experts.down_proj", "router.weight"]}),
    "gpt-oss": ("gpt-oss", {"target_parameters": FUSED, "rank_pattern": {"experts.down_proj": 2}}),
    "deepseek-v3": ("deepseek-v3", {"target_modules": ["kv_b_proj", "q_b_proj"], "use_dora": True}),
    "deepseek-v4": ("deepseek-v4", {"target_modules": ["q_b_proj", "kv_proj"], "target_parameters": FUSED}),
}


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), tiny("llama"), target_modules=ATTENTION)


def changed(adapter, folder, edit=lambda tensors: None, **changes):
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes, indent=1))
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    edit(tensors)
    save_file(tensors, weights)
    return folder


def logits_of(folder, ids, arch=None):
    return meaning_logits(open_model(folder, arch, weights=True), ids)


@pytest.mark.parametrize("case", ADAPTERS)
def test_the_merged_model_gives_the_logits_of_peft(tiny, tmp_path, case, caplog):
    name, settings = ADAPTERS[case]
    base, vocabulary = tiny(name), settings.get("vocabulary")
    adapter = save_adapter(tmp_path, base, **{"target_modules": ATTENTION, **settings})
    ids = random_ids(base, 12) + ([269, 3] if vocabulary else [])
    model = open_model(adapter, None, weights=True)
    expected = peft_logits(adapter, base, ids, vocabulary)
    assert relative_error(meaning_logits(model, ids), expected) < 2e-5
    assert "does not use" not in caplog.text and "merging the LoRA adapter" in caplog.text
    assert model.weight_type == ("fp16" if name == TIED else "bf16")
    assert open_model(adapter, None, weights=False).graph.weights == model.graph.weights
    if not vocabulary:
        assert relative_error(logits_of(base, ids), expected) > 0.02


@pytest.mark.parametrize("case", ["dora", "trained-tokens", "mixtral", "gpt-oss", "deepseek-v3"])
def test_each_rank_gets_its_shard_of_the_merged_weight(tiny, tmp_path, case):
    name, settings = ADAPTERS[case]
    adapter = save_adapter(tmp_path, tiny(name), **{"target_modules": ATTENTION, **settings})
    model = open_model(adapter, None, weights=True)
    for weight in (one for whole in shard(model.graph, 3).weights if whole.varies for one in whole.each_expert[-1:]):
        whole = model.files.read(type(weight)(**vars(weight) | {"row_share": None, "column_share": None}))
        for rank, found in enumerate(model.files.read_shards(weight, range(3))):
            rows = np.array(weight.on(rank).read_rows) - weight.start
            expected = whole[rows][:, weight.on(rank).read_columns] if whole.ndim == 2 else whole[rows]
            np.testing.assert_allclose(found[tuple(map(slice, expected.shape))], expected, atol=1e-6)


def test_matrices_that_are_stored_transposed_and_a_head_with_the_embeddings_name(tmp_path):
    base = save_checkpoint(tmp_path / "base", "gpt2", torch.float32, hidden_size=32, max_position_embeddings=16)
    targets = ["c_attn", "c_proj", "wte"]
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=targets, fan_in_fan_out=True, use_dora=True)
    ids = random_ids(base, 8)
    assert relative_error(logits_of(adapter, ids, EXAMPLES / "gpt2.py"), peft_logits(adapter, base, ids)) < 2e-5


def test_an_adapter_with_a_module_for_each_expert(tiny, tmp_path, plain):
    """As peft wrote them for transformers 4."""
    name = "model.layers.1.block_sparse_moe.experts.3.w3"
    a, b = torch.randn(4, 72), torch.randn(136, 4)

    def edit(tensors):
        tensors.clear()
        tensors.update({f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b})

    folder = changed(plain, tmp_path, edit, target_modules=["w3"], base_model_name_or_path=str(tiny("mixtral")))
    model, base = (open_model(path, None, weights=True) for path in (folder, tiny("mixtral")))
    for weight in (one for whole in model.graph.weights for one in whole.each_expert):
        added = (1.5 * b @ a).numpy() if weight.stored_names == (f"{name}.weight",) else 0
        np.testing.assert_allclose(model.files.read(weight), base.files.read(weight).astype("f4") + added, atol=1e-5)


def test_weights_beside_the_adapter_are_its_base(tiny, tmp_path, plain, caplog):
    folder = changed(plain, copy_with(tiny("llama"), tmp_path / "m"), base_model_name_or_path="/not/here")
    ids = random_ids(folder, 8)
    assert relative_error(logits_of(folder, ids), peft_logits(plain, tiny("llama"), ids)) < 2e-5
    assert "into the weights beside it" in caplog.text


def test_a_relative_base_is_found_from_the_adapter_and_a_stray_config_is_not_read(tiny, tmp_path, plain):
    copy_with(tiny("llama"), tmp_path / "base")
    folder = changed(plain, tmp_path / "adapter", base_model_name_or_path="../base", a_later_setting=None)
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "bitsandbytes"}}')
    np.testing.assert_array_equal(logits_of(folder, [1, 2]), logits_of(plain, [1, 2]))


def test_a_quantised_base_is_widened_where_the_adapter_changes_it(tiny_quantised, tmp_path, caplog):
    base, twin = tiny_quantised("fp8-blocks")
    adapter = save_adapter(tmp_path / "adapter", twin, target_modules=["q_proj", "o_proj"])
    folder, ids = changed(adapter, tmp_path / "a", base_model_name_or_path=str(base)), random_ids(base, 8)
    model = open_model(folder, None, weights=True)
    assert relative_error(meaning_logits(model, ids), peft_logits(adapter, twin, ids)) < 2e-5
    assert "q_proj, o_proj take 16 bits on the device: an adapter changes them" in caplog.text
    assert open_model(folder, None, weights=False).graph.weights == model.graph.weights
    quantised = open_model(folder, None, weights=True, quantised="fp8")
    for unquantised, weight in zip(model.graph.weights, quantised.graph.weights, strict=True):
        if weight.label == "o_proj":
            expected = quantise_fp8(model.files.read(unquantised)).values()
            np.testing.assert_array_equal(quantised_values(quantised.files, weight), expected)


def test_an_adapter_for_a_4_bit_base_is_told_to_name_the_original(tiny, tmp_path, plain):
    base = copy_with(tiny("llama"), tmp_path / "base", quantization_config={"quant_method": "bitsandbytes"})
    folder = changed(plain, tmp_path / "adapter", base_model_name_or_path=str(base))
    with pytest.raises(kogen.CheckpointError, match=r"base_model_name_or_path: .*name the original.*bitsandbytes"):
        open_model(folder, None, weights=True)


def test_the_adapters_tokenizer_and_generation_settings_come_first(tiny, tmp_path, plain):
    base = copy_with(tiny("llama"), tmp_path / "base")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (base / name).write_text('{"of": "base"}')
    folder = changed(plain, tmp_path / "adapter", base_model_name_or_path=str(base))
    assert open_model(folder, None, weights=True).text_folder == base

    (folder / "chat_template.jinja").write_text("adapter")
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    model = open_model(folder, None, weights=True)
    assert (model.text_folder / "chat_template.jinja").read_text() == "adapter" and model.end_tokens == (9,)
    assert "base" in (model.text_folder / "tokenizer.json").read_text()

    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text('{"chat_template": "adapter"}')
    model = open_model(folder, None, weights=True)
    assert {file.name for file in model.text_folder.iterdir()} == {
        *("config.json", "tokenizer.json", "tokenizer_config.json")
    }

    (folder / "tokenizer.json").write_text("{}")
    assert open_model(folder, None, weights=True).text_folder == folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type: kogen merges LORA adapters, not 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type: .*not 'SEQ_CLS'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens: kogen cannot merge"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication: kogen cannot merge"),
        ({"use_qalora": True}, "use_qalora: kogen cannot merge"),
        ({"a_later_setting": 0}, "a_later_setting: kogen cannot merge"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights: 'pissa_niter_4' may change the base"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"r": 8}, r"lora_A.weight is \[4, 72\], but .* make it \[8, 72\]"),
        ({"use_dora": True}, "no tensor .*lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "target_modules: .* changes .*v_proj"),
        ({"layers_to_transform": 0}, "target_modules: .* changes model.layers.1"),
        ({"modules_to_save": ["lm_head"]}, "no tensor lm_head.weight, which modules_to_save"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern: .* not a regular expression"),
        ({"base_model_name_or_path": None}, "the adapter names no base model"),
        ({"base_model_name_or_path": "/not/here"}, "'/not/here' is not a folder here.*put the adapter's files beside"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_merged_are_refused(plain, tmp_path, changes, message):
    with pytest.raises(kogen.CheckpointError, match=message):
        open_model(changed(plain, tmp_path, **changes), None, weights=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.update({Q.replace("0", "7") + ".lora_A.weight": torch.ones(4, 72)}), "1 of its .*layers.7"),
        (lambda t: t.update({f"{Q}.lora_magnitude_vector": torch.ones(72)}), "fit no weight .*magnitude"),
        (lambda t: t.update({f"{Q}.lora_B.bias": torch.ones(72)}), "fit no weight .*lora_B.bias"),
        (lambda t: t.update({"base_model.model.score.weight": torch.ones(2, 72)}), "fit no weight .*score"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(4, 72).int()}), "lora_A.weight is I32"),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "no tensor .*q_proj.lora_B.weight"),
        (dict.clear, "it holds no tensors"),
    ],
)
def test_tensors_that_cannot_be_merged_are_refused(plain, tmp_path, edit, message):
    with pytest.raises(kogen.CheckpointError, match=f"adapter_model.safetensors: .*{message}"):
        open_model(changed(plain, tmp_path, edit), None, weights=True)


def test_an_adapter_is_never_passed_over(tiny, plain, tmp_path):
    def refused(folder, message):
        with pytest.raises(kogen.CheckpointError, match=message):
            open_model(folder, None, weights=True)

    folder = changed(plain, copy_with(tiny("llama"), tmp_path / "m"))
    refused(changed(plain, tmp_path / "second", base_model_name_or_path=str(folder)), "has an adapter of its own")
    refused(folder / "adapter_config.json", "name its folder")
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    refused(folder, "adapter_model.bin: kogen does not unpickle")
    (folder / "adapter_model.bin").unlink()
    refused(folder, "no adapter_model.safetensors")
    (changed(plain, folder) / "adapter_config.json").unlink()
    refused(folder, "has no adapter_config.json")


def test_fused_experts_of_an_early_peft_are_refused(tiny, tmp_path):
    adapter = save_adapter(tmp_path / "a", tiny("mixtral"), target_parameters=FUSED)
    with pytest.raises(kogen.CheckpointError, match=r"peft_version: before 0\.19"):
        open_model(changed(adapter, tmp_path / "b", peft_version="0.18.1"), None, weights=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_model(plain, tmp_path, encoding):
    file = changed(plain, tmp_path) / "adapter_config.json"
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    np.testing.assert_array_equal(logits_of(tmp_path, [1, 2]), logits_of(plain, [1, 2]))


def test_a_pattern_that_backtracks_without_end_takes_no_time(plain, tmp_path):
    folder = changed(plain, tmp_path, alpha_pattern={"(.*)*(.*)*x": 1}, exclude_modules="(.*)*(.*)*x")
    np.testing.assert_array_equal(logits_of(folder, [1, 2]), logits_of(plain, [1, 2]))


def test_keys_that_name_modules_cost_linear_time(plain):
    file = adapter_config.AdapterConfig(plain).file

    def seconds(count):
        modules, start = [f"model.layers.{n}.mlp.up_proj" for n in range(count)], time.process_time()
        ranks = adapter_config.Overrides(file, "rank_pattern", {name: n for n, name in enumerate(modules)}, modules)
        assert [ranks.get(module, -1) for module in modules] == list(range(count))
        return time.process_time() - start

    assert seconds(6000) < 30 * max(seconds(600), 0.01)
