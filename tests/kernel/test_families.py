"""The kernels of the families in family_cases.py against transformers, under the accuracy rule."""

import numpy as np
from checkpoints import copy_with, random_ids
from combinations import on_machines, with_ranks
from engines import sharded, tireless
from family_cases import FAMILY_CASES, PORTS, save_family

import kogen
from kogen.bench.accuracy import judge, transformers_reference
from kogen.bench.trace import trace
from kogen.bench.verify import verify

DENSE = ("llama", "mistral-window", "qwen2-14-over-2", "qwen3-two-classes")
ROUTED = ("mixtral", "qwen3-moe", "granitemoe", "gpt-oss")


def load(folder, case, machine, tp=1, context=64, **options):
    return kogen.load(
        folder, arch=PORTS.get(case), context=context, **(sharded(machine, tp) if tp > 1 else machine), **options
    )


def assert_verified(engine, count):
    """The logits and each task's values, from the decode kernel alone and after any prefill."""
    verdict = verify(engine._model, engine._runner, count)
    assert verdict.reference == "transformers" and verdict.passed, verdict
    return verdict


@on_machines(
    ["case", "tp"],
    by_turns=with_ranks(FAMILY_CASES),
    also=[("gpu", case, 1) for case in FAMILY_CASES],
    quick=[("h200", "gemma4-moe", 1), ("h200", "gpt-neox", 1), ("h200", "qwen3.5", 1)],
)
def test_matches_transformers_with_and_without_prefill(tiny, machine, case, tp):
    with load(tiny(case), case, machine, tp, prefill=True) as engine:
        assert assert_verified(engine, 36).prefill


@on_machines(["case", "tp"], by_turns=with_ranks(DENSE + ROUTED))
def test_prefill_of_the_families_that_have_tests_of_their_own(tiny, machine, case, tp):
    with load(tiny(case), case, machine, tp, prefill=True) as engine:
        assert assert_verified(engine, 36).prefill


@on_machines(
    ["case", "changes", "knobs"],
    [
        ("chunked", {"attention_chunk_size": 75}, {"rows": 8, "warps": 4, "attention_splits": 2}),
        ("gemma4-shared", {}, {"warps": 4}),  # Its global layers start in slices.
    ],
    by_turns=[
        ("gemma4-shared", {"sliding_window": 140}, {"rows": 5, "warps": 4}),
        ("gemma4-shared", {"sliding_window": 140}, {"rows": 16, "warps": 4}),
        ("glm5", {"index_topk": 70}, {"rows": 16}),
        ("glm5", {"index_topk": 70}, {"rows": 8}),
    ],
)
def test_matches_transformers_over_several_spans(tiny, machine, tmp_path, case, changes, knobs):
    folder = copy_with(tiny(case), tmp_path / case, **changes)
    with load(folder, case, machine, context=170, knobs=knobs) as engine:
        assert_verified(engine, 170)


@on_machines([], [()])
def test_heads_of_512(machine, tmp_path):
    sizes = {"global_head_dim": 512, "head_dim": 256, "num_attention_heads": 8, "enable_moe_block": False}
    with load(save_family(tmp_path, **FAMILY_CASES["gemma4-moe"] | sizes), None, machine, prefill=True) as engine:
        assert assert_verified(engine, 50).prefill


@on_machines([], [()])
def test_a_mamba_group_of_768(machine, tmp_path):
    sizes = {"hybrid_override_pattern": "M", "mamba_num_heads": 24, "mamba_head_dim": 64, "ssm_state_size": 8}
    folder = save_family(tmp_path, **FAMILY_CASES["nemotron-h"] | sizes | {"n_groups": 2, "num_hidden_layers": 1})
    with load(folder, None, machine, knobs={"rows": 2}) as engine:
        assert_verified(engine, 9)


@on_machines(["case"], [("gemma4-shared",), ("glm5",), ("ministral3",)])
def test_batches_and_drafts_change_no_reply(tiny, machine, case):
    with load(tiny(case), case, machine, batch=2, speculate="lookup", draft_tokens=2) as engine:
        assert assert_verified(tireless(engine), 24).same_replies


@on_machines(
    ["case", "pattern", "fault"],
    [
        ("gpt-neox", r"i % 2 \* \(kHalved / 2\)", "i % 2 * (kHalved / 2 - 1)"),
        ("gemma2", r"return tanhf\(dot", "return (dot"),
        ("ministral3", r"b.positions\(row\)\) / 11", "b.positions(row)) / 12"),
        ("chunked", r"position % kWindow \+ 1", "kWindow"),
        ("gated", r"op::sigmoid\(", "op::sigmoid(-"),
        ("gemma4-shared", r"KvLayers\[\] = \{1, 1\}", "KvLayers[] = {0, 0}"),
        ("glm5", r"Choosers\[\] = \{0, 1, 1\}", "Choosers[] = {0, 0, 0}"),
        ("deepseek-v32", r"near >= Task::kChosen", "false"),
    ],
    machines=["h200"],
)
def test_the_rule_catches_a_planted_fault(tiny, machine, plant, case, pattern, fault):
    folder = tiny(case)
    ids = random_ids(folder, 36)
    plant(pattern, fault)
    with load(folder, case, machine) as engine:
        traced = trace(engine._model.graph, engine._runner, ids)
    reference = transformers_reference(folder, ids, traced.taken)
    assert np.isfinite(traced.logits).all() and not judge(traced.logits, reference.fp32, reference.bf16).passed
