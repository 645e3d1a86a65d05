"""int4 in the kernel, against transformers on the dequantised weights."""

import json

import numpy as np
import pytest
import torch
from builds import invoke
from checkpoints import accuracy, copy_with, edit_tensors, random_ids, routed_accuracy
from combinations import on_devices, on_machines
from engines import sharded
from int4_checkpoints import INT4_CASES, dequantised, gptq_v2, random_matrix
from quantised_checkpoints import save_tensors
from torch.nn import functional

import kogen
import kogen.dsl as kg
from kogen.models.shapes import SHAPES

SIZE = 256
COLUMNS = list(range(0, SIZE, 17))  # Each place in a lane's words, in every fragment.
# These differ from another case only in how the host reads the checkpoint.
REPACKED = ("gptq-symmetric", "gptq-v2-256", "w4a16", "w4a16-channels", "w4a16-act-order")


def encodings(engine):
    return {packed.first.encoding.name for packed in engine._runner.resident.schedule.packed if packed.first.encoding}


def expected_encodings(case):
    size = INT4_CASES[case][2]
    return {f"int4_g{size}" if size in (32, 64) else "int4"}


@on_machines(
    ["case", "tp"],
    [(case, 1) for case in INT4_CASES if case not in REPACKED],
    by_turns=[(case, 1) for case in REPACKED]
    + [(case, 2) for case in ("awq", "gptq-32", "w4a16-channels", "gptq-act-order")],
    quick=[("h200", "awq", 1), ("mi300x", "gptq-act-order", 1)],
)
def test_a_published_layout_matches_transformers(int4, machine, case, tp):
    folder, twin = int4(case)
    with kogen.load(folder, **sharded(machine, tp)) as engine:
        result = routed_accuracy(engine, twin, random_ids(twin, 6))
        assert encodings(engine) == expected_encodings(case)
    assert result.passed, result


@on_machines([], [()])
def test_a_zero_point_out_of_place_fails_the_rule(int4, machine, tmp_path):
    def roll(tensors):
        name = "model.layers.0.mlp.down_proj.qzeros"
        tensors[name] = tensors[name].roll(1, 0)

    folder, twin = int4("gptq-32")
    with kogen.load(edit_tensors(copy_with(folder, tmp_path / "m"), roll), **machine) as engine:
        ids = random_ids(twin, 6)
        assert not accuracy(engine.logits(ids), twin, ids).passed


def round_to_int4(tensors):
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            rows, columns = tensor.shape
            groups = functional.pad(tensor, (0, -columns % 128)).reshape(rows, -1, 128)
            low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
            scales = ((high - low) / 15).bfloat16().float()
            zero_points = (-low / scales).round()
            codes = ((groups / scales).round() + zero_points).clamp(0, 15)
            tensor.copy_(((codes - zero_points) * scales).reshape(rows, -1)[:, :columns])


@on_machines(["case", "tp"], [("awq", 1), ("awq", 2), ("w4a16", 1)], quick=[("h200", "awq", 1)])
def test_quantising_at_load_matches_transformers_on_the_rounded_weights(int4, machine, tmp_path, case, tp):
    twin = int4(case)[1]
    rounded, ids = edit_tensors(copy_with(twin, tmp_path / "m"), round_to_int4), random_ids(twin, 6)
    with kogen.load(twin, weights="int4", **sharded(machine, tp)) as engine:
        assert encodings(engine) == {"int4"}
        result = routed_accuracy(engine, rounded, ids)
    assert result.passed, result


@on_machines(["case"], [("awq",), ("w4a16-zero-points-32",), ("several-chunks",), ("gptq-act-order",)])
def test_rows_streams_and_batches_do_not_change_the_bits(int4, machine, case):
    folder, prompts = int4(case)[0], [[3, 4], [5], [6, 7, 8]]
    with kogen.load(folder, **machine) as engine:
        logits, replies = engine.logits(range(9)), [engine.generate(prompt, 3, 1.0, seed=1) for prompt in prompts]
    with kogen.load(folder, knobs={"rows": 8, "stream": "direct", "blocks": 3}, **machine) as engine:
        np.testing.assert_array_equal(engine.logits(range(9)), logits)
    with kogen.load(folder, batch=3, **machine) as engine:
        assert engine.generate_batch(prompts, 3, 1.0, seed=1) == replies


def column_of_head(tokens, w, c):
    x = kg.layers(lambda x, _: kg.linear(x, w.same.weight, SIZE), kg.embedding(tokens, w.table.weight, SIZE, SIZE), 1)
    return kg.linear(x, w.head.weight, SIZE)


@on_machines(["size"], [(32,), (64,), (128,)])
def test_every_code_has_its_value_at_every_zero_point_and_size_of_input(machine, tmp_path, size):
    """The logits for token n are column n of the head, times a power of two."""
    torch.manual_seed(0)
    _, scales, zero_points, groups = random_matrix(SIZE, SIZE, size, False, False, torch.float16)
    matrix = (torch.randint(16, (SIZE, SIZE)), scales * torch.randn(scales.shape).sign().half(), zero_points, groups)
    inputs = 2.0 ** (torch.arange(SIZE) // 4 - 32)
    tensors = {"table.weight": inputs.diag().bfloat16(), "same.weight": torch.eye(SIZE).bfloat16()}
    tensors |= {f"head.{ending}": part.contiguous() for ending, part in gptq_v2(*matrix).items()}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": False, "format": "gptq_v2"}
    with kogen.load(
        save_tensors(tmp_path, tensors, quantization_config=settings), arch=column_of_head, **machine
    ) as own:
        assert len(encodings(own)) == 1
        np.testing.assert_array_equal(own.logits(COLUMNS), (dequantised(*matrix) * inputs).T[COLUMNS])


@on_machines([], [()])
def test_a_weight_that_is_not_finite_is_an_error_when_quantised_at_load(int4, machine, tmp_path):
    def spoil(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"][3, 200] = float("nan")

    folder = edit_tensors(copy_with(int4("w4a16")[1], tmp_path / "m"), spoil)
    with kogen.load(folder, weights="int4", **machine) as engine, pytest.raises(kogen.DeviceError, match="not finite"):
        engine.generate([5], 1)


@on_devices(["case"], by_turns=[("awq-64",), ("gptq-act-order",), ("w4a16",)])
def test_verify_takes_int4_checkpoints_and_weights(int4, device, tmp_path, case):
    folder, twin = int4(case)
    (bare := tmp_path / "config.json").write_bytes((twin / "config.json").read_bytes())
    for model, *weights in ((folder,), (twin, "--weights", "int4"), (bare, "--weights", "int4")):
        assert json.loads(invoke("verify", model, *weights, "--device", device, "--tokens", 4, "--json").stdout)[
            "passed"
        ]


@pytest.mark.full
@pytest.mark.parametrize("target", ["h200", "mi300x"])
@pytest.mark.parametrize(("shape", "batch"), [("llama-3.1-8b", 1), ("llama-3.1-8b", 8), ("qwen3-30b-a3b", 1)])
def test_full_sizes_build_in_int4_without_spills(shape, batch, target):
    built = kogen.build(shape, target, weights="int4", batch=batch)
    assert built.schedule.grid.quantised and (built.resources.spill_bytes, built.resources.stack_bytes) == (0, 0)


@pytest.mark.full
def test_the_mi300x_keeps_up_with_its_memory_in_groups_of_32(tmp_path):
    """A fragment has two groups there, so a place has more sums than a wave has registers for."""
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    (config := tmp_path / "config.json").write_text(json.dumps({**SHAPES["llama-3.1-8b"], "quantization_config": awq}))
    loops = [loop for loop in kogen.build(config, "mi300x").inner_loops if loop.weights == "int4_g32"]
    assert loops and all(loop.cycles <= loop.allowed_cycles for loop in loops)
