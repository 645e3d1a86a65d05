"""A small config.json for each built-in family, with the keys that the family reads."""

from builds import CONFIG

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
_LLAMA3 = {"type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SHARED = {"head_dim": 16, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "eos_token_id": [2, 7], "hidden_act": "silu"}
_WINDOW = {"use_sliding_window": True, "sliding_window": 16}
_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 2.0}
_LATENT = {
    **_ROUTED,
    **{"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16, "n_shared_experts": 1},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
    "rope_scaling": {**_YARN, "mscale": 0.7, "mscale_all_dim": 0.7},
}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 4}
_DELTA_NET = {
    **{"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 0.5},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
}
_SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 32}
_OWN = {
    "qwen3_5_text": {**_DELTA_NET, "linear_conv_kernel_dim": 3},
    "qwen3_5_moe_text": {**_DELTA_NET, **_SHARED_EXPERT},
    "qwen3_next": {**_DELTA_NET, **_SHARED_EXPERT, "mlp_only_layers": [0]},
    "lfm2": {"full_attn_idxs": [1], "conv_L_cache": 3, "block_ff_dim": 96, "block_multiple_of": 32},
    "nemotron_h": {
        **{**_ROUTED, "hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 32},
        **{"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "time_step_limit": [0, 9]},
    },
    "kimi_linear": {
        **{**_LATENT, "rope_scaling": None},
        "linear_attn_config": {"head_dim": 8, "num_heads": 2, "kda_layers": [1], "full_attn_layers": [2]},
    },
    "llama": {"rope_scaling": _LLAMA3, "attention_bias": True, "tie_word_embeddings": True, "dtype": "float16"},
    "mistral": {"sliding_window": 16, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {**_WINDOW, "max_window_layers": 1, "rope_scaling": _YARN},
    "qwen3": {**_WINDOW, **_TYPES},
    "mixtral": {**_EXPERTS, "sliding_window": 16},
    "qwen3_moe": {**_EXPERTS, "moe_intermediate_size": 32, "mlp_only_layers": [0], "decoder_sparse_step": 1},
    "granitemoe": {**_EXPERTS, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 3.0},
    "gpt_oss": {**_EXPERTS, **_TYPES, "sliding_window": 16, "swiglu_limit": 7.0, "rope_scaling": _YARN},
    "deepseek_v2": {**_LATENT, "topk_method": "group_limited_greedy"},
    "deepseek_v3": {**_LATENT, "num_nextn_predict_layers": 1},
    "deepseek_v4": {
        **_ROUTED,
        **{"num_hidden_layers": 1, "num_key_value_heads": 1, "compress_ratios": [4], "compress_rate_csa": 4},
        **{"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "qk_rope_head_dim": 8, "sliding_window": 16},
        **{"index_n_heads": 2, "index_head_dim": 16, "index_topk": 4, "hc_mult": 2, "num_hash_layers": 1},
        "rope_scaling": _YARN,
    },
    "deepseek_v32": {**_LATENT, **_INDEXER, "mlp_layer_types": ["dense", "sparse"]},
    "glm_moe_dsa": {**_LATENT, **_INDEXER, "indexer_types": ["full", "shared"]},
    "glm4_moe": {**_ROUTED, "partial_rotary_factor": 0.5, "use_qk_norm": True, "first_k_dense_replace": 1},
    "gpt_neox": {"num_key_value_heads": 4, "rotary_pct": 0.5, "use_parallel_residual": False},
    "gemma2": {**_TYPES, "sliding_window": 16, "attn_logit_softcapping": 5.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {"sliding_window_pattern": 2, "rope_local_base_freq": 100.0, "rope_scaling": _YARN},
    "gemma4_text": {
        **{"rope_theta": None, "num_hidden_layers": 3, "layer_types": [*_TYPES["layer_types"], "full_attention"]},
        **{"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 256},
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
        "global_head_dim": 32,
    },
    "ministral3": {"rope_scaling": {**_YARN, "llama_4_scaling_beta": 0.1}},
    "olmo2": {"attention_bias": True},
    "phi3": {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}},
}
CONFIGS = {family: {**CONFIG, **_SHARED, "model_type": family, **own} for family, own in _OWN.items()}
CONFIGS["laneformer"] = {
    **CONFIG,
    **{"model_type": "laneformer", "num_lanes": 2, "broadcast_delay": 1, "use_early_comm": False},
    **{"lm_head_type": "vocab_parallel", "sliding_window": 16, "swa_layers": [0], "norm_eps": 1e-5},
}
_SCHEME = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
QUANTISATIONS = [
    {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]},
    {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": _SCHEME}}, "ignore": ["re:.*gate$"]},
]
