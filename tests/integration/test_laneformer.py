"""Laneformer's graph, whole and as each rank runs it, against PyTorch."""

import functools

import pytest
import torch
from checkpoints import LLAMA3, copy_with, edit_tensors, random_ids, save_checkpoint
from laneformers import OPTIONS, laneformer_from_llama, laneformer_logits, save_laneformer

import kogen
from kogen.bench.accuracy import judge, relative_error, transformers_logits
from kogen.ir.meaning import Interpreter
from kogen.models.source import open_model
from kogen.schedule.passes.classes import align_sends, classify
from kogen.schedule.passes.sharding import shard


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_laneformer(tmp_path_factory.mktemp(name), **OPTIONS[name]))


def meaning(folder, ids, sharded=False):
    model = open_model(folder, None, weights=True)
    graph = shard(model.graph, model.graph.model_lanes) if sharded else model.graph
    return Interpreter(ids, model.files.read, model_lanes=graph.model_lanes).logits(graph)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_the_numpy_meaning_equals_pytorch(saved, name, sharded):
    ids = random_ids(saved(name), 12)
    fp32, bf16 = laneformer_logits(saved(name), ids)
    assert relative_error(meaning(saved(name), ids, sharded), fp32) < 2e-5
    assert 1e-3 < relative_error(bf16, fp32) < 0.1


@pytest.mark.parametrize(("lanes", "tied"), [(2, True), (8, False)])
def test_delay_0_is_llama(tmp_path, lanes, tied):
    sizes = {"hidden_size": 64, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8}
    rope = {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}
    llama = save_checkpoint(tmp_path / "llama", "llama", **sizes, rope_parameters=rope, tie_word_embeddings=tied)
    folder, ids = laneformer_from_llama(llama, tmp_path / "lanes", lanes), random_ids(llama, 12)
    expected = transformers_logits(llama, ids)[0]
    for found in (laneformer_logits(folder, ids)[0], meaning(folder, ids), meaning(folder, ids, sharded=True)):
        assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("vocab-parallel", {"broadcast_delay": 0}),
        ("vocab-parallel", {"broadcast_delay": 1}),
        ("vocab-parallel", {"broadcast_delay": 3}),
        ("vocab-parallel", {"use_early_comm": True}),
        ("vocab-parallel", {"use_attention_comm": False}),
        ("vocab-parallel", {"use_mlp_comm": False}),
        ("replicate-early", {"pre_norm_lane_agg": True}),
        ("window-scaled-rope", {"sliding_window": 6}),
        ("window-scaled-rope", {"swa_layers": [0, 1, 2]}),
        ("window-scaled-rope", {"rope_scaling": None}),
        ("window-scaled-rope", {"rope_theta": 1e4}),
        ("window-scaled-rope", {"norm_eps": 1e-5}),
    ],
    ids=str,
)
def test_a_wrong_setting_is_beyond_the_error_of_bf16(saved, tmp_path, name, changes):
    ids = random_ids(saved(name), 12)
    wrong = meaning(copy_with(saved(name), tmp_path / "m", **changes), ids)
    assert not judge(wrong, *laneformer_logits(saved(name), ids)).passed


@pytest.mark.parametrize(
    ("current", "other"),
    [
        ({"use_attention_comm": False, "use_mlp_comm": False}, {"use_comm": False}),
        ({"swa_layers": [0, 1]}, {"sliding_window_n_layers": 2}),
        ({"swa_layers": [3, 4]}, {"sliding_window_n_layers": -2}),
        ({"swa_layers": [4]}, {"layer_types": ["full_attention"] * 4 + ["sliding_attention"]}),
        ({}, {"multiple_of": 32, "attn_mask_type": "causal", "auto_map": {"AutoModel": "code.Model"}, "new": None}),
    ],
    ids=str,
)
def test_other_spellings_give_the_same_graph(saved, tmp_path, current, other):
    source, drop = saved("window-scaled-rope"), set(current)
    folders = (
        copy_with(source, tmp_path / "a", **current),
        copy_with(source, tmp_path / "b", drop, model_type="laneformer_tp", **other),
    )
    assert len({str(open_model(folder, None, False).graph) for folder in folders}) == 1


def test_layers_that_differ_only_in_weights_share_a_class():
    classes = classify(align_sends(shard(open_model("laneformer-2b", None, False).graph, 8)))[1:-1]
    assert [len(kind.members) for kind in classes] == [15]  # Even those before the delay, which receive nothing.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"drop": ["use_early_comm"]}, "use_early_comm: this key is missing"),
        ({"lm_head_type": "mean"}, r"config.json:\d+: lm_head_type: .*'vocab_parallel'.*not 'mean'"),
        ({"num_lanes": 16}, "num_lanes: .* 8, not 16"),
        ({"num_lanes": 3}, "num_attention_heads: .*16 is not a multiple of 3"),
        ({"num_key_value_heads": 4}, "num_key_value_heads: .*4 is not a multiple of 8"),
        ({"num_key_value_heads": 24}, "24 does not divide 16"),
        ({"intermediate_size": 140}, "intermediate_size: .*140 is not a multiple of 8"),
        ({"vocab_size": 265}, "vocab_size: .*265 is not a multiple of 8"),
        ({"head_dim": 5}, "even head size, not 5"),
        ({"broadcast_delay": -1}, "broadcast_delay: .*not -1"),
        ({"pre_norm_lane_agg": True}, "pre_norm_lane_agg: it needs lm_head_type 'replicate'"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings: it needs lm_head_type 'replicate'"),
        ({"use_comm": False}, "use_attention_comm: it contradicts use_comm"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"logit_cap": 30}, r"config.json:\d+: logit_cap: unknown key"),
        ({"rms_norm_eps": 1e-6}, "did you mean norm_eps"),
        ({"rope_scaling": {"scaling_factor": 8}}, "scaling_factor: unknown or unsupported"),
        ({"sliding_window": 4}, "list them in swa_layers"),
        ({"swa_layers": [0]}, "sliding_window must give"),
        ({"sliding_window": 4, "swa_layers": [5]}, "layers from 0 to 4"),
        ({"sliding_window": 4, "swa_layers": [1, 1, 0, 0, 0]}, "each once"),
        ({"sliding_window": 4, "swa_layers": [1], "sliding_window_n_layers": 1}, r"\[0\] slide, but swa_layers says"),
        ({"layer_types": ["full_attention"]}, "1 entries for 5 layers"),
        ({"num_lanes": 4}, r"wq.weight is \[8, 12, 96\].* \[4, 24, 96\]"),
        ({"lm_head_type": "replicate"}, r"lm_head.weight is \[8, 33, 96\].* \[264, 96\]"),
        ({"lm_head_type": "lane"}, "no tensor lm_head.linear.weight$"),
        ({"replicated_rmsn_scale": False}, "no tensor model.layers.0.attention_norm.scale"),
        ({"num_hidden_layers": 4}, "does not use 9 of the checkpoint's tensors: model.layers.4"),
    ],
    ids=str,
)
def test_other_settings_are_refused(saved, tmp_path, changes, message):
    with pytest.raises(kogen.CheckpointError, match=message):
        open_model(copy_with(saved("vocab-parallel"), tmp_path / "m", **changes), None, weights=True)


def test_an_extra_tensor_is_refused_where_llama_warns(saved, tiny, tmp_path, caplog):
    def with_gate(source):
        folder = copy_with(source, tmp_path / source.name)
        return edit_tensors(folder, lambda tensors: tensors.update({"model.gate": torch.ones(3)}))

    with pytest.raises(kogen.CheckpointError, match=r"model\.gate.*--arch"):
        open_model(with_gate(saved("vocab-parallel")), None, weights=True)
    open_model(with_gate(tiny("llama")), None, weights=True)
    assert "model.gate" in caplog.text
