"""Tiny checkpoints whose every byte is the same on every machine."""

from __future__ import annotations

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from kogen.encodings.mxfp4 import MXFP4
from kogen.ir.weights import Weight
from kogen.models.source import open_model

_SIZES = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 100}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_FP8_BLOCK, _MXFP4_GROUP = 128, 32
TINY: dict[str, dict[str, Any]] = {
    "tiny-fp16": {"model_type": "qwen2", "dtype": "float16", **_SIZES, **_HEADS},
    "tiny-gpt2": {"model_type": "gpt2", "n_layer": 2, "n_embd": 72, "n_head": 3, "n_positions": 50, "vocab_size": 100},
    "tiny-lfm2": {"model_type": "lfm2", **_SIZES, **_HEADS, "norm_eps": 1e-5, "conv_L_cache": 3, "full_attn_idxs": [1]},
    "tiny-gemma4": {
        "model_type": "gemma4_text",
        **_SIZES,
        **_HEADS,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "num_kv_shared_layers": 1,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 100,
    },
    "tiny-glm5": {
        "model_type": "glm_moe_dsa",
        **_SIZES,
        "num_attention_heads": 2,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "index_n_heads": 2,
        "indexer_types": ["full", "shared"],
    },
    "tiny-olmo2": {"model_type": "olmo2", **_SIZES, **_HEADS},
    "tiny-qwen3.5": {
        "model_type": "qwen3_5_text",
        **_SIZES,
        **_HEADS,
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "tiny-ministral3": {"model_type": "ministral3", **_SIZES, **_HEADS},
    "tiny-mxfp4": {
        "model_type": "gpt_oss",
        **_SIZES,
        **_HEADS,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096},
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "tiny-mla": {
        "model_type": "deepseek_v3",
        **_SIZES,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 256,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "num_nextn_predict_layers": 1,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK, _FP8_BLOCK]},
    },
}


def write_checkpoint(name: str, folder: Path, arch: str | None) -> None:
    """It has the tensors that the model's graph names, each stored as the configuration says."""
    config = TINY[name]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    model = open_model(folder, arch, weights=False, mtp="num_nextn_predict_layers" in config)
    tensors: dict[str, NDArray[Any]] = {}
    for weight in (*model.graph.weights, *(model.mtp.graph.weights if model.mtp else ())):
        for own in weight.each_expert:
            stored = _tensors(own, np.float16 if model.weight_type == "fp16" else ml_dtypes.bfloat16)
            if weight.encoding or own.stored_names[0] not in tensors:  # A part of a matrix may stay in 16 bits.
                tensors |= stored
    save_file(tensors, folder / "model.safetensors")


def _tensors(weight: Weight, element: Any) -> dict[str, NDArray[Any]]:
    name, shape = weight.stored_names[0], weight.stored_shape
    if weight.encoding == MXFP4:
        rows, columns = reversed(weight.shape) if weight.transposed else weight.shape
        groups = (*shape[:-2], rows, columns // _MXFP4_GROUP)
        return {
            f"{name}_blocks": _bytes(name, (*groups, _MXFP4_GROUP // 2)),
            f"{name}_scales": 120 + _bytes(f"{name}_scales", groups) % 8,
        }
    values = _bytes(name, shape).view(np.int8) / np.float32(128)
    if not weight.encoding:
        return {name: values.astype(element)}
    blocks = (*shape[:-2], *(math.ceil(size / _FP8_BLOCK) for size in weight.shape))
    scales = (_bytes(f"{name}_scale_inv", blocks) + np.float32(1)) / np.float32(256)
    return {name: values.astype(ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": scales}


def _bytes(seed: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """From a hash, because NumPy's generators may change between its versions."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(math.prod(shape)), np.uint8).reshape(shape)
