"""The graph that each rank runs has the logits of the whole, and its share of the weights."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from architectures import cohere, everything, olmo2
from checkpoints import CASES, EXAMPLES, random_ids, save_checkpoint
from safetensors.numpy import save_file

import kogen
import kogen.dsl as kg
from kogen.bench.accuracy import relative_error
from kogen.ir.meaning import Interpreter
from kogen.models.shapes import SHAPES
from kogen.models.source import open_model
from kogen.schedule.passes.classes import classify
from kogen.schedule.passes.sharding import shard

RANKS = (2, 4, 8)


def assert_same_logits(folder, arch, ids, counts=RANKS):
    model = open_model(folder, arch, weights=True)
    expected = Interpreter(ids, model.files.read, model_lanes=model.graph.model_lanes).logits(model.graph)
    for ranks in counts:
        graph = shard(model.graph, ranks)
        assert relative_error(Interpreter(ids, model.files.read, model_lanes=ranks).logits(graph), expected) < 1e-5, (
            ranks
        )
        assert all(layer.sent for layer in graph.layers)
        assert len(classify(graph)) == len(classify(model.graph))
    gathered = shard(model.graph, counts[-1], pays=lambda product: True)
    assert relative_error(Interpreter(ids, model.files.read, model_lanes=counts[-1]).logits(gathered), expected) < 1e-5


def save_random(folder, arch):
    (folder / "config.json").write_text("{}")
    weights, generator = open_model(folder, arch, weights=False).graph.weights, np.random.default_rng(0)
    tensors = {w.names[0]: generator.standard_normal(w.stored_shape, np.float32) / w.shape[-1] ** 0.5 for w in weights}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("case", CASES)
def test_built_in_families(tiny, case):
    assert_same_logits(tiny(case), None, random_ids(tiny(case), 9))


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (9, 3), (10, 5), (18, 9)])
def test_heads_that_ranks_do_not_divide(tmp_path, heads, kv_heads):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": 5, "vocab_size": 9}
    save_checkpoint(tmp_path, "qwen3", hidden_size=12, head_dim=4, attention_bias=True, num_hidden_layers=1, **sizes)
    assert_same_logits(tmp_path, None, range(9))


@pytest.mark.parametrize("arch", [cohere, olmo2])
def test_other_architectures(tmp_path, arch):
    assert_same_logits(save_checkpoint(tmp_path, arch.__name__, hidden_size=72), arch, range(9))


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 8), (6, 2), (5, 5)])
def test_a_norm_across_heads_leaves_attention_sharded(tmp_path, heads, kv_heads):
    save_checkpoint(tmp_path, "olmo2", hidden_size=4 * heads, num_attention_heads=heads, num_key_value_heads=kv_heads)
    assert_same_logits(tmp_path, None, range(9))
    layer = shard(open_model(tmp_path, None, False).graph, 4).layers[0]
    (shape,) = filter(None, (node.op.head_shape(node) for node in layer.nodes))
    assert (shape.heads, shape.kv_heads) == (2, math.ceil(kv_heads / 4))


def test_transposed_and_fused_weights(tmp_path):
    folder = save_checkpoint(tmp_path, "gpt2", hidden_size=30, num_attention_heads=5, max_position_embeddings=16)
    assert_same_logits(folder, EXAMPLES / "gpt2.py", range(9))


def test_every_element_wise_operator(tmp_path):
    assert_same_logits(save_random(tmp_path, everything), everything, range(19))


def test_what_lanes_share_is_sharded_over_them(tmp_path):
    def forward(tokens, w, c):
        lanes = kg.Lanes(4)

        def block(x, i):
            own = kg.linear(x, lanes.own(w[i].own), 6, lanes.own(w[i].own_bias), transposed=True)
            shared = kg.tanh(kg.linear(lanes.sum(x), w[i].up, 7))
            joined = kg.silu(lanes.concat(own) * w[i].gain) + kg.linear(lanes.sum(own), w[i].wide, 24)
            return x + kg.linear(shared, w[i].down, 5) + kg.linear(joined, w[i].join, 5)

        return lanes.concat(kg.layers(block, kg.embedding(tokens, lanes.own(w.table), 20, 5), 2))

    assert_same_logits(save_random(tmp_path, forward), forward, range(9), [4])
    weights = shard(open_model(tmp_path, forward, False).graph, 4).weights
    sizes = {weight.label: (weight.rows, weight.columns) for weight in weights if weight.role == "matrix"}
    assert sizes == {"table": (20, 5), "own": (6, 5), "up": (2, 5), "down": (5, 2), "wide": (6, 6), "join": (5, 6)}


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if not shape.startswith("deepseek")])
def test_a_rank_has_its_share_of_the_matrices(shape):
    """Every rank has each router and at least one KV head, and a share of MXFP4 columns is whole groups of 32."""

    def elements(graph):
        linears = (node.weight for node in graph.nodes if node.op.name == "linear")
        found = Counter()
        for weight in linears:
            found[weight.label] += (weight.experts or 1) * weight.rows * weight.columns
        return found

    def part(label, ranks):
        if label in ("gate", "router"):
            return 1
        if label in ("k_proj", "v_proj"):
            return Fraction(1, min(ranks, SHAPES[shape].get("num_key_value_heads", 8)))
        if label in {weight.label for weight in graph.weights if str(weight.encoding) == "mxfp4"}:
            groups = SHAPES[shape]["intermediate_size"] // 32
            return Fraction(math.ceil(groups / ranks), groups)
        return Fraction(graph.model_lanes, ranks)

    graph = open_model(shape, None, False).graph
    for ranks in RANKS if graph.model_lanes == 1 else [graph.model_lanes]:
        expected = {label: count * part(label, ranks) for label, count in elements(graph).items()}
        assert elements(shard(graph, ranks)) == expected


def test_lanes_are_not_sharded_again():
    with pytest.raises(kogen.ScheduleError, match=r"8 lanes.* 4 ranks"):
        shard(open_model("laneformer-2b", None, False).graph, 4)
