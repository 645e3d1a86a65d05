"""FP8, MXFP4 and NVFP4 in the kernel, against transformers on the dequantised weights."""

import json

import numpy as np
import pytest
import torch
from builds import invoke
from checkpoints import accuracy, copy_with, edit_tensors, random_ids, routed_accuracy
from combinations import MACHINES, NEWER, on_machines, with_ranks
from engines import sharded
from quantised_checkpoints import QUANTISED_CASES, QUANTISED_DEEPSEEK_CASES, mxfp4, nvfp4_values, save_tensors
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import kogen
import kogen.dsl as kg
from kogen.encodings.mxfp4 import LARGEST_SCALE

SIZE = 256
COLUMNS = list(range(0, SIZE, 17))  # Each place in a lane's words, in every fragment.
NAN_BYTES = (0x7F, 0xFF)
BOTH_VENDORS = [("h200",), ("mi300x",)]
ENCODINGS = {
    "mixed-precision": {"fp8", "nvfp4"},
    "fp8-blocks": {"fp8_blocks"},
    "fp8-with-fp4-experts": {"fp8_blocks", "mxfp4"},
}


def encodings(engine):
    return {packed.first.encoding.name for packed in engine._runner.resident.schedule.packed if packed.first.encoding}


@on_machines(
    ["case", "tp"],
    by_turns=with_ranks(QUANTISED_CASES),
    quick=[("h200", "fp8-blocks", 1), ("mi300x", "mxfp4", 2)],
)
def test_a_published_layout_matches_transformers(tiny_quantised, machine, case, tp):
    folder, twin = tiny_quantised(case)
    with kogen.load(folder, **sharded(machine, tp)) as engine:
        result = routed_accuracy(engine, twin, random_ids(twin, 8))
        assert encodings(engine) == ENCODINGS.get(case, {case.partition("-")[0].replace("fbgemm", "fp8")})
    assert result.passed, result


@on_machines(["case", "tp"], by_turns=with_ranks(QUANTISED_DEEPSEEK_CASES))
def test_deepseek_as_published_matches_transformers(tiny_quantised, machine, case, tp):
    folder, twin = tiny_quantised(case)
    with kogen.load(folder, **sharded(machine, tp)) as engine:
        result = routed_accuracy(engine, twin, random_ids(twin, 18))
        assert encodings(engine) == {"fp8_blocks", *["mxfp4"] * ("fp4" in case)}
    assert result.passed, result


@on_machines([], [()])
def test_a_scale_out_of_place_fails_the_rule(tiny_quantised, machine, tmp_path):
    def swap(tensors):
        name = "model.layers.1.self_attn.o_proj.weight_scale_inv"
        tensors[name] = tensors[name].T.contiguous()

    folder, twin = tiny_quantised("fp8-blocks")
    with kogen.load(edit_tensors(copy_with(folder, tmp_path / "m"), swap), **sharded(machine, 1)) as engine:
        ids = random_ids(twin, 8)
        assert not accuracy(engine.logits(ids), twin, ids).passed


@on_machines(["case", "tp"], by_turns=[("fp8-channels", 1), ("fp8-channels", 2), ("fp8-blocks", 2), ("mxfp4", 1)])
def test_quantising_at_load_matches_transformers_on_the_rounded_weights(tiny_quantised, machine, tmp_path, case, tp):
    def round_to_fp8(tensors):
        for name, tensor in tensors.items():
            if ".layers." in name and tensor.ndim > 1 and not name.endswith((".gate.weight", "router.weight", "_bias")):
                scale = tensor.abs().amax(1, keepdim=True) / 448  # Of the inputs, also in stacked, transposed experts.
                tensor.copy_((tensor / scale).to(torch.float8_e4m3fn).float() * scale)

    unquantised = tiny_quantised(case)[1]
    rounded, ids = edit_tensors(copy_with(unquantised, tmp_path / "m"), round_to_fp8), random_ids(unquantised, 8)
    with kogen.load(unquantised, weights="fp8", **sharded(machine, tp)) as engine:
        assert encodings(engine) == {"fp8"}
        result = routed_accuracy(engine, rounded, ids)
    assert result.passed, result


@on_machines(["case"], [(case,) for case in QUANTISED_CASES if "several-stages" in case or "experts" in case])
def test_rows_streams_and_batches_do_not_change_the_bits(tiny_quantised, machine, case):
    folder, prompts = tiny_quantised(case)[0], [[3, 4], [5], [6, 7, 8]]
    with kogen.load(folder, **machine) as engine:
        logits, replies = engine.logits(range(9)), [engine.generate(prompt, 3, 1.0, seed=1) for prompt in prompts]
    with kogen.load(folder, knobs={"rows": 8, "stream": "direct", "blocks": 3}, **machine) as engine:
        np.testing.assert_array_equal(engine.logits(range(9)), logits)
    with kogen.load(folder, batch=3, **machine) as engine:
        assert engine.generate_batch(prompts, 3, 1.0, seed=1) == replies


def column_of_head(tokens, w, c):
    x = kg.layers(lambda x, _: kg.linear(x, w.same.weight, SIZE), kg.embedding(tokens, w.table.weight, SIZE, SIZE), 1)
    return kg.linear(x, w.head.weight, SIZE)


def load_head(folder, machine, codes, scales, block=(1, 128)):
    """A model whose logits for token n are column n of this matrix."""
    tensors = {f"{name}.weight": torch.eye(SIZE, dtype=torch.bfloat16) for name in ("table", "same")}
    tensors |= {"head.weight": codes, "head.scale": scales}
    save_tensors(folder, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return kogen.load(folder, arch=column_of_head, **machine)


def every_byte():
    """In each column, but for those that are NaN."""
    codes = ((torch.arange(SIZE)[:, None] + torch.arange(SIZE)) % 256).to(torch.uint8)
    codes[torch.isin(codes, torch.tensor(NAN_BYTES))] = 0
    return codes, 0.5 + torch.rand(SIZE, 2, generator=torch.Generator().manual_seed(0))


@on_machines([], [()], BOTH_VENDORS, (*MACHINES, "mi355x"))
def test_every_fp8_byte_has_its_ocp_value(machine, tmp_path):
    """The MI300X's own FP8 is FNUZ, in which each of these would be half as large, and 0x80 NaN."""
    codes, scales = every_byte()
    scales[:, 0] = 1
    with load_head(tmp_path, machine, codes.view(torch.float8_e4m3fn), scales) as engine:
        assert encodings(engine) == {"fp8_blocks"}
        found = engine.logits(COLUMNS)
    expected = codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(128, 1)
    np.testing.assert_array_equal(found, expected.T[COLUMNS])
    assert found[0, [0x01, 0x38, 0x7E, 0x80, 0xFE]].tolist() == [2**-9, 1, 448, 0, -448]


@on_machines(["each"], [("block",), ("row",)], [("h200", "row"), ("mi300x", "block")])
def test_an_fp8_byte_or_scale_that_is_not_finite_is_an_error(machine, tmp_path, each):
    codes, scales = every_byte()
    codes[9, 3], codes[70, 200] = NAN_BYTES
    scales[100, 0], scales[255, 1] = float("nan"), float("inf")
    stored = (scales,) if each == "block" else (scales.prod(1), None)
    with load_head(tmp_path, machine, codes.view(torch.float8_e4m3fn), *stored) as engine:
        assert np.flatnonzero(~np.isfinite(engine._runner.logits([5])[0])).tolist() == [9, 70, 100, 255]
        with pytest.raises(kogen.DeviceError, match="not finite"):
            engine.generate([5], 1)


@on_machines([], [()], machines=MACHINES + NEWER)
def test_every_mxfp4_code_has_its_value_at_every_scale(machine, tmp_path):
    codes, _ = mxfp4(SIZE, SIZE)
    codes[:] = (torch.arange(SIZE)[:, None, None] + 7 * torch.arange(128).reshape(8, 16)) % 256
    exponents = torch.arange(SIZE * 8).reshape(SIZE, 8) % (LARGEST_SCALE - 32) + 33  # Below, they underflow.
    scales = exponents.to(torch.uint8)
    with load_head(tmp_path, machine, codes.flatten(1).view(torch.int8), scales) as engine:
        assert encodings(engine) == {"mxfp4"}
        found = engine.logits(COLUMNS)
    np.testing.assert_array_equal(found, convert_moe_packed_tensors(codes[None], scales[None])[0].float()[COLUMNS])


@on_machines([], [()], quick=[("h200",)], machines=MACHINES + NEWER)
def test_every_nvfp4_code_has_its_value_at_every_scale(machine, tmp_path):
    codes = ((torch.arange(SIZE)[:, None] + 7 * torch.arange(SIZE // 2)) % 256).to(torch.uint8)
    blocks = (torch.arange(SIZE * 16).reshape(SIZE, 16) % 0x7F).to(torch.uint8).view(torch.float8_e4m3fn)
    tensors = {f"{name}.weight": torch.eye(SIZE, dtype=torch.bfloat16) for name in ("table", "same")}
    tensors |= {"head.weight": codes, "head.weight_scale": blocks, "head.weight_scale_2": torch.tensor(3e-4)}
    with kogen.load(save_tensors(tmp_path, tensors), arch=column_of_head, **machine) as engine:
        assert encodings(engine) == {"nvfp4"}
        np.testing.assert_array_equal(engine.logits(COLUMNS), (nvfp4_values(codes, blocks) * 3e-4).T[COLUMNS])


@pytest.mark.full
def test_the_commands_take_weights_fp8(tiny_quantised, device, tmp_path):
    folder = tiny_quantised("fp8-blocks")[1]
    with kogen.load(folder, device=device, weights="fp8") as engine:
        expected = engine.generate([1, 2], 4, 1.0, seed=1).token_ids
    common = (folder, "--weights", "FP8", "--device", device)
    sampled = ("--max-tokens", 4, "--temperature", 1, "--seed", 1)
    reply = json.loads(invoke("run", *common, "[1, 2]", "--ids", *sampled, "--json").stdout)
    assert (reply["token_ids"], reply["weights"]) == (expected, "fp8")
    (bare := tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    for model in (folder, bare):
        verdict = json.loads(invoke("verify", model, *common[1:], "--tokens", 4, "--json").stdout)
        assert (verdict["passed"], verdict["weights"]) == (True, "fp8")


@pytest.mark.full
@pytest.mark.parametrize("target", ["h200", "mi300x"])
@pytest.mark.parametrize(
    ("shape", "batch"), [("llama-3.1-8b", 1), ("llama-3.1-8b", 8), ("qwen3-30b-a3b", 1), ("gpt-oss-120b", 4)]
)
def test_full_sizes_build_in_fp8_without_spills(shape, batch, target):
    built = kogen.build(shape, target, weights="fp8", batch=batch)
    assert built.schedule.grid.quantised and (built.resources.spill_bytes, built.resources.stack_bytes) == (0, 0)
