"""MLA, compressed KV, the indexer and hyper-connections, against transformers."""

import numpy as np
import pytest
from checkpoints import DEEPSEEK_CASES, copy_with, edit_tensors, random_ids, routed_accuracy, save_checkpoint
from combinations import on_machines
from engines import sharded, tireless

import kogen
from kogen.bench.accuracy import judge, transformers_reference
from kogen.bench.trace import trace
from kogen.bench.verify import verify

V2, V3, V4 = DEEPSEEK_CASES
SAMPLED = {"temperature": 1.0, "seed": 4}


@on_machines(
    ["case", "tp"],
    quick=[("h200", V2, 1), ("mi300x", V3, 2), ("h200", V4, 2)],
)
def test_matches_transformers_across_windows_groups_and_the_first_choice(tiny, machine, case, tp):
    """test_prefill_latent.py verifies these kernels with each vendor and number of ranks, and at published widths."""
    folder = tiny(case)
    ids = random_ids(folder, 21)
    with kogen.load(folder, **(sharded(machine, tp) if tp > 1 else machine)) as engine:
        result = routed_accuracy(engine, folder, ids)
    assert result.passed, result


@on_machines(
    ["case", "knobs"],
    [
        (V2, {"rows": 8, "attention_splits": 2}),  # More spans than splits.
        (V3, {"rows": 3, "warps": 4}),
        (V3, {"rows": 8, "blocks": 1}),  # One block has every unit.
        (V4, {"rows": 5}),
    ],
)
def test_matches_transformers_over_several_spans(tiny, machine, tmp_path, case, knobs):
    folder = copy_with(tiny(case), tmp_path / case, sliding_window=60, index_topk=20) if case == V4 else tiny(case)
    ids = random_ids(folder, 200)
    with kogen.load(folder, knobs=knobs, **machine) as engine:
        result = routed_accuracy(engine, folder, ids)
    assert result.passed, result


@on_machines(
    ["case", "mistake"],
    [
        (V2, {"rope_parameters": DEEPSEEK_CASES[V2]["rope_parameters"] | {"mscale": 2.0, "mscale_all_dim": 2.0}}),
        (V3, {"rope_interleave": False}),
        (V4, {"sliding_window": 6}),
        (V4, {"hc_sinkhorn_iters": 1}),
        (V4, {"swiglu_limit": 7.0}),
    ],
    machines=["h200"],
)
def test_a_wrong_setting_would_show(tiny, machine, tmp_path, case, mistake):
    folder = tiny(case)
    ids = random_ids(folder, 21)
    with kogen.load(copy_with(folder, tmp_path / "wrong", **mistake), **machine) as engine:
        traced = trace(engine._model.graph, engine._runner, ids)
    reference = transformers_reference(folder, ids, traced.taken)
    assert not judge(traced.logits, reference.fp32, reference.bf16).passed


@on_machines(["case"], [(V3,), (V4,)])
def test_batches_drafts_and_a_reused_prefix_change_no_reply(tiny, machine, case):
    folder = tiny(case)
    prompt = random_ids(folder, 5) * 4
    with kogen.load(folder, batch=2, speculate="lookup", draft_tokens=2, **machine) as engine:
        assert verify(engine._model, tireless(engine)._runner, 22).passed
        engine._runner.forget()
        alone = engine.generate(prompt, 6, **SAMPLED).token_ids
        engine.generate([*prompt[:10], 1, 2, 3, 4, 5, 6, 7], 2)  # It parts from the prompt amid a group.
        assert engine.generate(prompt, 6, **SAMPLED).token_ids == alone
        assert engine._runner.launches.reused >= 10


@on_machines([], [()], machines=["h200", "gpu"])
def test_blocks_that_take_several_sharers_change_no_bit(machine, tmp_path):
    splits, found = 7, []
    tokens = 32 * (splits + 2)  # The last rows have more spans than splits.
    small = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 1}
    folder = save_checkpoint(tmp_path, **DEEPSEEK_CASES[V3] | small | {"max_position_embeddings": tokens})
    for rows in (1, 4):
        with kogen.load(folder, knobs={"rows": rows, "attention_splits": splits}, **machine) as engine:
            traced = trace(engine._model.graph, engine._runner, random_ids(folder, tokens))
        found += (one.values for one in traced.values if one.task == "attention")
    assert np.isfinite(found[0]).all() and np.array_equal(*found)


@on_machines(["tensor"], [("attn.indexer.weights_proj.weight",), ("attn.compressor.wgate.weight",), ("hc_ffn_fn",)])
def test_a_score_that_is_not_a_number_is_an_error(tiny, machine, tmp_path, tensor):
    def spoil(tensors):
        tensors[f"model.layers.1.{tensor}"][-1] = float("nan")

    folder = edit_tensors(copy_with(tiny(V4), tmp_path / tiny(V4).name), spoil)
    with kogen.load(folder, **machine) as engine, pytest.raises(kogen.KogenError, match="not finite"):
        engine.generate(random_ids(folder, 18), 2)


@on_machines([], [()], machines=["mi300x"])
def test_without_the_release_a_block_misses_the_entries_of_others(tiny, machine, plant):
    folder = tiny(V3)
    ids, knobs = random_ids(folder, 24), {"rows": 8}
    with kogen.load(folder, knobs=knobs, **machine) as engine:
        sound = engine.logits(ids)
    plant(r"if \(b.warp == 0\) fence_release\(\);", "")
    with kogen.load(folder, knobs=knobs, **machine) as engine:
        try:
            assert not np.array_equal(engine.logits(ids), sound)
        except kogen.KogenError as error:
            assert "not finite" in str(error)
