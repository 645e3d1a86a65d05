"""The cost model, against what `kogen bench` measured and against common sense."""

import json
from pathlib import Path

import pytest

from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.ir.knobs import Knobs
from kogen.models import shapes
from kogen.models.source import open_model
from kogen.schedule.cost import predict
from kogen.schedule.planner import plan
from kogen.target.loading import load_target

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


def predicted(model, position=192, target="h200", weights=None, **knobs):
    """With the full head, unless the knobs say otherwise."""
    graph, knobs = open_model(model, None, False, quantised=weights).graph, {"head_filter": "none", **knobs}
    return predict(plan(graph, load_target(target), "bf16", Knobs(**knobs)), position)


@pytest.mark.parametrize(
    ("model", "position", "h200_us", "h100_us"),
    [
        ("llama-3.2-1b", 192, 558, 792),
        ("qwen3-0.6b", 192, 364, 424),
        ("llama-3.1-8b", 192, 3306, 4775),
        (SHAPES / "llama-3b.json", 192, 1455, 2078),
        (SHAPES / "qwen2-1.5b.json", 192, 829, 1084),
        (SHAPES / "qwen3-1.7b.json", 192, 798, 1122),
    ],
)
def test_it_is_within_a_tenth_of_the_card(model, position, h200_us, h100_us):
    assert predicted(model, position).us_per_token == pytest.approx(h200_us, rel=0.1)
    assert predicted(model, position, "h100").us_per_token == pytest.approx(h100_us, rel=0.1)


@pytest.mark.parametrize(
    ("model", "weights", "position", "h200_us"),
    [
        ("llama-3.1-8b", "fp8", 192, 1886),
        ("llama-3.2-1b", "fp8", 192, 415),
        ("deepseek-v2-lite", None, 192, 1504),
    ],
)
def test_experts_and_quantised_weights_are_within_a_tenth_of_the_card(model, weights, position, h200_us):
    assert predicted(model, position, weights=weights).us_per_token == pytest.approx(h200_us, rel=0.1)


@pytest.mark.parametrize(
    ("model", "weights", "position", "h200_us"),
    [
        ("llama-3.1-8b", "int4", 192, 1269),
        (SHAPES / "llama-8b-nvfp4.json", None, 192, 1597),
        ("gpt-oss-120b", None, 1088, 1467),
        ("qwen3-30b-a3b", None, 1088, 1656),
    ],
)
def test_4_bit_weights_and_experts_behind_the_head_filter_are_within_a_tenth(model, weights, position, h200_us):
    found = predicted(model, position, weights=weights, head_filter="int8")
    assert found.us_per_token == pytest.approx(h200_us, rel=0.1)


@pytest.mark.parametrize(("model", "h200_us"), [("llama-3.2-1b", 518.5), ("qwen3-0.6b", 334)])
def test_the_head_filter_is_within_a_twentieth_of_the_card(model, h200_us):
    assert predicted(model, head_filter="auto").us_per_token == pytest.approx(h200_us, rel=0.05)


def test_a_recurrent_model_is_within_a_tenth_of_the_card():
    found = predicted(SHAPES / "qwen3.5-27b.json", 1030, head_filter="auto")
    assert found.us_per_token == pytest.approx(11_877, rel=0.1)


@pytest.mark.parametrize(("position", "h200_us"), [(32_832, 4350), (128_064, 7307)])
def test_a_long_context_is_within_a_tenth_of_the_card(position, h200_us):
    assert predicted("llama-3.1-8b", position, head_filter="auto").us_per_token == pytest.approx(h200_us, rel=0.1)


@pytest.mark.parametrize(
    ("model", "h200_us"),
    [
        ("gpt-oss-120b", 871),
        ("qwen3-30b-a3b", 1047),
        ("laneformer-2b", 235),
        (SHAPES / "qwen3-235b-a22b-nvfp4.json", 2515),
    ],
)
def test_an_emulated_rank_is_within_a_tenth_of_the_card(model, h200_us):
    spec = BuildSpec.of(model, target="h200", tp=8, emulated_link_us=3.0)
    assert predict(render(spec).schedule, 1088).us_per_token == pytest.approx(h200_us, rel=0.1)


@pytest.mark.parametrize(
    ("shape", "layers", "h200_us"),
    [
        ("deepseek-v3", {"num_hidden_layers": 6, "first_k_dense_replace": 0}, 311),
        ("deepseek-v4-flash", {"num_hidden_layers": 12, "compress_ratios": [4, 128] * 6, "num_hash_layers": 0}, 614),
    ],
)
def test_layers_that_outgrow_the_instruction_cache_are_within_a_tenth_of_the_card(tmp_path, shape, layers, h200_us):
    """One emulated rank of 8."""
    (tmp_path / "config.json").write_text(json.dumps({**shapes.SHAPES[shape], **layers, "vocab_size": 8192}))
    spec = BuildSpec.of(tmp_path / "config.json", target="h200", tp=8, emulated_link_us=3.0)
    assert predict(render(spec).schedule, 1088).us_per_token == pytest.approx(h200_us, rel=0.1)


@pytest.mark.parametrize("target", ["h100", "mi300x", "rtx4090"])
@pytest.mark.parametrize("position", [0, 30_000])
def test_nothing_is_faster_than_memory(target, position):
    assert 0.2 < predicted("qwen3-0.6b", position, target).share <= 1


@pytest.mark.parametrize(
    "knobs",
    [
        {"copies_in_flight": 1},
        {"blocks": 32},
        {"warps": 4},
        {"poll_delay_cycles": 5000},
        {"exchange": "counter"},
        {"attention_splits": 1},
    ],
    ids=str,
)
def test_a_poor_knob_costs_time(knobs):
    assert predicted("qwen3-0.6b", 2000, **knobs).us_per_token > 1.05 * predicted("qwen3-0.6b", 2000).us_per_token


def test_bottlenecks_are_named():
    assert predicted("llama-3.2-1b").bottleneck == "memory"
    assert predicted("qwen3-0.6b").bottleneck == "exchanges"
    assert predicted("llama-3.2-1b", blocks=3).bottleneck == "blocks"
    assert predicted("qwen3-0.6b", 8000, attention_splits=1).bottleneck == "attention"
