"""Tiny random checkpoints, written by transformers, whose weights are large enough to show faults."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from kogen.bench.accuracy import judge, transformers_logits, transformers_reference
from kogen.bench.trace import trace

EXAMPLES = Path(__file__).parents[2] / "examples"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_FOLDER = os.environ.get("KOGEN_TEST_SMOLLM2", SMOL)  # For a machine without a network.

transformers.logging.disable_progress_bar()

ODD = {
    "hidden_size": 72,
    "intermediate_size": 136,
    "vocab_size": 257,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
TWO_CLASSES = {"use_sliding_window": True, "sliding_window": 5, "num_hidden_layers": 4}
CASES = {
    "llama": {"family": "llama", **ODD},
    "llama-tied-fp16": {"family": "llama", **ODD, "tie_word_embeddings": True, "dtype": torch.float16},
    "llama-biases-fp32-sharded": {
        "family": "llama",
        **ODD,
        "attention_bias": True,
        "mlp_bias": True,
        "dtype": torch.float32,
        "shard": "100KB",
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3},
    },
    "llama-head-32-of-64": {"family": "llama", "hidden_size": 64, "num_attention_heads": 4, "head_dim": 32},
    "llama-several-stages": {
        "family": "llama",
        "hidden_size": 1030,
        "intermediate_size": 2305,
        "num_attention_heads": 10,
        "num_key_value_heads": 1,
        "head_dim": 6,
        "num_hidden_layers": 1,
    },
    "mistral-window": {
        "family": "mistral",
        **ODD,
        "sliding_window": 7,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0},
    },
    "qwen2-14-over-2": {
        "family": "qwen2",
        "hidden_size": 140,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e3,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "qwen2-two-classes": {"family": "qwen2", **ODD, **TWO_CLASSES, "max_window_layers": 1},
    "qwen3-two-classes": {
        "family": "qwen3",
        **ODD,
        **TWO_CLASSES,
        "head_dim": 80,
        "layer_types": ["sliding_attention", "full_attention", "full_attention", "sliding_attention"],
    },
    "qwen3-head-128": {"family": "qwen3", "hidden_size": 32, "num_attention_heads": 4, "head_dim": 128},
    "mistral-long-window": {"family": "mistral", "hidden_size": 32, "num_hidden_layers": 1, "sliding_window": 150},
}
EXPERT_CASES = {
    "mixtral": {"family": "mixtral", **ODD, "num_local_experts": 5, "sliding_window": 6},
    "qwen3-moe": {
        "family": "qwen3_moe",
        **ODD,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 70,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 22,
    },
    "granitemoe": {
        "family": "granitemoe",
        **ODD,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 3.0,
    },
    "gpt-oss": {
        "family": "gpt_oss",
        **ODD,
        "hidden_size": 96,
        "intermediate_size": 160,
        "head_dim": 16,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": 5,
        "swiglu_limit": 1.0,
    },
    "mixtral-several-stages": {
        "family": "mixtral",
        "hidden_size": 32,
        "intermediate_size": 2336,
        "num_local_experts": 3,
        "num_hidden_layers": 1,
    },
}
_LATENT = {
    "hidden_size": 72,
    "intermediate_size": 56,
    "vocab_size": 131,
    "num_attention_heads": 10,
    "num_key_value_heads": 10,
    "kv_lora_rank": 72,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 6,
    "v_head_dim": 8,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 512}
_SLIDING, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
DEEPSEEK_CASES = {
    "deepseek-v2": {
        "family": "deepseek_v2",
        **_LATENT,
        "hidden_size": 80,
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "rope_parameters": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek-v3": {"family": "deepseek_v3", **_LATENT, "q_lora_rank": 40, "attention_bias": True},
    "deepseek-v4": {
        "family": "deepseek_v4",
        "hidden_size": 72,
        "vocab_size": 131,
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _SPARSE, _HEAVY],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {_SPARSE: 4, _HEAVY: 6},
        "num_attention_heads": 12,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "rope_parameters": dict(_YARN),
        "q_lora_rank": 40,
        "o_groups": 2,
        "o_lora_rank": 24,
        "sliding_window": 5,
        "index_n_heads": 10,
        "index_head_dim": 16,
        "index_topk": 3,
        "hc_mult": 3,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
    },
}


def save_checkpoint(folder, family, dtype=torch.bfloat16, shard="1GB", **sizes):
    defaults = {
        "vocab_size": 67,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(family, **{**defaults, **sizes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if name.endswith(("_hc.scale", "_hc.base", "position_bias")):  # Small ones would make all shares alike.
                weight.copy_(noise + 2 * name.endswith("scale"))
            elif name.endswith("A_log"):  # Some heads must remember for long, or a stale state would soon fade.
                weight.copy_(torch.linspace(-5, 0.5, weight.numel()).reshape(weight.shape) + 0.2 * noise)
            elif name.endswith(("router.scale", "per_expert_scale")):  # The first undoes a division by sqrt(width).
                weight.copy_((1 + 0.3 * noise) * (len(weight) ** 0.5 if name.endswith("router.scale") else 1))
            elif weight.ndim == 2:
                weight.copy_(noise / weight.shape[1] ** 0.5)
            elif weight.ndim == 3:  # The experts of gpt-oss are transposed.
                weight.copy_(noise / weight.shape[1 if family == "gpt_oss" else 2] ** 0.5)
            else:
                weight.copy_(0.3 * noise + name.endswith("weight"))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.copy_(0.1 * torch.randn(buffer.shape, generator=generator))
            elif name.endswith("layer_scalar"):
                buffer.copy_(0.5 + 0.4 * torch.rand(buffer.shape, generator=generator))
            elif name.endswith("tid2eid"):
                buffer.copy_(torch.randint(config.n_routed_experts, buffer.shape, generator=generator))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return Path(folder)


def copy_with(source, target, drop=(), **changes):
    """A copy of a checkpoint with a changed config.json."""
    shutil.copytree(source, target)
    config = {**json.loads((target / "config.json").read_text()), **changes}
    (target / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}, indent=1))
    return target


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def random_ids(folder, count, seed=0):
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def accuracy(logits, folder, ids):
    return judge(logits, *transformers_logits(folder, ids))


def routed_accuracy(engine, folder, ids):
    """The references take the kernel's choices, each of which must be their own or a near-tie."""
    traced = trace(engine._model.graph, engine._runner, ids)
    reference = transformers_reference(folder, ids, traced.taken)
    assert reference.agreement.unexplained == 0 and reference.agreement.choices >= len(ids) * len(traced.taken)
    return judge(traced.logits, reference.fp32, reference.bf16)


def assert_greedy(folder, prompt, reply):
    """Each token is transformers' choice, or so close to it that bf16's own error could swap them."""
    fp32, bf16 = (logits[len(prompt) - 1 :] for logits in transformers_logits(folder, prompt + reply[:-1]))
    shortfall = fp32.max(axis=1) - fp32[np.arange(len(reply)), reply]
    assert (shortfall <= np.abs(bf16 - fp32).max(axis=1)).all(), shortfall
    return int((shortfall > 0).sum())
