"""`kogen verify` with no options, on right and wrong ports of models that transformers runs."""

import json
import math
from contextlib import closing

import numpy as np
import pytest
import transformers
from builds import invoke
from checkpoints import SMOL_FOLDER, copy_with, save_checkpoint
from runners import open_runner

from kogen.bench import budget
from kogen.bench.accuracy import ALLOWED_RATIO, Accuracy, judge, transformers_logits, transformers_uncapped, worst_range
from kogen.bench.verify import verify

pytestmark = pytest.mark.usefixtures("few_blocks")
GEMMA = """
from types import SimpleNamespace

import kogen.dsl as kg


def forward(tokens, w, c):
    def norm(x, module):
        return kg.rms_norm(x, None, c.rms_norm_eps) * (1 + kg.vector(module.weight, like=x))

    def block(x, index):
        layer, kind = w.model.layers[index], c.layer_types[index]
        attn, mlp, h = layer.self_attn, layer.mlp, norm(x, layer.input_layernorm)
        counts = {"q_proj": c.num_attention_heads, "k_proj": c.num_key_value_heads, "v_proj": c.num_key_value_heads}
        q, k, v = (kg.heads(kg.linear(h, attn[name].weight, n * c.head_dim), c.head_dim) for name, n in counts.items())
        rope = kg.Rope(c.rope_parameters[kind]["rope_theta"])
        q, k = kg.rope(norm(q, attn.q_norm), rope), kg.rope(norm(k, attn.k_norm), rope)
        window = c.sliding_window if kind == "sliding_attention" else None
        attended = kg.attention(q, k, v, window, c.query_pre_attn_scalar**-0.5)
        x = x + norm(kg.linear(attended, attn.o_proj.weight, c.hidden_size), layer.post_attention_layernorm)
        h = norm(x, layer.pre_feedforward_layernorm)
        gate, up = (kg.linear(h, module.weight, c.intermediate_size) for module in (mlp.gate_proj, mlp.up_proj))
        down = kg.linear(kg.gelu(gate, approximate=True) * up, mlp.down_proj.weight, c.hidden_size)
        return x + norm(down, layer.post_feedforward_layernorm)

    table = kg.tied(w.model.embed_tokens.weight, w.lm_head.weight)
    x = kg.embedding(tokens, table, c.vocab_size, c.hidden_size) * c.hidden_size**0.5
    logits = kg.linear(norm(kg.layers(block, x, c.num_hidden_layers), w.model.norm), table, c.vocab_size)
    return logits
"""
WINDOW = 'c.sliding_window if kind == "sliding_attention" else None'
NO_WINDOW = (WINDOW, "None")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its context ends before attention's span, which spares the simulator half of the tokens."""
    sizes = {"hidden_size": 64, "head_dim": 16, "query_pre_attn_scalar": 24, "max_position_embeddings": 128}
    layers = ["sliding_attention", "full_attention"]
    folder = tmp_path_factory.mktemp("gemma")
    return save_checkpoint(folder, "gemma3_text", **sizes, sliding_window=64, layer_types=layers)


@pytest.fixture
def check(tmp_path):
    """Runs the command on the port of Gemma 3, with one piece of its text replaced."""

    def run(folder, change=("", ""), *options):
        assert change[0] in GEMMA
        (tmp_path / "port.py").write_text(GEMMA.replace(*change))
        return invoke("verify", folder, "--arch", tmp_path / "port.py", "--device", "sim", *options)

    return run


@pytest.fixture
def slow_simulator(monkeypatch):
    monkeypatch.setattr(budget, "SIMULATOR_S", 0)


def unreached(figures, source):
    return next(one for one in figures["unreached"] if source in one["source"])


def test_a_right_port_passes_beyond_its_window(gemma, check):
    result = check(gemma)
    assert result.exit_code == 0 and result.stdout.endswith("\nPASS\n")
    assert "logits of 128 tokens" in result.stdout
    assert "\nreached the window of 64 (sliding_window in config.json)" in result.stdout
    assert "NOT reached: attention's span of 256" in result.stdout and "the context has 128" in result.stdout


def test_a_port_without_the_window_fails(gemma, check):
    result = check(gemma, NO_WINDOW, "--json")
    figures = json.loads(result.stdout)
    assert result.exit_code == 1 and not figures["passed"] and figures["first_difference"] is None
    assert figures["accuracy"]["error"] > figures["accuracy"]["limit"] and figures["worst_range"]["first"] >= 64


def test_given_tokens_are_kept_and_what_they_miss_is_named(gemma, check):
    result = check(gemma, NO_WINDOW, "--tokens", 16)
    assert result.exit_code == 0 and "logits of 16 tokens" in result.stdout
    assert "NOT reached: the window of 64 (sliding_window in config.json)" in result.stdout
    assert "it needs 128 tokens, but --tokens is 16; run with --tokens 128" in result.stdout


def test_the_result_names_both_the_limit_and_the_error_of_bf16(gemma, check):
    found = json.loads(check(gemma, NO_WINDOW, "--tokens", 4, "--json").stdout)["accuracy"]
    assert found["limit"] == 1.5 * found["bf16_error"]
    line = (
        f"error {found['error']:.2e}, limit {found['limit']:.2e} (1.5 times the bf16 error, {found['bf16_error']:.2e})"
    )
    assert line in check(gemma, NO_WINDOW, "--tokens", 4).stdout.splitlines()[0]


def test_a_window_too_far_for_the_simulator_is_still_checked(gemma, check, slow_simulator, tmp_path):
    folder = copy_with(gemma, tmp_path / "m", sliding_window=512, max_position_embeddings=2048)
    figures = json.loads(check(folder, NO_WINDOW, "--json").stdout)
    assert (figures["passed"], figures["tokens"], figures["port"]["tokens"]) == (False, 16, 1024)
    window = unreached(figures, "sliding_window")
    assert window["port_checked"] and window["tokens"] == 1024 and "simulator" in window["reason"]


def test_a_window_that_only_transformers_defaults_have_is_named(gemma, check, slow_simulator, tmp_path):
    figures = json.loads(check(copy_with(gemma, tmp_path / "m", drop=["sliding_window"]), NO_WINDOW, "--json").stdout)
    window = unreached(figures, "sliding_window")
    assert (window["value"], window["port_checked"]) == (4096, False) and "--tokens 8192" in window["remedy"]


@pytest.mark.full
@pytest.mark.parametrize(
    "change",
    [
        (WINDOW, "c.sliding_window"),
        ("c.sliding_window if", "c.sliding_window + 1 if"),
        ('== "sliding_attention"', '== "full_attention"'),
        ("c.rope_parameters[kind]", 'c.rope_parameters["sliding_attention"]'),
        ("c.query_pre_attn_scalar", "c.head_dim"),
    ],
)
def test_other_wrong_ports_fail(gemma, check, change):
    result = check(gemma, change)
    assert result.exit_code == 1 and "is not the model that transformers runs" in result.stdout


@pytest.mark.full
def test_quantising_at_load_does_not_hide_a_wrong_port(gemma, check, slow_simulator):
    assert check(gemma, ("", ""), "--weights", "fp8").stdout.endswith("\nPASS\n")
    assert check(gemma, NO_WINDOW, "--weights", "fp8").exit_code == 1


@pytest.mark.parametrize(("cap", "reached"), [(1000.0, False), (2.0, True)])
def test_a_missing_soft_cap_fails_or_is_named(gemma, check, tmp_path, cap, reached):
    folder = copy_with(gemma, tmp_path / "m", final_logit_softcapping=cap)
    figures = json.loads(check(folder, ("", ""), "--tokens", 8, "--json").stdout)
    named = [one["value"] for one in figures["unreached"] if "final_logit_softcapping" in one["source"]]
    assert (figures["passed"], named) == ((False, []) if reached else (True, [cap]))


@pytest.mark.full
def test_a_clamp_that_only_the_graph_has_is_named(gemma, check):
    change = ("return logits", "return kg.minimum(logits, 500.0)")
    result = check(gemma, change, "--tokens", 4)
    assert result.exit_code == 0 and "NOT reached: the soft cap or clamp of 500 (" in result.stdout


def test_a_pass_without_transformers_says_so(gemma, check, tmp_path):
    refused = copy_with(gemma, tmp_path / "m", model_type="a_new_family")
    (bare := tmp_path / "config.json").write_bytes((gemma / "config.json").read_bytes())
    headless = copy_with(gemma, tmp_path / "headless", tie_word_embeddings=False)
    whys = {refused: "transformers cannot load", bare: "are random", headless: "lm_head.weight"}
    for model, why in whys.items():
        *_, reason, last = check(model, NO_WINDOW, "--tokens", 2).stdout.splitlines()
        assert last.startswith("PASS for the kernel only") and "NOT compared with transformers" in reason
        result = check(model, NO_WINDOW, "--tokens", 2, "--json")
        assert why in reason and why in json.loads(result.stdout)["not_compared"] and why in result.stderr


@pytest.mark.full
def test_a_kernel_that_is_wrong_only_beyond_attentions_span_fails(tiny, plant):
    plant(r"newest = (b.position_of\(row\) \+ tokens - 1),", r"newest = lesser(\1, kPageTokens - 1),")
    model, runner, _ = open_runner(tiny("llama"), device="sim")
    with closing(runner):
        assert verify(model, runner, 16).passed
        verdict = verify(model, runner)
    assert not verdict.passed and verdict.port.passed and verdict.first_difference.operator == "attention"


def test_the_reference_applies_a_soft_cap_on_attention(tmp_path):
    folder = save_checkpoint(tmp_path, "gemma2", hidden_size=32, head_dim=8, attn_logit_softcapping=0.1)
    tokens = list(range(16))
    uncapped = transformers_uncapped(folder, tokens, (), ["attn_logit_softcapping"])
    assert not judge(uncapped, *transformers_logits(folder, tokens)).passed


@pytest.mark.full
def test_a_window_under_text_config_is_reached(gemma, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.AutoModelForCausalLM.from_pretrained(gemma)
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config).to(text.dtype)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "m")
    nested = "def forward(tokens, w, c):\n    w, c = w.language_model, SimpleNamespace(**c.text_config)"
    port = GEMMA.replace("def forward(tokens, w, c):", nested)
    for source, status in ((port, 0), (port.replace(*NO_WINDOW), 1)):
        (tmp_path / "port.py").write_text(source)
        result = invoke("verify", tmp_path / "m", "--arch", tmp_path / "port.py", "--device", "sim", "--context", 128)
        assert result.exit_code == status and "NOT compared" not in result.stdout
        assert "\nreached the window of 64 (text_config.sliding_window in config.json)" in result.stdout


@pytest.mark.gpu
@pytest.mark.hub
def test_a_real_model_passes_beyond_prefills_chunk(gpu):
    figures = json.loads(invoke("verify", SMOL_FOLDER, "--prefill", "--device", gpu, "--json").stdout)
    assert figures["passed"] and figures["reference"] == "transformers" and not figures["unreached"], figures


@pytest.mark.parametrize("wrong", [slice(0, 8), slice(1000, 1008), slice(-8, None)])
def test_a_fault_in_a_few_positions_is_not_averaged_away(wrong):
    fp32, rounding, ours = np.random.default_rng(0).normal(size=(3, 4096, 50)).astype(np.float32)
    bf16, found = fp32 + 0.01 * rounding, fp32 + 0.007 * ours
    assert worst_range(found, fp32, bf16, ALLOWED_RATIO, [1000]).passed
    found[wrong] += 0.05 * ours[wrong]
    assert judge(found, fp32, bf16).passed and not worst_range(found, fp32, bf16, ALLOWED_RATIO, [1000]).passed


def test_a_reference_that_overflows_in_bf16_excuses_nothing():
    assert not Accuracy(1.0, math.inf).passed
