"""Mixtures of experts. The references follow the kernel's choices, which must be their own or near-ties."""

import ctypes
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch
from caches import assert_same_cache
from checkpoints import EXPERT_CASES, accuracy, copy_with, edit_tensors, random_ids, routed_accuracy
from combinations import SIMULATED, on_machines, with_ranks
from engines import choices, sharded
from quantised_checkpoints import save_tensors

import kogen
import kogen.dsl as kg
from kogen.bench.accuracy import ALLOWED_RATIO, judge, transformers_reference
from kogen.bench.trace import trace
from kogen.bench.verify import verify
from kogen.ir.meaning import Interpreter
from kogen.runtime.batch import DraftMode
from kogen.runtime.packing import placements

MODEL, EXPERTS, CHOSEN, LAYERS = "mixtral", 5, 2, 2
ROUTER = "model.layers.{}.block_sparse_moe.gate.weight"
ON_H200 = [("h200",)]
SAMPLED = {"temperature": 1.0, "seed": 4}


@pytest.fixture
def edited(tiny, tmp_path):
    """A changed copy of the model. It keeps the name, so its kernel is compiled once."""
    return lambda edit: edit_tensors(copy_with(tiny(MODEL), tmp_path / tiny(MODEL).name), edit)


@on_machines(
    ["case", "tp"],
    by_turns=[*with_ranks(EXPERT_CASES), ("gpt-oss", 4), ("qwen3-moe", 8)],
    quick=[("h200", "mixtral", 1), ("mi300x", "qwen3-moe", 1), ("h200", "granitemoe", 2)],
)
def test_matches_transformers_across_the_windows_edge(tiny, machine, case, tp):
    folder = tiny(case)
    ids = random_ids(folder, 12)
    with kogen.load(folder, **(sharded(machine, tp) if tp > 1 else machine)) as engine:
        result = routed_accuracy(engine, folder, ids)
        reply = engine.generate(ids[:3], 3).token_ids
        assert reply == engine.logits(ids[:3] + reply[:-1])[2:].argmax(axis=1).tolist()
    assert result.passed, result


@on_machines(
    ["case", "mistake"],
    [
        ("gpt-oss", {"sliding_window": 6}),
        ("gpt-oss", {"swiglu_limit": 7.0}),
        ("qwen3-moe", {"norm_topk_prob": True}),
        ("granitemoe", {"residual_multiplier": 0.55}),
    ],
    machines=["h200"],
)
def test_following_the_choices_hides_no_mistake(tiny, machine, tmp_path, case, mistake):
    folder = tiny(case)
    ids = random_ids(folder, 12)
    with kogen.load(copy_with(folder, tmp_path / "wrong", **mistake), **machine) as engine:
        traced = trace(engine._model.graph, engine._runner, ids)
    reference = transformers_reference(folder, ids, traced.taken)
    assert not judge(traced.logits, reference.fp32, reference.bf16).passed


@on_machines([], [()], ON_H200)
def test_near_ties_are_followed_and_the_tolerance_stays(edited, machine):
    def nearly_tie(tensors):
        """In bf16 these rows are equal, so the kernel takes the first."""
        for name in map(ROUTER.format, range(LAYERS)):
            tensors[name] = tensors[name].float()
            tensors[name][1] = tensors[name][0] * (1 + 2**-12)

    folder = edited(nearly_tie)
    ids = random_ids(folder, 12)
    with kogen.load(folder, **machine) as engine:
        verdict, followed = verify(engine._model, engine._runner, len(ids)), routed_accuracy(engine, folder, ids)
        assert accuracy(engine.logits(ids), folder, ids).error > 3 * ALLOWED_RATIO * followed.bf16_error
    assert followed.passed and verdict.passed and verdict.choices.near_ties > 0


@on_machines([], [()], ON_H200)
def test_a_wrong_choice_is_caught_although_the_logits_follow_from_it(tiny, machine, plant):
    plant(r"keys.at\[i\] = inside\(i\) \? key_of\(", r"\g<0>(b.position == 3 ? -1 : 1) * ")
    with kogen.load(tiny(MODEL), **machine) as engine:
        verdict = verify(engine._model, engine._runner, 6)
    assert verdict.accuracy.passed and not verdict.passed
    assert verdict.choices.unexplained == LAYERS
    assert verdict.first_difference.operator == "the choice of route"


@on_machines(
    ["rows", "score"],
    [([3], "nan"), (slice(None), "nan"), ([3], "inf")],
    quick=[("h200", [3], "nan")],
)
def test_a_score_that_is_not_a_number_is_an_error_and_chooses_experts_that_exist(edited, machine, rows, score):
    def spoil(tensors):
        tensors[ROUTER.format(0)][rows] = float(score)

    with kogen.load(edited(spoil), **machine) as engine:
        with pytest.raises(kogen.DeviceError, match="logits at position 1 are not finite"):
            engine.generate([1, 2], 4)
        taken = choices(engine, [1, 2, 3])
    assert taken.min() >= 0 and taken.max() < EXPERTS and (taken[..., 0] != taken[..., 1]).all()


@on_machines([], [()], ON_H200)
def test_experts_that_are_not_chosen_do_not_touch_the_result(tiny, edited, machine):
    with kogen.load(tiny(MODEL), **machine) as engine:
        logits, taken = engine.logits([7, 8]), choices(engine, [7, 8])

    def poison(tensors):
        for layer in range(LAYERS):
            for expert in set(range(EXPERTS)) - set(taken[layer].flat):
                for matrix in ("w1", "w2", "w3"):
                    tensors[f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{matrix}.weight"].fill_(np.nan)

    with kogen.load(edited(poison), **machine) as engine:
        np.testing.assert_array_equal(engine.logits([7, 8]), logits)
        with pytest.raises(kogen.DeviceError, match="not finite"):
            engine.logits(range(9))


MOST_READS = 1 << 14
READS = rf"""extern "C" {{ unsigned long long reads[{MOST_READS}][2], read_count; }}
inline void note_read(const void* from, int bytes) {{
  if (bytes > 0 && read_count < {MOST_READS})
    reads[read_count][0] = (unsigned long long)from, reads[read_count++][1] = bytes;
}}
\g<0>"""
NOTES = {
    "copy": "note_read(from, bytes);",
    "load": "if (!lane) note_read(from, 16 * (count < kCount * kLanes ? count : kCount * kLanes));",
}


def times_read(engine, launcher):
    """For each layer and expert, how often the simulated kernel has read its bytes since the last call."""
    library, weights = launcher._kernels[0].library, engine._runner.memory.ranks[0].weights.address
    count = ctypes.c_uint64.in_dll(library, "read_count")
    starts, sizes = np.array((ctypes.c_int64 * 2 * MOST_READS).in_dll(library, "reads"))[: count.value].T
    starts, count.value = starts - weights, 0
    assert (
        0 < len(starts) < MOST_READS and starts.min() >= 0 and (starts + sizes).max() <= launcher.schedule.weight_bytes
    )
    read, held = Counter(), Counter()
    for placed in placements(launcher.schedule):
        if (first := placed.weights[0]).experts:
            expert = int(first.names[0].split(".")[2]), first.expert
            read[expert] += sizes[(starts >= placed.offset) & (starts < placed.offset + placed.size)].sum()
            held[expert] += placed.size
    return {expert: size / held[expert] for expert, size in read.items() if size}


@on_machines([], [()], ON_H200, SIMULATED)
def test_a_pass_reads_each_chosen_expert_once_and_no_other(edited, machine, plant):
    plant("#define DEVICE inline", READS)
    plant(r"DEVICE void (copy|load)_weights\(.*?\) \{", lambda found: found[0] + NOTES[found[1]])
    folder, prompts = edited(lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(np.nan)), [[3], [4], [5]]
    with kogen.load(folder, batch=3, **machine) as engine:
        kernels, wanted = engine._runner.launches.kernels, []
        for prompt in (*prompts, [9]):
            taken = choices(engine, prompt)
            wanted.append({(layer, expert): 1 for layer in range(LAYERS) for expert in taken[layer, 0]})
            assert times_read(engine, engine._runner.resident) == wanted[-1] and len(wanted[-1]) == LAYERS * CHOSEN
        engine.generate_batch(prompts, 1)
        together = wanted[0] | wanted[1] | wanted[2]
        assert times_read(engine, kernels.batch) == together and LAYERS * CHOSEN < len(together) < LAYERS * EXPERTS


@on_machines(
    ["case", "tp"],
    [("qwen3-moe", 1), ("mixtral-several-stages", 1)],
    by_turns=[("gpt-oss", 1), ("gpt-oss", 2), ("granitemoe", 1), ("mixtral", 1)],
)
def test_batches_and_lookup_give_the_tokens_of_a_request_alone(tiny, machine, case, tp):
    folder, where = tiny(case), sharded(machine, tp) if tp > 1 else machine
    prompts = [random_ids(folder, length, length) for length in (3, 1, 6)]
    with kogen.load(folder, **where) as alone, kogen.load(folder, batch=3, speculate="lookup", **where) as engine:
        replies = engine.generate_batch(prompts, 3, **SAMPLED)
        assert replies == [alone.generate(prompt, 3, **SAMPLED) for prompt in prompts]
        assert_same_cache(engine, alone, prompts[-1] + replies[-1].token_ids[:-1])
        prompt = [1, 2, 3, 4, 5, 1, 2, 3]
        engine.generate(prompt, 1)  # A step that still reads the prompt has no rows for drafts.
        engine._runner.launches.drafting.mode = DraftMode.FIXED
        reply = engine.generate(prompt, 4)
        assert reply == alone.generate(prompt, 4) and reply.drafted > 0


@on_machines([], [()])
def test_a_request_whose_scores_are_nan_leaves_its_neighbours_alone(tiny, edited, machine):
    with kogen.load(tiny(MODEL), **machine) as alone:
        sound = alone.generate([2], 6, **SAMPLED).token_ids
    poisoned = next(token for token in range(5, 99) if token not in sound)
    folder = edited(lambda tensors: tensors["model.embed_tokens.weight"][poisoned].fill_(np.nan))
    with kogen.load(folder, batch=3, **machine) as engine:
        stream = engine.stream([2], 6, **SAMPLED)
        tokens = next(stream).token_ids
        with pytest.raises(kogen.DeviceError, match="request 1: the logits at position 1 are not finite"):
            engine.generate_batch([[2], [poisoned, 4]], 6, **SAMPLED)
        assert [*tokens, *(token for piece in stream for token in piece.token_ids)] == sound


@on_machines([], [()])
def test_a_draft_model_may_have_experts_too(tiny, machine):
    with kogen.load(tiny(MODEL), **machine) as alone, kogen.load(tiny(MODEL), draft=tiny(MODEL), **machine) as engine:
        reply = engine.generate([5, 9], 12, **SAMPLED)
        assert reply == alone.generate([5, 9], 12, **SAMPLED) and reply.accepted > 0


@on_machines(
    ["knobs"],
    [
        ({"rows": 8},),
        ({"rows": 16, "blocks": 2, "ring_stages": 3},),
        ({"ring_stages": 1},),
        ({"taken_together": 3, "blocks": 2},),
        ({"rows": 3, "blocks": 1},),
        ({"blocks": 12},),
        ({"blocks": 3, "ring_stages": 2, "copies_in_flight": 1},),
        ({"stream": "direct", "exchange": "counter"},),
    ],
)
def test_the_work_split_does_not_change_the_bits(tiny, machine, knobs):
    folder = tiny("gpt-oss")
    ids = random_ids(folder, 9)
    with kogen.load(folder, **machine) as plain, kogen.load(folder, knobs=knobs, **machine) as engine:
        np.testing.assert_array_equal(engine.logits(ids), plain.logits(ids))


@on_machines(
    ["case", "knobs"],
    [("qwen3-moe", {"head_filter": "int8"}), ("deepseek-v2", {"ring_stages": 5}), ("gpt-oss", {"stream": "direct"})],
    quick=[("h200", "qwen3-moe", {"head_filter": "int8"})],
    machines=["h200", "gpu"],
)
def test_early_stages_and_a_pace_change_no_bit(tiny, machine, case, knobs):
    """The first two have layers without experts, after which the next layer takes its first stages itself."""
    folder, knobs = tiny(case), {"early_stages": 2, "held_stages": 3, "blocks": 3, "copies_in_flight": 3, **knobs}
    ids = random_ids(folder, 9)
    with kogen.load(folder, **machine) as plain, kogen.load(folder, knobs=knobs, **machine) as engine:
        stream = engine._runner.resident.schedule.stream
        assert stream.early_stages == 2 and bool(stream.most_copies) == (stream.strategy == "bulk")
        np.testing.assert_array_equal(engine.logits(ids), plain.logits(ids))
        assert engine.generate(ids, 5) == plain.generate(ids, 5)


@on_machines(["case"], [("gpt-oss",), ("qwen3-moe",)], quick=[])
def test_warps_that_divide_an_experts_columns_match_transformers_with_any_rows(tiny, machine, case):
    folder, logits = tiny(case), []
    ids = random_ids(folder, 9)
    for rows in (1, 3, 9):
        with kogen.load(folder, knobs={"mixture": "columns", "rows": rows}, **machine) as engine:
            tasks = str(engine._runner.resident.schedule).split("\n  task ")
            assert {"teams count" in task for task in tasks if "template=mixture" in task} == {False}
            assert rows > 1 or routed_accuracy(engine, folder, ids).passed
            logits.append(engine.logits(ids))
        np.testing.assert_array_equal(logits[-1], logits[0])


WIDTH, INNER, TOKENS, MANY, LISTED = 96, 24, 16, 96, 3


def grouped_then_hashed(tokens, w, c):
    """The first layer's scores are the token's embedding. Both layers have a shared expert."""

    def block(x, index):
        layer = w.layers[index]

        def mlp(own):
            return kg.linear(kg.silu(kg.linear(x, own.gate, INNER)) * kg.linear(x, own.up, INNER), own.down, WIDTH)

        scores = kg.linear(x, layer.router, MANY)
        if index:
            chosen = kg.hashed(tokens, layer.table, TOKENS, LISTED, MANY)
        else:
            chosen = kg.top_k(kg.where(kg.top_groups(scores, 8, 3, best=2), scores, -1e30), 5)
        shares = kg.sigmoid(scores) / kg.row_sum(kg.sigmoid(scores) * chosen)
        return x + mlp(layer.shared) + kg.experts(lambda e: mlp(layer.experts[e]), chosen, shares)

    return kg.linear(kg.layers(block, kg.embedding(tokens, w.embed, TOKENS, WIDTH), 2), w.head, TOKENS)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    random = np.random.default_rng(0)

    def matrix(*shape):
        return torch.from_numpy(random.normal(size=shape) / shape[-1] ** 0.5).bfloat16()

    embed = random.integers(-9, 9, (TOKENS, WIDTH)) / 8  # Full of exact ties.
    embed[0], embed[1], embed[2] = 0, -0.25 - abs(embed[1]), np.linspace(-1, 1, WIDTH).round(1)
    table = np.stack([random.permutation(MANY)[:LISTED] for _ in range(TOKENS)])
    table[0], table[1], table[2] = (MANY - 1, 0, 40), (7, 50, 7), (0, 0, 0)
    tensors = {"embed": torch.from_numpy(embed).bfloat16(), "head": matrix(TOKENS, WIDTH)}
    tensors |= {"layers.0.router": torch.eye(MANY), "layers.1.router": matrix(MANY, WIDTH)}
    for layer in range(2):
        for name, shape in {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}.items():
            tensors[f"layers.{layer}.shared.{name}"] = matrix(*shape)
            tensors |= {f"layers.{layer}.experts.{n}.{name}": matrix(*shape) for n in range(MANY)}
    tensors["layers.1.table"] = torch.from_numpy(table)
    return save_tensors(tmp_path_factory.mktemp("grouped"), tensors), table


@on_machines(["rows", "tp"], [(1, 1), (8, 1), (1, 2)], quick=[("h200", 1, 1), ("mi300x", 8, 1)])
def test_groups_and_hashes_choose_as_the_interpreter_does(grouped, machine, rows, tp):
    (folder, table), ids = grouped, list(range(TOKENS))
    where = {**sharded(machine, tp), "knobs": {"rows": rows, "blocks": 3}}
    with kogen.load(folder, arch=grouped_then_hashed, **where) as engine:
        model, traced = engine._model, trace(engine._model.graph, engine._runner, ids)
    exact, rounded = (Interpreter(ids, model.files.read, storage) for storage in (np.float32, ml_dtypes.bfloat16))
    scored, hashed = (one.numbers for one in traced.values if one.node.op.routes)
    embedded = {model.graph.layers[0].residual: exact.evaluate(model.graph.prologue.result, {})}
    for rank in range(tp):
        np.testing.assert_array_equal(scored[rank], exact.evaluate(model.graph.routes[0], embedded)[0, :, :5])
        assert all(set(listed) <= set(taken) for listed, taken in zip(table, hashed[rank], strict=True))
    result = judge(traced.logits, exact.logits(model.graph), rounded.logits(model.graph))
    assert result.passed and result.bf16_error < 0.02, result


def test_a_table_that_lists_an_absent_expert_is_refused(grouped, tmp_path):
    folder = edit_tensors(copy_with(grouped[0], tmp_path / "m"), lambda found: found["layers.1.table"][5].fill_(MANY))
    with pytest.raises(kogen.CheckpointError, match=r"layers\.1\.table has numbers from 0 to 96, but there are 96 exp"):
        kogen.load(folder, device="sim", arch=grouped_then_hashed)
