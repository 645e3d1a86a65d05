"""The head filter against the full head: the same tokens for any weights, from far fewer exact logits."""

import contextlib
import json
import re
import shutil

import numpy as np
import pytest
import torch
from checkpoints import edit_tensors, save_checkpoint
from click.testing import CliRunner

import kogen
from benchmarks import head_filter
from kogen.ir.head_filter import HeadFilter
from kogen.runtime.resident import Resident

PROMPT, VOCABULARY, WIDTH = [3, 500], 1235, 72  # The tiles are odd, the last is short, and two blocks share a pair.
KNOBS = {"head_filter": "int8", "blocks": 3, "warps": 4}
PENALTIES = {"repetition_penalty": 1.7, "presence_penalty": -1.5, "frequency_penalty": 0.4}
SERVED = [
    {},
    {"temperature": 0.9},
    {"temperature": 1.5, "top_k": 7, "top_p": 0.8},
    {"temperature": 0.6, "min_p": 0.3},
    {**PENALTIES, "logit_bias": {11: 3.0, 1234: 2.5}, "suppress_tokens": range(20, 700)},
    {**PENALTIES, "temperature": 0.7, "top_k": 20, "min_p": 0.1},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    return save_checkpoint(tmp_path_factory.mktemp("filter"), "llama", **sizes)


@pytest.fixture(scope="module")
def engine(folder, machine):
    with kogen.load(folder, knobs=KNOBS, **machine) as engine:
        yield engine


@contextlib.contextmanager
def full_head():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Resident, "filters", lambda self, sampling: False)
        yield


def compare(engine, tokens=4, **options):
    """Asserts that the filter changes no token and bounds the last step's logits. Returns which are exact."""
    resident = engine._runner.resident
    reply, bounds = engine.generate(PROMPT, tokens, seed=5, **options), resident.last_logits()
    with full_head():
        assert reply == engine.generate(PROMPT, tokens, seed=5, **options)
    logits = resident.last_logits()
    assert (bounds <= logits).all() and bounds[reply.token_ids[-1]] == logits[reply.token_ids[-1]]
    return (bounds == logits) & (logits > -1e38)


def with_head(folder, to, make):
    """A model whose head always gets an input of ones. `make` gets the random head, and returns the one to use."""

    def edit(tensors):
        for name in ("model.embed_tokens.weight", "model.norm.weight"):
            tensors[name].fill_(1.0)
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.0.{name}.weight"].zero_()
        tensors["lm_head.weight"].copy_(make(tensors["lm_head.weight"].float()))

    return edit_tensors(shutil.copytree(folder, to / "edited"), edit)


def rests_along_the_input(head):
    """Cauchy-Schwarz is tight: all of a row's rests have one sign. Row 300 wins, but row 10's estimate does."""
    head = torch.zeros_like(head)
    head[:, 0], head[:, 1:] = 127.0, -1.0
    head[300, 1:] = 0.4921875
    head[10, 1:], head[10, 1:5] = 0.5078125, -0.4921875
    return head


def put(head, row, value):
    head[row, 5] = value
    return head


HEADS = {
    "tight": rests_along_the_input,
    "flat": lambda head: head[:1].expand_as(head),
    "zero": torch.zeros_like,
    "negative": lambda head: -head.abs(),
    "closer than int8": lambda head: torch.cat([torch.ones(len(head), 1), head[:, 1:] * 1e-3], dim=1),
    "ties": lambda head: head[torch.arange(len(head)) % 400],
    "subnormal": lambda head: head * 1e-38,
    "every size": lambda head: head * 10.0 ** torch.linspace(-36, 36, len(head))[:, None],
}


@pytest.mark.parametrize("options", SERVED, ids=lambda options: ",".join(options) or "greedy")
def test_few_rows_survive_and_no_token_changes(engine, options):
    assert options.get("top_k", 1) <= compare(engine, **options).sum() < VOCABULARY / 5


@pytest.mark.parametrize("options", [{"top_p": 0.9}, {"top_p": 0.9, "min_p": 0.1}, {"top_k": 200}], ids=str)
def test_the_full_head_runs_where_no_bound_serves(engine, options):
    assert compare(engine, 2, temperature=1.0, **options).all()


def test_logits_are_the_full_heads(engine):
    with full_head():
        engine.generate(PROMPT, 1)
    expected = engine._runner.resident.last_logits()
    assert np.array_equal(engine.logits(PROMPT)[-1], expected)


@pytest.mark.parametrize(
    "kind", [kind if kind in ("tight", "flat") else pytest.param(kind, marks=pytest.mark.full_on_cpu) for kind in HEADS]
)
def test_any_weights(folder, tmp_path, device, kind):
    with kogen.load(with_head(folder, tmp_path, HEADS[kind]), device=device, knobs=KNOBS) as engine:
        for options in SERVED[:3] if kind in ("tight", "flat") else SERVED:
            compare(engine, 6 if kind == "flat" else 2, **options)


@pytest.mark.parametrize("value", [float("nan"), pytest.param(-float("inf"), marks=pytest.mark.full_on_cpu)])
def test_a_logit_that_is_not_finite_is_reported(folder, tmp_path, device, value):
    edited = with_head(folder, tmp_path, lambda head: put(head, 900, value))
    with kogen.load(edited, device=device, knobs=KNOBS) as engine, pytest.raises(kogen.KogenError, match="finite"):
        engine.generate(PROMPT, 1)


@pytest.mark.full_on_cpu
def test_a_penalty_that_overflows_is_reported(folder, tmp_path, device):
    edited = with_head(folder, tmp_path, lambda head: put(head, PROMPT[1], -1e37))
    with kogen.load(edited, device=device, knobs=KNOBS) as engine, pytest.raises(kogen.KogenError, match="finite"):
        engine.generate(PROMPT, 1, repetition_penalty=100.0)


def test_without_room_for_its_copy_the_full_head_runs(folder, device, monkeypatch, caplog):
    monkeypatch.setattr(HeadFilter, "copy_bytes", lambda self, lanes: 1 << 50)
    with kogen.load(folder, device=device, knobs=KNOBS) as engine:
        assert compare(engine, 1).all()
    assert "without the head filter" in caplog.text


def test_its_copy_leaves_the_memory_into_which_the_cache_is_to_grow(engine, monkeypatch, caplog):
    resident, memory = engine._runner.resident, engine._runner.memory
    needed = resident.head_filter.copy_bytes(resident.schedule.grid.lanes) + memory.pool.unallocated_bytes
    monkeypatch.setattr(memory.device, "free_bytes", lambda: needed - 1)
    resident.open_filter()
    assert "without the head filter" in caplog.text


@pytest.mark.full_on_cpu
def test_a_bound_that_is_a_little_too_narrow_would_be_found(folder, tmp_path, device, plant):
    plant(r"const float radius = ", "const float radius = 0.9f * ")
    edited = with_head(folder, tmp_path, rests_along_the_input)
    with kogen.load(edited, device=device, knobs=KNOBS) as engine, pytest.raises(AssertionError):
        compare(engine, 1)


@pytest.mark.full_on_cpu
def test_blocks_leave_the_filter_while_too_many_survive_and_come_back(folder, tmp_path, machine, plant):
    """Survivors get 1 more than their logit, which shows the path that the last step took."""
    plant(r"kFullHeadSteps = \d+", "kFullHeadSteps = 3")
    plant(r"row, formula\(Element", "row, 1.0f + formula(Element")
    knobs = KNOBS | {"copies_in_flight": 3}  # With more, as a whole card would take, a change of path comes later.
    with kogen.load(with_head(folder, tmp_path, torch.zeros_like), knobs=knobs, **machine) as engine:
        paths = ""
        for tokens in range(1, 20):
            engine.generate(PROMPT, tokens)
            paths += f"{engine._runner.resident.last_logits().max():.0f}"
    assert re.match("1{2,4}0001{4,8}0", paths), paths


@pytest.mark.full_on_cpu
@pytest.mark.parametrize(
    ("model", "load"),
    [
        ({"family": "llama", "hidden_size": 2340, "head_dim": 8, "dtype": torch.float16}, {}),
        ({"family": "qwen3", "hidden_size": 1028, "head_dim": 8, "tie_word_embeddings": True}, {"weights": "fp8"}),
        ({"family": "granitemoe", "hidden_size": 64, "num_local_experts": 4, "logits_scaling": 3.0}, {}),
        ({"family": "llama", "hidden_size": 64}, {"tp": 2, "shared_gpu": True}),
    ],
    ids=["fp16 in three stages", "fp8 layers", "experts and a division", "ranks"],
)
def test_other_models(tmp_path, machine, model, load):
    folder = save_checkpoint(tmp_path, **model, num_hidden_layers=1, vocab_size=VOCABULARY)
    with kogen.load(folder, knobs={"head_filter": "int8", "blocks": 3}, **load, **machine) as engine:
        for options in SERVED:
            assert compare(engine, 2, **options).sum() < VOCABULARY / 2


@pytest.mark.full_on_cpu
def test_a_turn_may_take_the_whole_ring(folder, device):
    knobs = KNOBS | {"ring_stages": 3, "copies_in_flight": 1, "taken_together": 3}
    with kogen.load(folder, device=device, knobs=knobs) as deep:
        assert compare(deep, 5).sum() < VOCABULARY / 5


@pytest.mark.full_on_cpu
def test_a_batch_with_drafts_gives_the_same_replies(engine, folder, machine):
    prompts, options = [PROMPT, [7, 8, 7, 8]], {"max_tokens": 6, "temperature": 0.5, "top_k": 9, "seed": 1}
    with kogen.load(folder, knobs=KNOBS, batch=2, speculate="lookup", **machine) as batched:
        assert batched.generate_batch(prompts, **options) == [engine.generate(one, **options) for one in prompts]


@pytest.mark.full
def test_the_benchmark_compares_and_counts(folder, monkeypatch):
    load = kogen.load
    monkeypatch.setattr(kogen, "load", lambda *given, knobs, **more: load(*given, knobs=KNOBS | knobs, **more))
    result = CliRunner().invoke(head_filter.main, [str(folder), "--tokens=3", "--device=sim"], catch_exceptions=False)
    figures = [own for name, own in json.loads(result.stdout).items() if name in head_filter.SETTINGS]
    assert [own["changed_replies"] for own in figures] == [0] * 5
    assert 1 <= figures[0]["survivors"]["most"] < 30 and figures[-1]["survivors"]["mean"] == VOCABULARY
