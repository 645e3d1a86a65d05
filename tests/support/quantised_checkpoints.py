"""Tiny quantised checkpoints in the published layouts. Each has a 16-bit twin, which transformers has dequantised."""

import json

import torch
from checkpoints import DEEPSEEK_CASES, EXPERT_CASES, copy_with, edit_tensors, save_checkpoint
from safetensors.torch import save_file
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

BLOCK = (128, 128)
_LARGEST_FP8 = 448
_dequantise = Fp8Dequantize(None)._dequantize_one


def quantised_values(files, weight):
    """What the codes and scales that would be uploaded stand for."""
    return next(files.read_quantised_shards(weight, [weight.rank])).values()


def fp8(matrix, block, scale_type=torch.float32):
    """The codes, a scale for each block, and their values. Blocks differ in size, so a scale out of place shows."""
    (rows, columns), (height, width) = matrix.shape, block
    padded = functional.pad(matrix.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(-1, height, padded.shape[1] // width, width)
    scales = blocks.abs().amax((1, 3)) / _LARGEST_FP8
    scales = (scales * 2 ** (1 + 2 * torch.rand(scales.shape))).to(scale_type)
    codes = (blocks / scales.float()[:, None, :, None]).reshape(padded.shape).to(torch.float8_e4m3fn)
    return codes[:rows, :columns].contiguous(), scales, _dequantise(codes, scales, torch.float32)[:rows, :columns]


def mxfp4(*shape):
    """Random bytes of codes, and exponents that make the deviation about 1/sqrt(columns)."""
    *rows, columns = shape
    middle = 127 - round(torch.tensor(12.0 * columns).log2().item() / 2)
    codes = torch.randint(256, (*rows, columns // 32, 16), dtype=torch.uint8)
    return codes, torch.randint(middle - 1, middle + 2, codes.shape[:-1], dtype=torch.uint8)


def nvfp4(*shape):
    """Random codes and block scales, a tensor's scale that makes the deviation about 1/sqrt(columns), and values."""
    *rows, columns = shape
    codes = torch.randint(256, (*rows, columns // 2), dtype=torch.uint8)
    blocks = (2 ** (5 + 3 * torch.rand(*rows, columns // 16))).to(torch.float8_e4m3fn)
    tensor = (0.5 + torch.rand(())) / (400 * columns**0.5)
    return codes, blocks, tensor, nvfp4_values(codes, blocks) * tensor


def nvfp4_values(codes, blocks):
    each = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    return torch.tensor(FP4_VALUES)[each.long()] * blocks.float().repeat_interleave(16, dim=-1)


def _modelopt_nvfp4(name, matrix):
    """Stacked experts are transposed."""
    stem, turn = (f"{name}_weight", lambda x: x.mT.contiguous()) if matrix.ndim > 2 else (name, lambda x: x)
    codes, blocks, tensor, values = nvfp4(*turn(matrix).shape)
    unused = {stem.removesuffix("weight") + "input_scale": torch.tensor(0.5)}
    return {name: turn(codes), f"{stem}_scale": turn(blocks), f"{stem}_scale_2": tensor, **unused}, turn(values)


def _compressed_nvfp4(name, matrix):
    codes, blocks, tensor, _ = nvfp4(*matrix.shape)
    divisor = 1 / tensor.reshape(1)
    stored = {f"{name}_packed": codes, f"{name}_scale": blocks, f"{name}_global_scale": divisor}
    unused = {name.replace(".weight", ".input_global_scale"): torch.ones(1)}
    return stored | unused, nvfp4_values(codes, blocks) * (1 / divisor)


def _blocks(name, matrix):
    codes, scales, values = fp8(matrix, BLOCK)
    return {name: codes, f"{name}_scale_inv": scales}, values


def _channels(scale_type):
    def store(name, matrix):
        codes, scales, values = fp8(matrix, (1, matrix.shape[1]), scale_type)
        return {name: codes, f"{name}_scale": scales}, values

    return store


def _whole(name, matrix):
    codes, scale, values = fp8(matrix, matrix.shape)
    unused = {name.replace(".weight", ".input_scale"): torch.tensor(0.5)}
    return {name: codes, f"{name}_scale": scale.reshape(()), **unused}, values


def _stacked_mxfp4(name, matrices):
    if matrices.ndim == 2:
        return {name: matrices}, matrices
    codes, scales = mxfp4(*matrices.transpose(1, 2).shape)
    return {f"{name}_blocks": codes, f"{name}_scales": scales}, convert_moe_packed_tensors(codes, scales)


def _fp8_and_pairs(name, matrix):
    if ".experts." in name:
        codes, scales = mxfp4(*matrix.shape)
        codes, scales = codes.flatten(1).view(torch.int8), scales.view(torch.float8_e8m0fnu)
        values = _dequantise(codes, scales, torch.float32)
    else:
        codes, scales, values = fp8(matrix, BLOCK, torch.float8_e8m0fnu)
    return {name: codes, name.replace(".weight", ".scale"): scales}, values


def _mixed(name, matrix):
    return (_whole if ".self_attn." in name else _modelopt_nvfp4)(name, matrix)


_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_QWEN = {
    "family": "qwen3_moe",
    **_HEADS,
    "hidden_size": 160,
    "head_dim": 64,
    "intermediate_size": 160,
    "moe_intermediate_size": 288,
    "num_experts": 5,
    "num_experts_per_tok": 2,
}
_LLAMA = {"family": "llama", **_HEADS, "hidden_size": 160, "intermediate_size": 288, "head_dim": 16}
_LONG = {"hidden_size": 32, "intermediate_size": 4256, "num_hidden_layers": 1}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK)}
_COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
    },
    "ignore": ["lm_head", r"re:.*\.1\.mlp\.up_proj$"],
}
_MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"], "kv_cache_scheme": {"num_bits": 8}}
_FP8_LAYER, _NVFP4_LAYER = {"quant_algo": "FP8"}, {"quant_algo": "W4A16_NVFP4", "group_size": 16}
_MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        **{f"model.layers.{n}.self_attn.{part}_proj": _FP8_LAYER for n in range(3) for part in "qkvo"},
        **{f"model.layers.{n}.mlp.{part}_proj": _NVFP4_LAYER for n in range(3) for part in ("gate", "up", "down")},
        "lm_head": _NVFP4_LAYER,
    },
}
_PACKED_NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}},
}
# The 16-bit model, how a matrix is stored, and `quantization_config`.
QUANTISED_CASES = {
    "fp8-blocks": (_QWEN, _blocks, _FP8),
    "fp8-channels": ({**_LLAMA, "intermediate_size": 1184}, _channels(torch.bfloat16), _COMPRESSED),
    "fp8-whole": (
        {**_LLAMA, "family": "mixtral", "num_local_experts": 3},
        _whole,
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "fbgemm-several-stages": ({**_LLAMA, **_LONG}, _channels(torch.float32), {"quant_method": "fbgemm_fp8"}),
    "mxfp4": (EXPERT_CASES["gpt-oss"], _stacked_mxfp4, _MXFP4),
    "mxfp4-several-stages": ({**EXPERT_CASES["gpt-oss"], **_LONG}, _stacked_mxfp4, _MXFP4),
    "fp8-with-fp4-experts": (_QWEN, _fp8_and_pairs, {**_FP8, "scale_fmt": "ue8m0", "expert_dtype": "fp4"}),
    "nvfp4-modelopt": (_QWEN, _modelopt_nvfp4, _NVFP4),
    "mixed-precision": ({**_LLAMA, "tie_word_embeddings": False}, _mixed, _MIXED),
    "nvfp4-stacked": (EXPERT_CASES["gpt-oss"], _modelopt_nvfp4, _NVFP4),
    "nvfp4-several-stages": ({**_LLAMA, **_LONG, "intermediate_size": 4240}, _compressed_nvfp4, _PACKED_NVFP4),
}
_V3 = {
    "kv_lora_rank": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "intermediate_size": 288,
    "moe_intermediate_size": 256,
}
_V4 = {
    "num_attention_heads": 8,
    "head_dim": 64,
    "o_lora_rank": 128,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
}
_WIDTHS = {"hidden_size": 160, "q_lora_rank": 160}
# Apart, since prefill does not take them.
QUANTISED_DEEPSEEK_CASES = {
    "v3-fp8": (DEEPSEEK_CASES["deepseek-v3"] | _WIDTHS | _V3, _blocks, _FP8),
    "v4-fp8-fp4": (DEEPSEEK_CASES["deepseek-v4"] | _WIDTHS | _V4, _fp8_and_pairs, {**_FP8, "expert_dtype": "fp4"}),
}
_16_BIT_MODULES = ("hc_", "compressor", "weights_proj")


def save_quantised(folder, case):
    """The quantised checkpoint's folder, and its twin's."""
    sizes, store, settings = (QUANTISED_CASES | QUANTISED_DEEPSEEK_CASES)[case]
    twin, stored = save_checkpoint(folder / "twin", **sizes), {}
    left_alone = (".gate.weight", ".router.weight", "_bias", *[".1.mlp.up_proj.weight"] * (settings is _COMPRESSED))

    def dequantise(tensors):
        for name, tensor in tensors.items():
            parts = {name: tensor}
            is_matrix = ".layers." in name and tensor.ndim > 1 and tensor.is_floating_point()
            is_matrix |= name == "lm_head.weight" and settings is _MIXED
            if is_matrix and not name.endswith(left_alone) and not any(module in name for module in _16_BIT_MODULES):
                parts, tensor = store(name, tensor)
            stored.update(parts)
            tensors[name] = tensor.float().contiguous() if tensor.is_floating_point() else tensor

    with torch.random.fork_rng():
        torch.manual_seed(0)
        edit_tensors(twin, dequantise)
    quantised = copy_with(twin, folder / "quantised", quantization_config=settings)
    return edit_tensors(quantised, lambda tensors: (tensors.clear(), tensors.update(stored))), twin


def save_tensors(folder, tensors, **config):
    """A checkpoint for an architecture of the test's own."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
