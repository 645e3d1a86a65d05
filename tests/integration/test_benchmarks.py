"""The baseline's model against transformers, and the run, with scripts in place of the steps that need a GPU."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import LLAMA3, ODD, random_ids, save_checkpoint
from click.testing import CliRunner

from benchmarks import __main__ as command
from benchmarks import baseline, decoder, quantised, run
from benchmarks.rows import DEFAULT_ROWS, TOKENS, read_row
from kogen.bench.accuracy import relative_error, transformers_logits
from kogen.errors import DeviceError, KogenError
from kogen.io.digests import without_digest
from kogen.models.source import open_model

SCALED = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}, "tie_word_embeddings": True}
KOGEN = """
import json, sys
if sys.argv[1] == "bench" and sys.argv[-1] == "unknown":
    sys.exit("Error: no such model")
speed = {"us_per_token": 500.0, "bytes_per_token": 2 * 10**9, "read_gb_s": 5000.0}
print(json.dumps({"card": "Card", "random_weights": sys.argv[-1] != "real", **speed}, indent=2))
"""
BASELINE = """
import json, os, pathlib, sys, time
model, _, ready = sys.argv[-3:]
pathlib.Path(ready + ".started").touch()
while len(list(pathlib.Path(ready).parent.glob("*.started"))) < 2:  # Only if they compile side by side.
    time.sleep(0.01)
if model == "crashes":
    raise RuntimeError("out of memory")
time.sleep(60 * (model == "slow"))
pathlib.Path(ready).touch()
input()
time.sleep(60 * (model == "hangs"))
card = pathlib.Path(ready).with_name("card")
card.mkdir()  # Fails if another is being timed.
time.sleep(0.1)
card.rmdir()
print("noise")
print(json.dumps({"card": "Card", "torch": "2", "us_per_token": 1000.0}))
"""


@pytest.mark.parametrize(
    ("family", "sizes", "context"), [("llama", SCALED, 256), ("qwen3", {"head_dim": 16}, 256), ("llama", {}, 1100)]
)
def test_the_baseline_computes_the_model(tmp_path, family, sizes, context):
    folder = save_checkpoint(tmp_path, family, **ODD, **sizes)
    ids, model = random_ids(folder, decoder.CHUNK + 5), open_model(folder, None, weights=True)
    expected, _ = transformers_logits(folder, ids)
    net = decoder.Decoder(model, context, torch.float32, "cpu")
    found = torch.cat([net.logits(torch.tensor([token]), torch.tensor([n])) for n, token in enumerate(ids)])
    assert relative_error(np.asarray(found), expected) < 1e-4
    token, at = torch.tensor([ids[7]]), torch.tensor([7])
    net.step(token, at)
    assert (token.item(), at.item()) == (expected[7].argmax(), 8)


def test_the_baseline_refuses_what_it_lacks(tiny):
    with pytest.raises(KogenError, match="has biases and a sliding window"):
        decoder.Decoder(open_model(tiny("qwen2-two-classes"), None, weights=False), 128, torch.float32, "cpu")


def test_the_baseline_refuses_experts_and_quantised_weights():
    with pytest.raises(KogenError, match="has experts"):
        decoder.Decoder(open_model("qwen3-30b-a3b", None, weights=False), 128, torch.float32, "cpu")
    with pytest.raises(KogenError, match="has quantised weights"):
        decoder.Decoder(open_model("qwen3-0.6b", None, weights=False, quantised="fp8"), 128, torch.float32, "cpu")


def test_the_figures_of_quantising_are_those_of_their_definitions():
    found, reference = np.log([[0.5, 0.25, 0.25], [0.1, 0.8, 0.1]]), np.log([[0.25, 0.5, 0.25], [0.1, 0.8, 0.1]])
    figures = quantised.compare(found + 3, reference, [0, 2])
    assert figures["perplexity"] == pytest.approx((0.5 * 0.1) ** -0.5) and figures["top_1_agreement"] == 0.5
    assert figures["mean_kl"] == pytest.approx((0.25 * np.log(0.5) + 0.5 * np.log(2)) / 2)


def test_a_graph_that_does_not_decode_gets_no_time(tiny, monkeypatch):
    monkeypatch.setattr(baseline, "REPEATS", 1)
    net = decoder.Decoder(open_model(tiny("llama"), None, weights=False), 5 + TOKENS, torch.bfloat16, "cpu")
    token, at = torch.tensor([0]), torch.tensor([0])
    assert baseline.us_per_token(lambda: net.step(token, at), net, at, 5) > 0
    with pytest.raises(DeviceError, match="did not decode"):
        baseline.us_per_token(lambda: at.add_(1), net, at, 5)


def test_the_default_rows_are_those_of_the_docs():
    docs = (Path(__file__).parents[2] / "docs" / "figures.md").read_text()
    assert [row for row in DEFAULT_ROWS if f"| `{read_row(row)}`" not in docs] == []


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.setattr(command, "find_card", lambda: "a card")
    monkeypatch.setattr(run, "KOGEN", (sys.executable, "-c", KOGEN))
    monkeypatch.setattr(run, "BASELINE", (sys.executable, "-c", BASELINE))
    return lambda *words: CliRunner().invoke(command.main, list(map(str, words)), catch_exceptions=False)


def test_the_table(benchmarks):
    result = benchmarks("shape@4096", "real")
    assert result.exit_code == 0
    assert result.stdout.startswith("Measured on one Card that reads 5,000 GB/s, with PyTorch 2:\n")
    assert result.stdout.splitlines()[-2:] == [
        "| `shape --position 4096` | 500 | 2,000 | 80.0% | 1,000 | 40.0% | 2.00x |",
        "| `real` (real weights) | 500 | 2,000 | 80.0% | 1,000 | 40.0% | 2.00x |",
    ]
    assert benchmarks("shape", "--no-baseline").stdout.endswith("| `shape` | 500 | 2,000 | 80.0% |\n")


def test_a_failure_costs_one_figure(benchmarks, tmp_path):
    rows = ("crashes", "slow", "hangs", "unknown", "shape")
    result = benchmarks(*rows, "--compile-timeout", 3, "--timeout", 2, "--json", "-o", tmp_path)
    found = json.loads(result.stdout)
    errors = {(row["model"], side): row[side].get("error") for row in found["rows"] for side in ("kogen", "baseline")}
    assert result.exit_code == 1 and {place: error for place, error in errors.items() if error} == {
        ("crashes", "baseline"): "exit status 1: RuntimeError: out of memory",
        ("slow", "baseline"): "not compiled in time; raise --compile-timeout",
        ("hangs", "baseline"): "not done in 2 s; raise --timeout",
        ("unknown", "kogen"): "exit status 1: no such model",
    }
    assert json.loads(without_digest((tmp_path / "results.json").read_text())) == found
    assert re.search(r"`unknown` \| failed \| - \| - \| 1,000 \| - \| - \|", (tmp_path / "results.md").read_text())


def test_results_of_another_origin_are_kept(benchmarks, tmp_path):
    (tmp_path / "results.md").write_text("mine")
    assert "results.md was not written by kogen" in benchmarks("shape", "-o", tmp_path).stderr
    assert (tmp_path / "results.md").read_text() == "mine"


def test_bad_input(benchmarks, monkeypatch):
    assert "a row is MODEL or MODEL@POSITION" in benchmarks("shape@far").stderr
    monkeypatch.setattr(command, "find_card", lambda: None)
    assert "need a GPU" in benchmarks().stderr
