"""Tiny int4 checkpoints in the published layouts, each with a 16-bit twin that holds the dequantised weights."""

import re
import zlib

import torch
from checkpoints import copy_with, edit_tensors, save_checkpoint

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def packed(codes, order=range(8)):
    """Eight of a row's codes in each int32."""
    words = (codes.reshape(len(codes), -1, 8)[..., list(order)].long() << torch.arange(0, 32, 4)).sum(2)
    return words.to(torch.int32)


def awq(codes, scales, zero_points, groups):
    return {"qweight": packed(codes.T, _AWQ_ORDER), "scales": scales.T, "qzeros": packed(zero_points.T, _AWQ_ORDER)}


def gptq_v2(codes, scales, zero_points, groups):
    return {"qweight": packed(codes).T, "scales": scales.T, "qzeros": packed(zero_points.T), "g_idx": groups.int()}


def gptq(*matrix):
    tensors = gptq_v2(*matrix)
    return tensors | {"qzeros": tensors["qzeros"] - 0x11111111}


def compressed(codes, scales, zero_points, groups):
    tensors = {"weight_packed": packed(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    if (zero_points != 8).any():
        tensors["weight_zero_point"] = packed(zero_points.T).T
    if (groups.diff() < 0).any():
        tensors["weight_g_idx"] = groups.int()
    return tensors


def random_matrix(rows, columns, size, symmetric, act_order, scale_type, seed=0):
    """Codes, scales, zero points and each column's group. Groups differ, so a misplaced scale or zero point shows."""
    groups = torch.arange(columns) // (columns if size == -1 else size)
    groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))] if act_order else groups
    shape = (rows, int(groups.max()) + 1)
    zero_points = torch.full(shape, 8) if symmetric else torch.randint(16, shape)
    codes = (zero_points[:, groups] + (3 * torch.randn(rows, columns)).round()).clamp(0, 15).long()
    return codes, ((0.5 + torch.rand(shape)) / (3 * columns**0.5)).to(scale_type), zero_points, groups


def dequantised(codes, scales, zero_points, groups):
    return (codes - zero_points[:, groups]) * scales.float()[:, groups]


def _settings(layout, size, symmetric, act_order):
    if layout is awq:
        return {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "GEMM"}
    if layout is not compressed:
        settings = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": symmetric, "desc_act": act_order}
        return settings | ({"checkpoint_format": "gptq_v2"} if layout is gptq_v2 else {})
    weights = {"type": "int", "num_bits": 4, "symmetric": symmetric, "actorder": "group" if act_order else None}
    weights |= {"strategy": "channel", "group_size": None} if size == -1 else {"strategy": "group", "group_size": size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_LLAMA = {"family": "llama", **_HEADS, "hidden_size": 160, "intermediate_size": 288}
_EXPERTS = {"moe_intermediate_size": 288, "num_experts": 5, "num_experts_per_tok": 2}
_QWEN = {**_LLAMA, **_EXPERTS, "family": "qwen3_moe"}
_LONG = {"hidden_size": 32, "intermediate_size": 17504, "num_hidden_layers": 1}
# The model, the layout, the group size, whether codes are symmetric, and whether there is act-order.
INT4_CASES = {
    "awq": (_QWEN, awq, 128, False, False),
    "awq-64": (_LLAMA, awq, 64, False, False),
    "gptq-32": (_LLAMA, gptq, 32, False, False),
    "gptq-symmetric": (_LLAMA, gptq, 128, True, False),
    "gptq-v2-256": (_LLAMA, gptq_v2, 256, False, False),
    "gptq-act-order": (_LLAMA, gptq, 32, True, True),
    "gptq-act-order-experts": (_QWEN, gptq, 128, True, True),
    "w4a16": (_LLAMA, compressed, 128, True, False),
    "w4a16-channels": (_LLAMA, compressed, -1, True, False),
    "w4a16-zero-points-32": (_QWEN, compressed, 32, False, False),
    "w4a16-act-order": (_LLAMA, compressed, 32, False, True),
    "several-chunks": (_LLAMA | _LONG, awq, 128, False, False),
}


def save_int4(folder, case):
    """The int4 checkpoint's folder, and its twin's."""
    sizes, layout, *form = INT4_CASES[case]
    twin, stored = save_checkpoint(folder / "twin", **sizes), {}

    def quantise(tensors):
        for name, tensor in tensors.items():
            if name.endswith("_proj.weight"):
                # With act-order, matrices of one input have one order.
                seed = zlib.crc32(re.sub("[qkv]_proj|gate_proj|up_proj", "", name).encode())
                scale_type = torch.bfloat16 if layout is compressed else torch.float16
                matrix = random_matrix(*tensor.shape, *form, scale_type, seed)
                module, tensor = name.removesuffix("weight"), dequantised(*matrix)
                stored.update({module + ending: part.contiguous() for ending, part in layout(*matrix).items()})
            else:
                stored[name] = tensor
            tensors[name] = tensor.float()

    with torch.random.fork_rng():
        torch.manual_seed(0)
        edit_tensors(twin, quantise)
    quantised = copy_with(twin, folder / "int4", quantization_config=_settings(layout, *form))
    return edit_tensors(quantised, lambda tensors: (tensors.clear(), tensors.update(stored))), twin
