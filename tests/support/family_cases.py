"""Tiny checkpoints of the families that have more than the plain decoder's attention, and a port of one more."""

import json

from checkpoints import DEEPSEEK_CASES, ODD, save_checkpoint

import kogen.dsl as kg
from kogen.models.decoder import gated_mlp, mlp_modules, pre_norm_decoder, project, qkv

LOCAL, GLOBAL = "sliding_attention", "full_attention"
_ODD = {**ODD, "pad_token_id": None}
_GEMMA = {**_ODD, "head_dim": 20, "sliding_window": 5, "final_logit_softcapping": 2.0}
_GEMMA4 = {**_GEMMA, "global_head_dim": 40, "pad_token_id": 0, "vocab_size_per_layer_input": 257}
_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_group": 4,
    "topk_group": 2,
}
_SPARSE = {**DEEPSEEK_CASES["deepseek-v3"], "index_n_heads": 10, "index_head_dim": 20, "index_topk": 7}
_YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 11}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
LINEAR = "linear_attention"
_DELTA_NET = {
    **_ODD,
    **{"num_hidden_layers": 3, "layer_types": [LINEAR, GLOBAL, LINEAR], "head_dim": 24},
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 13, "linear_value_head_dim": 19},
}
_SHARED_EXPERT = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
HYBRID_CASES = {
    "qwen3.5": {"family": "qwen3_5_text", **_DELTA_NET},
    "qwen3.5-moe": {
        "family": "qwen3_5_moe_text",
        **_DELTA_NET,
        **_SHARED_EXPERT,
        **{"shared_expert_intermediate_size": 30, "linear_key_head_dim": 128, "linear_value_head_dim": 10},
    },
    "qwen3-next": {
        "family": "qwen3_next",
        **_DELTA_NET,
        **_SHARED_EXPERT,
        **{"shared_expert_intermediate_size": 30, "mlp_only_layers": [0, 2], "linear_conv_kernel_dim": 2},
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 3, "norm_topk_prob": False, "attention_bias": True},
    },
    "lfm2": {
        "family": "lfm2",
        **_ODD,
        **{"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 7},
    },
    "nemotron-h": {
        "family": "nemotron_h",
        **_ODD,
        **_EXPERTS,
        **{"num_hidden_layers": 5, "hybrid_override_pattern": "M*E-M", "head_dim": 20, "n_groups": 3},
        **{"mamba_num_heads": 6, "mamba_head_dim": 11, "ssm_state_size": 70, "use_bias": True, "mlp_bias": True},
        **{"moe_shared_expert_intermediate_size": 30, "routed_scaling_factor": 1.5, "chunk_size": 16},
    },
    "kimi-linear": {
        **{key: value for key, value in DEEPSEEK_CASES["deepseek-v3"].items() if key != "n_routed_experts"},
        **{"family": "kimi_linear", "pad_token_id": None, "q_lora_rank": None, "attention_bias": False},
        **{"num_hidden_layers": 3, "layer_types": [LINEAR, GLOBAL, LINEAR]},
        **{"mlp_layer_types": ["dense", "sparse", "dense"], "num_local_experts": 12},
        **{"linear_num_heads": 3, "linear_head_dim": 21},
    },
}
FAMILY_CASES = {
    **HYBRID_CASES,
    "gpt-neox": {
        "family": "gpt_neox",
        **_ODD,
        "hidden_size": 120,
        "num_key_value_heads": 6,
        "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.3},
    },
    "gemma2": {"family": "gemma2", **_GEMMA, "query_pre_attn_scalar": 50, "attn_logit_softcapping": 1.5},
    "gemma3": {
        "family": "gemma3_text",
        **_GEMMA,
        "final_logit_softcapping": None,
        "layer_types": [LOCAL, GLOBAL],
        "rope_parameters": {LOCAL: {"rope_theta": 50.0}, GLOBAL: {"rope_type": "linear", "factor": 3.0}},
    },
    "phi4-mini": {
        "family": "phi3",
        **_ODD,
        "sliding_window": 9,
        "original_max_position_embeddings": 16,
        "rope_parameters": {**LONGROPE, "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    },
    "olmo2": {"family": "olmo2", **_ODD, "attention_bias": True},
    "ministral3": {
        "family": "ministral3",
        **_ODD,
        "head_dim": 20,
        "max_position_embeddings": 44,
        "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.7},
    },
    "glm4-moe": {
        "family": "glm4_moe",
        **_ODD,
        **_EXPERTS,
        "num_hidden_layers": 3,
        "head_dim": 72,
        "attention_bias": True,
        "use_qk_norm": True,
        "routed_scaling_factor": 1.5,
    },
    "kimi-k2": {**DEEPSEEK_CASES["deepseek-v3"], "n_group": 1, "topk_group": 1, "saved_as": "kimi_k2"},
    "gemma4-moe": {
        "family": "gemma4_text",
        **_GEMMA4,
        "num_hidden_layers": 3,
        "layer_types": [GLOBAL, LOCAL, GLOBAL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        **{"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22},
    },
    "gemma4-shared": {
        "family": "gemma4_text",
        **_GEMMA4,
        "num_hidden_layers": 6,
        "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
        "hidden_size_per_layer_input": 13,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
    },
    "deepseek-v32": {
        **_SPARSE,
        "family": "deepseek_v32",
        "rope_parameters": {**_YARN, "original_max_position_embeddings": 512, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm5": {
        **_SPARSE,
        "family": "glm_moe_dsa",
        "num_hidden_layers": 5,
        "indexer_types": ["full", "shared", "full", "shared", "shared"],
        "mlp_layer_types": ["dense", "dense", "sparse", "dense", "dense"],
    },
    "gated": {
        "family": "qwen3_5_text",
        **_ODD,
        **{"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256, "layer_types": [GLOBAL, GLOBAL]},
        "rope_parameters": {"rope_theta": 100.0, "mrope_section": [11, 11, 10], "mrope_interleaved": True},
    },
    # This one is not built in.
    "chunked": {
        "family": "llama4_text",
        **_ODD,
        **{"head_dim": 20, "intermediate_size_mlp": 40, "moe_layers": [], "attention_chunk_size": 11},
        **{"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "use_qk_norm": False, "attn_temperature_tuning": False},
    },
}


def save_family(folder, saved_as=None, **settings):
    folder = save_checkpoint(folder, **settings)
    if saved_as:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "model_type": saved_as}))
    return folder


def chunked(tokens, w, config):
    """Llama 4 without experts: the layers with RoPE see only their own chunk."""
    c, rope = config.parse(kg.DecoderSettings), kg.Rope(config.rope_parameters["rope_theta"], "adjacent")

    def attend(h, layer, index):
        q, k, v = (kg.heads(x, c.head_size) for x in qkv(h, layer.self_attn, c))
        if config.no_rope_layers[index]:
            attended = kg.attention(kg.rope(q, rope), kg.rope(k, rope), v, chunk=config.attention_chunk_size)
        else:
            attended = kg.attention(q, k, v)
        return project(attended, layer.self_attn.o_proj, c.hidden_size)

    def mlp(h, layer, _):
        return gated_mlp(h, mlp_modules(layer.feed_forward), config.intermediate_size_mlp, "silu")

    return pre_norm_decoder(tokens, w, c, attend, mlp)


PORTS = {"chunked": chunked}
