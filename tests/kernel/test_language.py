"""Graphs that no built-in family has, against transformers or against the same maths in PyTorch."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from checkpoints import accuracy, random_ids, save_checkpoint
from torch.nn import functional

import kogen
import kogen.dsl as kg
from kogen.bench.accuracy import judge
from kogen.bench.together import run_together
from kogen.bench.verify import verify
from kogen.engine.jobs import Job
from kogen.engine.loading import open_runner
from kogen.runtime.launcher import Sampling

SHUFFLED = kogen.Simulation(seed=5)


def attend(h, w, c, rope, norm=lambda x, module: x):
    size = c.hidden_size // c.num_attention_heads
    q = norm(kg.linear(h, w.q_proj.weight, c.hidden_size), w.q_norm)
    k = norm(kg.linear(h, w.k_proj.weight, c.num_key_value_heads * size), w.k_norm)
    v = kg.linear(h, w.v_proj.weight, c.num_key_value_heads * size)
    q, k, v = (kg.heads(x, size) for x in (q, k, v))
    return kg.linear(kg.attention(kg.rope(q, rope), kg.rope(k, rope), v), w.o_proj.weight, c.hidden_size)


def mlp(h, w, c):
    gate, up = (kg.linear(h, module.weight, c.intermediate_size) for module in (w.gate_proj, w.up_proj))
    return kg.linear(kg.silu(gate) * up, w.down_proj.weight, c.hidden_size)


def cohere(tokens, w, c):
    """LayerNorm, adjacent pairs, and attention beside the MLP."""
    rope = kg.Rope(c.rope_parameters["rope_theta"], pairs="adjacent")

    def block(x, i):
        layer = w.model.layers[i]
        h = kg.layer_norm(x, layer.input_layernorm.weight, None, c.layer_norm_eps)
        return x + attend(h, layer.self_attn, c, rope) + mlp(h, layer.mlp, c)

    table = w.model.embed_tokens.weight
    x = kg.layers(block, kg.embedding(tokens, table, c.vocab_size, c.hidden_size), c.num_hidden_layers)
    return kg.linear(kg.layer_norm(x, w.model.norm.weight, None, c.layer_norm_eps), table, c.vocab_size) * c.logit_scale


def olmo2(tokens, w, c):
    """Norms after each branch, and over the whole of q and k."""
    rope = kg.Rope(c.rope_parameters["rope_theta"])

    def norm(x, module):
        return kg.rms_norm(x, module.weight, c.rms_norm_eps)

    def block(x, i):
        layer = w.model.layers[i]
        x = x + norm(attend(x, layer.self_attn, c, rope, norm), layer.post_attention_layernorm)
        return x + norm(mlp(x, layer.mlp, c), layer.post_feedforward_layernorm)

    x = kg.embedding(tokens, w.model.embed_tokens.weight, c.vocab_size, c.hidden_size)
    return kg.linear(norm(kg.layers(block, x, c.num_hidden_layers), w.model.norm), w.lm_head.weight, c.vocab_size)


@pytest.mark.parametrize(("arch", "rows"), [(cohere, 1), (olmo2, 1), (olmo2, 8)])
def test_other_architectures_match_transformers(tmp_path, device, arch, rows):
    folder = save_checkpoint(tmp_path, arch.__name__, hidden_size=72)
    ids = random_ids(folder, 30)
    with kogen.load(folder, device=device, arch=arch, knobs={"rows": rows}, simulation=SHUFFLED) as engine:
        assert accuracy(engine.logits(ids), folder, ids).passed


def everything(tokens, w, c):
    def block(x, i):
        h = kg.linear(x / (1 + kg.row_max(abs(x))), w[i].vote, 1100)
        low, high = kg.split(kg.linear(kg.tanh(h), w[i].fused, 50, w[i].fused_bias), 25, 25)
        mixed = kg.where(low > high, kg.gelu(low), -(kg.relu(high) ** 2)) + kg.minimum(kg.exp(low), 2) * kg.sigmoid(
            high
        )
        mixed = mixed * kg.row_mean(kg.sqrt(h * h + 1)) - kg.log(2 + kg.erf(high)) + kg.linear(h, w[i].skip, 25)
        return x * (1 + kg.vector(w[i].gain, like=x)) + kg.linear(mixed, w[i].down, 37)

    x = kg.linear(kg.rms_norm(kg.embedding(tokens, w.table, 19, 13), None, 1e-6), w.widen, 37)
    logits = kg.linear(kg.layers(block, x, 2), w.head, 19)
    return logits - kg.row_max(logits)


def everything_in_torch(ids, w):
    x = functional.rms_norm(w["table"][ids], (13,), eps=1e-6) @ w["widen"].T
    for i in range(2):
        h = x / (1 + x.abs().amax(-1, keepdim=True)) @ w[f"{i}.vote"].T
        low, high = (h.tanh() @ w[f"{i}.fused"].T + w[f"{i}.fused_bias"]).chunk(2, -1)
        mixed = torch.where(low > high, functional.gelu(low), -(high.relu() ** 2))
        mixed = mixed + low.exp().clamp(max=2) * high.sigmoid()
        mixed = mixed * (h * h + 1).sqrt().mean(-1, keepdim=True) - (2 + high.erf()).log() + h @ w[f"{i}.skip"].T
        x = x * (1 + w[f"{i}.gain"]) + mixed @ w[f"{i}.down"].T
    logits = x @ w["head"].T
    return (logits - logits.amax(-1, keepdim=True)).float().numpy()


@pytest.mark.parametrize("knobs", [{}, {"rows": 8, "warps": 4, "blocks": 3}], ids=str)
def test_every_element_wise_operator(tmp_path, device, knobs):
    (tmp_path / "config.json").write_text(json.dumps({}))
    model, runner, _ = open_runner(tmp_path / "config.json", device=device, arch=everything, knobs=knobs)
    with closing(runner):
        ids = list(range(19))
        logits = runner.logits(ids)
        weights = {}
        for weight in sorted(model.graph.weights, key=lambda weight: weight.start):
            part = torch.from_numpy(runner.memory.read_weight(weight).astype(np.float32))
            weights[weight.names[0]] = torch.cat([weights[weight.names[0]], part]) if weight.start else part
        run_together(runner, [job := Job(ids[:5], 6, Sampling(), ())])
        assert job.tokens[5:] == [logits[4].argmax()]
        assert verify(model, runner, 19).first_difference is None
    narrow = {name: weight.bfloat16() for name, weight in weights.items()}
    assert judge(logits, everything_in_torch(ids, weights), everything_in_torch(ids, narrow)).passed
    assert weights["0.skip"].std() == pytest.approx(1100**-0.5, rel=0.02)
    assert not torch.equal(weights["0.skip"], weights["1.skip"])
