"""Sampling on the device, against transformers' own filters."""

import numpy as np
import pytest
import torch
from checkpoints import edit_tensors, save_checkpoint
from noise import gumbel
from transformers.generation import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import kogen

PROMPT = [3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("sampling"), "llama", hidden_size=16, num_hidden_layers=1)


@pytest.fixture(scope="module")
def engine(folder, device):
    with kogen.load(folder, device=device, knobs={"blocks": 3, "warps": 4}) as engine:
        yield engine


def exact(logits, temperature, top_k=None, top_p=1.0):
    scores = TemperatureLogitsWarper(temperature)(None, torch.from_numpy(logits).double())
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    return TopPLogitsWarper(top_p)(None, scores).softmax(-1).numpy()


def chi_square_is_small(counts, probabilities):
    """Under the mean plus five standard deviations."""
    expected = probabilities[probabilities > 0] * counts.sum()
    freedom = len(expected) - 1
    return (((counts[probabilities > 0] - expected) ** 2) / expected).sum() <= freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"temperature": 1.0}, marks=pytest.mark.full_on_cpu),
        pytest.param({"temperature": 0.5, "top_k": 5}, marks=pytest.mark.full_on_cpu),
        pytest.param({"temperature": 0.7, "top_p": 0.4}, marks=pytest.mark.full_on_cpu),
        {"temperature": 0.8, "top_k": 12, "top_p": 0.8},
    ],
    ids=str,
)
def test_frequencies_follow_the_exact_distribution(engine, options):
    logits = engine.logits(PROMPT)
    (probabilities,) = exact(logits, **options)
    draws = [engine.generate(PROMPT, 1, seed=seed, **options).token_ids[0] for seed in range(900)]
    counts = np.bincount(draws, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    assert chi_square_is_small(counts, probabilities)
    assert not chi_square_is_small(counts, probabilities**3 / (probabilities**3).sum())


@pytest.mark.parametrize(("top_k", "top_p"), [(2, 1.0), (30, 1.0), (66, 1.0), (None, 0.05), (None, 0.9), (9, 0.5)])
def test_every_token_of_a_reply_passes_the_filters(engine, top_k, top_p):
    reply = engine.generate(PROMPT, 60, 3.0, top_k=top_k, top_p=top_p, seed=1).token_ids
    probabilities = exact(engine.logits(PROMPT + reply[:-1]), 3.0, top_k, top_p)
    assert (probabilities[np.arange(60), reply] > 0).all()


def test_seeds_differ_and_repeat(engine):
    first, second, again = (engine.generate(PROMPT, 12, 1.0, seed=seed) for seed in (1, 2, 1))
    assert first == again != second
    assert engine.generate(PROMPT, 12, 1.0) != engine.generate(PROMPT, 12, 1.0)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.0, "top_k": 9},
        {"temperature": 2.0, "top_k": 1},
        {"temperature": 1e-40, "top_p": 0.9},
        {"temperature": 5.0, "top_p": 1e-60},
        {"temperature": 5.0, "top_p": 0},
    ],
    ids=str,
)
def test_options_that_mean_greedy(engine, options):
    reply = engine.generate(PROMPT, 10, seed=5, **options).token_ids
    assert reply == engine.logits(PROMPT + reply[:-1]).argmax(axis=1).tolist()


def test_a_reply_does_not_depend_on_the_grid(engine, folder, device):
    options = {"max_tokens": 20, "temperature": 1.5, "top_k": 20, "top_p": 0.8, "seed": 9}
    with kogen.load(
        folder, device=device, knobs={"blocks": 35, "warps": 4}, simulation=kogen.Simulation(seed=3)
    ) as batched:
        assert batched.generate(PROMPT, **options) == engine.generate(PROMPT, **options)


def test_ties_and_padding(tmp_path, device):
    """All 67 logits are equal and negative, so the zeros that pad the last tile would win if they could."""

    def equal_negative_logits(tensors):
        tensors["model.embed_tokens.weight"].fill_(100.0)
        tensors["model.norm.weight"].fill_(1.0)
        tensors["lm_head.weight"].fill_(-1.0)

    folder = edit_tensors(save_checkpoint(tmp_path, "llama", hidden_size=16), equal_negative_logits)
    with kogen.load(folder, device=device) as engine:
        assert engine.logits(PROMPT).max() < 0
        assert engine.generate(PROMPT, 3).token_ids == [0, 0, 0]
        drawn = engine.generate(PROMPT, 40, 1.0, top_k=2, seed=0).token_ids
    assert len(set(drawn)) > 10 and max(drawn) < 67  # As in transformers, top-k keeps ties.


@pytest.fixture(scope="module")
def large_vocabulary(tmp_path_factory, device):
    """Its vocabulary is several times the shortlist, which has a token for each thread."""
    folder = save_checkpoint(
        tmp_path_factory.mktemp("vocabulary"), "llama", hidden_size=16, num_hidden_layers=1, vocab_size=1500
    )
    with kogen.load(folder, device=device, knobs={"blocks": 5}, simulation=kogen.Simulation(seed=2)) as engine:
        yield engine


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 0.95), (50, 0.3), (3, 1.0), (255, 0.9), (257, 0.9), (700, 0.6)])
def test_each_token_is_the_best_noisy_one_that_transformers_filters_allow(large_vocabulary, top_k, top_p):
    """Whether a shortlist or more rounds found it."""
    reply = large_vocabulary.generate(PROMPT, 24, 2.0, top_k=top_k, top_p=top_p, seed=7).token_ids
    logits = large_vocabulary.logits(PROMPT + reply[:-1])
    scores = np.where(exact(logits, 2.0, top_k, top_p) > 0, logits + 2.0 * gumbel(7, range(1, 25), 1500), -np.inf)
    assert reply == scores.argmax(axis=1).tolist()
