"""Which windows, thresholds and caps `verify` finds in a model's settings and in its graph."""

import pytest

from kogen.bench.budget import Budget, reference_budget
from kogen.bench.caps import caps_in_settings
from kogen.bench.thresholds import of_graph, of_settings
from kogen.models.source import open_model

SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"


@pytest.mark.parametrize(
    ("settings", "positions"),
    [
        ({"sliding_window": 64, "sliding_window_pattern": 6, "max_window_layers": 28}, {64}),
        ({"sliding_window": 64, "use_sliding_window": False}, set()),
        ({"sliding_window": None, "chunk_size_feed_forward": 8, "top_k": 50, "topk_group": 4}, set()),
        ({"text_config": {"sliding_window": 512}, "vision_config": {"window_size": 7}}, {512}),
        ({"sliding_window": [None, 32, 96]}, {32, 96}),
        ({"per_layer_config": {3: {"sliding_window": 40}}}, {40}),
        ({"window_size": 256}, {256}),
        ({"attention_chunk_size": 48, "floor_scale": 100}, {48, 100}),
        ({"index_topk": 2048, "index_topk_freq": 4}, {2048}),
        ({"index_topk": 512, "compress_ratios": [0, 4, 128], "compress_rope_theta": 160000}, {4, 128, 2048}),
        ({"index_topk": 3, "compress_rates": {SPARSE: 4, HEAVY: 6}}, {4, 6, 12}),
        ({"rope_parameters": {"full_attention": {"original_max_position_embeddings": 300}}}, {300}),
        ({"rope_scaling": {"type": "dynamic"}, "max_position_embeddings": 90}, {90}),
        ({"max_position_embeddings": 90}, set()),
    ],
)
def test_thresholds_in_settings(settings, positions):
    found = list(of_settings(settings))
    assert {one.position for one in found} == positions
    assert all(one.tokens >= one.position + 16 for one in found)


def test_caps_in_settings():
    text = {"final_logit_softcapping": 30.0, "attn_logit_softcapping": None, "swiglu_limit": 7, "clip_qkv": 8.0}
    found = caps_in_settings({"text_config": text, "audio_config": {"conf_attention_logit_cap": 50.0}})
    assert sorted(found.values()) == [7, 8, 30]


def test_thresholds_in_a_graph():
    graph = open_model("gpt-oss-20b", None, weights=False).graph
    assert {(one.value, one.tokens) for one in of_graph(graph)} == {(128, 256), (4096, 4112)}


def test_tokens_go_to_the_farthest_threshold_within_reach():
    thresholds = list(of_settings({"sliding_window": [100, 1000]}))
    spent = [Budget(most, "").spend(thresholds) for most in (8, 90, 150, 900, 1500, 9000)]
    assert spent == [8, 16, 150, 200, 1500, 2000]


def test_a_large_model_gets_fewer_tokens_on_the_cpu():
    small, large = (open_model(name, None, weights=False).graph for name in ("qwen3-0.6b", "llama-3.1-70b"))
    assert reference_budget(small, 512) == Budget(512, "the context has 512")
    assert 16 <= reference_budget(large, 512).tokens < 128 and "CPU" in reference_budget(large, 512).reason
