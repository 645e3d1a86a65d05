"""Operators that a model's own file defines, in the simulator, against transformers, and compiled for both vendors."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from builds import invoke
from checkpoints import accuracy, random_ids, save_checkpoint
from custom_operators import at_the_ends, mixed
from runners import open_runner

import kogen
import kogen.dsl as kg
from kogen.bench.verify import verify
from kogen.engine import prefills

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_op.py"
SHUFFLED = kogen.Simulation(seed=3)
APERTUS = """
import numpy as np
import kogen.dsl as kg

@kg.elementwise_op("return beta * x + (x > 0 ? positive * x * x : (expm1f(fminf(x, eps)) - x) * (beta + negative));")
def xielu(x, positive, negative, beta, eps):
    return beta * x + np.where(x > 0, positive * x * x, (np.expm1(np.minimum(x, eps)) - x) * (beta + negative))

def forward(tokens, w, config):
    c, rope = config.parse(kg.DecoderSettings), kg.read_rope(config, "full_attention", theta=12e6)
    norm = lambda x, module: kg.rms_norm(x, module.weight, c.rms_norm_eps)

    def block(x, index):
        layer = w.model.layers[index]
        a, f, h = layer.self_attn, layer.mlp.act_fn, norm(x, layer.attention_layernorm)
        heads = lambda module, count: kg.heads(kg.linear(h, module.weight, count * c.head_size), c.head_size)
        q = kg.rope(norm(heads(a.q_proj, c.num_attention_heads), a.q_norm), rope)
        k = kg.rope(norm(heads(a.k_proj, c.kv_heads), a.k_norm), rope)
        x = x + kg.linear(kg.attention(q, k, heads(a.v_proj, c.kv_heads)), a.o_proj.weight, x.width)
        up = kg.linear(norm(x, layer.feedforward_layernorm), layer.mlp.up_proj.weight, c.intermediate_size)
        slopes = (kg.softplus(kg.scalar(alpha)) for alpha in (f.alpha_p, f.alpha_n))
        up = xielu(up, *slopes, kg.scalar(f.beta), kg.scalar(f.eps))
        return x + kg.linear(up, layer.mlp.down_proj.weight, x.width)

    x = kg.embedding(tokens, w.model.embed_tokens.weight, c.vocab_size, c.hidden_size)
    return kg.linear(norm(kg.layers(block, x, c.num_hidden_layers), w.model.norm), w.lm_head.weight, c.vocab_size)
"""


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    """A convolution comes last, so prefill must go on past the last attention."""
    sizes = {"hidden_size": 72, "intermediate_size": 96, "block_multiple_of": 16, "num_hidden_layers": 3}
    return save_checkpoint(tmp_path_factory.mktemp("lfm2"), "lfm2", **sizes, full_attn_idxs=[1], conv_L_cache=4)


@pytest.mark.parametrize("target", ["h200", pytest.param("mi300x", marks=pytest.mark.full)])
def test_the_example_passes_verify_against_transformers(lfm2, target):
    result = invoke("verify", lfm2, "--arch", EXAMPLE, "--device", "sim", "--target", target, "--tokens", 12, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["reference"] == "transformers"


def test_verify_names_an_operator_whose_code_is_wrong(lfm2, tmp_path):
    (tmp_path / "wrong.py").write_text(EXAMPLE.read_text().replace("x.earlier(age)", "x.earlier(age + age / 3)"))
    result = invoke("verify", lfm2, "--arch", tmp_path / "wrong.py", "--device", "sim", "--tokens", 12)
    assert result.exit_code == 1 and "short_conv" in result.stdout and "wrong.py:" in result.stdout


def test_verify_names_a_wrong_operator_that_is_fused_and_takes_a_saved_number(tmp_path):
    folder = save_checkpoint(tmp_path, "apertus", hidden_size=32, num_hidden_layers=1)
    (tmp_path / "wrong.py").write_text(APERTUS.replace("(beta + negative)", "negative", 1))
    result = invoke("verify", folder, "--arch", tmp_path / "wrong.py", "--device", "sim", "--tokens", 8)
    assert result.exit_code == 1 and "your own xielu at " in result.stdout
    assert "is not the model that transformers runs" not in result.stdout


@pytest.mark.full
def test_prefill_takes_a_saved_number(tmp_path):
    folder = save_checkpoint(tmp_path, "apertus", hidden_size=32)
    (tmp_path / "port.py").write_text(APERTUS)
    result = invoke("verify", folder, "--arch", tmp_path / "port.py", "--device", "sim", "--tokens", 32, "--prefill")
    assert result.exit_code == 0 and "logits after prefill" in result.stdout


def test_prefill_in_short_chunks_hands_the_earlier_tokens_on(lfm2, device, monkeypatch):
    monkeypatch.setattr(prefills, "DEFAULT_CHUNK", 5)
    ids = random_ids(lfm2, 20)
    _, runner, _ = open_runner(lfm2, device=device, arch=EXAMPLE, prefill=True)
    with closing(runner):
        whole, resumed = runner.logits(ids), runner.logits(ids, prefilled=17)
    assert accuracy(np.concatenate([whole[:17], resumed]), lfm2, ids).passed
    assert np.linalg.norm(resumed - whole[17:]) < 0.03 * np.linalg.norm(whole[17:])


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        (mixed, {"target": "mi300x", "batch": 2, "speculate": "lookup"}),
        (mixed, {"tp": 2, "prefill": True, "knobs": {"rows": 3}}),
        (at_the_ends, {"prefill": True}),
    ],
    ids=["batch", "ranks and prefill", "ends and experts"],
)
@pytest.mark.full
def test_operators_at_every_site_are_what_they_mean(tmp_path, arch, options):
    (tmp_path / "config.json").write_text("{}")
    model, runner, _ = open_runner(tmp_path / "config.json", device="sim", arch=arch, simulation=SHUFFLED, **options)
    with closing(runner):
        assert verify(model, runner, 16).passed


@pytest.mark.full
def test_an_index_out_of_range_gives_nan_and_no_hang(tmp_path):
    @kg.row_op("return x[column - 1] + shifts[column + 1];")
    def careless(x, shifts):
        return x

    def forward(tokens, w, c):
        x = kg.layers(lambda x, _: kg.linear(x, w.a, 16), kg.embedding(tokens, w.e, 16, 16), 1)
        return careless(x, kg.table(w.shifts, 16))

    (tmp_path / "config.json").write_text("{}")
    _, runner, _ = open_runner(tmp_path / "config.json", device="sim", arch=forward)
    with closing(runner):
        assert np.flatnonzero(np.isnan(runner.logits([3])[0])).tolist() == [0, 15]


@pytest.mark.gpu
def test_operators_at_every_site_on_a_card(tmp_path, gpu):
    (tmp_path / "config.json").write_text("{}")
    batching = {"batch": 2, "speculate": "lookup", "prefill": True}
    model, runner, _ = open_runner(tmp_path / "config.json", device=gpu, arch=mixed, **batching)
    with closing(runner):
        assert verify(model, runner, 300).passed


@pytest.mark.parametrize("prefill", [False, True])
@pytest.mark.parametrize("target", ["h200", "mi300x"])
@pytest.mark.full
def test_it_compiles_and_passes_the_binary_check(tmp_path, target, prefill):
    (tmp_path / "config.json").write_text("{}")
    built = kogen.build(tmp_path / "config.json", target, arch=mixed, prefill=prefill)
    assert "namespace custom" in built.source and built.resources.spill_bytes == 0
