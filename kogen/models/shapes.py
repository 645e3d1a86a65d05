"""The sizes of well-known models, for building and timing without their weights."""

from typing import Any


def _decoder(family: str, layers: int, hidden: int, mlp: int, heads: int, head_dim: int, **more: Any) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        **more,
    }


def _llama3(factor: float) -> dict[str, Any]:
    rope = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": factor, "original_max_position_embeddings": 8192}
    return {
        "vocab_size": 128256,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {**rope, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    }


_QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "max_position_embeddings": 40960, "rope_theta": 1e6}
# The head type, use_early_comm, norm_eps and the RoPE base of the released model are not known.
_LANEFORMER = {
    "vocab_size": 32000,
    "num_key_value_heads": 16,
    "max_position_embeddings": 4096,
    "num_lanes": 8,
    "broadcast_delay": 2,
    "use_early_comm": False,
    "lm_head_type": "vocab_parallel",
    "sliding_window": 2048,
    "swa_layers": list(range(10)),
}

_QWEN3_MOE = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_GPT_OSS = {
    "vocab_size": 201088,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}
_FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def _deepseek(
    version: int, layers: int, hidden: int, heads: int, experts: int, width: int, **more: Any
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "vocab_size": 129280}
    return {
        "model_type": f"deepseek_v{version}",
        **sizes,
        "n_routed_experts": experts,
        "moe_intermediate_size": width,
        **more,
    }


def _stretched(mscale: float) -> dict[str, Any]:
    rope = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
    return {"max_position_embeddings": 163840, "rope_parameters": {**rope, "mscale": mscale, "mscale_all_dim": mscale}}


_V2_LITE = {
    "vocab_size": 102400,
    "intermediate_size": 10944,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 6,
    **_stretched(0.707),
}
_V4 = {
    "max_position_embeddings": 1 << 20,
    "rope_parameters": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
    "expert_dtype": "fp4",
    **_FP8_BLOCKS,
}
_V4_PRO = {"q_lora_rank": 1536, "o_groups": 16, "index_topk": 1024, "routed_scaling_factor": 2.5, **_V4}

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _decoder("llama", 16, 2048, 8192, 32, 64, tie_word_embeddings=True, **_llama3(32.0)),
    "llama-3.1-8b": _decoder("llama", 32, 4096, 14336, 32, 128, **_llama3(8.0)),
    "llama-3.1-70b": _decoder("llama", 80, 8192, 28672, 64, 128, **_llama3(8.0)),
    "laneformer-2b": _decoder("laneformer", 15, 3072, 12288, 32, 96, **_LANEFORMER),
    "qwen3-0.6b": _decoder("qwen3", 28, 1024, 3072, 16, 128, tie_word_embeddings=True, **_QWEN3),
    "qwen3-30b-a3b": _decoder(
        "qwen3_moe", 48, 2048, 6144, 32, 128, **_QWEN3 | {"num_key_value_heads": 4}, **_QWEN3_MOE
    ),
    "gpt-oss-20b": _decoder("gpt_oss", 24, 2880, 2880, 64, 64, num_local_experts=32, **_GPT_OSS),
    "gpt-oss-120b": _decoder("gpt_oss", 36, 2880, 2880, 64, 64, num_local_experts=128, **_GPT_OSS),
    "deepseek-v2-lite": _deepseek(2, 27, 2048, 16, 64, 1408, **_V2_LITE),
    "deepseek-v3": _deepseek(3, 61, 7168, 128, 256, 2048, intermediate_size=18432, **_stretched(1.0), **_FP8_BLOCKS),
    "deepseek-v4-flash": _deepseek(4, 43, 4096, 64, 256, 2048, compress_ratios=[0, 0, *[4, 128] * 20, 4], **_V4),
    "deepseek-v4-pro": _deepseek(4, 61, 7168, 128, 384, 3072, compress_ratios=[128, *[128, 4] * 30], **_V4_PRO),
}
DEFAULT_SHAPE = "llama-3.2-1b"
DEFAULT_BUILDS = {"mi300x": ("laneformer-2b", 8)}  # For a target: the shape that replaces it, and its GPUs.
