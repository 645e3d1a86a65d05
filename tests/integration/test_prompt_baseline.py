"""The baseline for prompts, on the CPU."""

import pytest
from checkpoints import save_checkpoint

from benchmarks import prompt_baseline
from kogen.errors import KogenError
from kogen.models.source import open_model


def test_it_counts_every_layers_products_and_causal_attention(tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = open_model(save_checkpoint(tmp_path, "llama", head_dim=8, num_hidden_layers=2, **sizes), None, weights=True)
    monkeypatch.setattr(prompt_baseline, "_median_s", lambda work, layers, *_: (work(), 0.25 * layers)[1])
    figures = prompt_baseline.measure(model, 10, 1, "cpu")
    assert figures["tokens_per_s"] == 10
    assert figures["products_tflop_s"] == pytest.approx(2 * 10 * 32 * (64 + 32 + 3 * 48) / 0.25e12, abs=0)
    assert figures["attention_tflop_s"] == pytest.approx(4 * 55 * 4 * 8 / 0.25e12, abs=0)


def test_it_refuses_a_shape_with_experts():
    with pytest.raises(KogenError, match=r"has experts.*choose a dense shape"):
        prompt_baseline.measure(open_model("qwen3-30b-a3b", None, weights=True), 10, 1, "cpu")
