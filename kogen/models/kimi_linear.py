"""Kimi Linear: Kimi Delta Attention (KDA) in most layers, latent attention without RoPE in the others, and experts."""

from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat

import kogen.dsl as kg
from kogen.models.decoder import check_count, gated_mlp, mlp_modules, pre_norm_decoder, project
from kogen.models.deepseek import V3Settings, attend, checked
from kogen.models.deepseek_moe import experts_field, routed
from kogen.models.hybrid import HybridLayers, StateSize, Taps, delta_rule
from kogen.models.mixture import Chosen, Experts


class KdaSettings(kg.Settings):
    """As the publisher writes them. Its layers count from 1."""

    head_dim: StateSize | None = None
    num_heads: kg.Heads | None = None
    short_conv_kernel_size: Taps | None = None
    full_attn_layers: list[kg.Layers] | None = None
    gate_lower_bound: None = None
    use_full_rank_gate: Literal[False] = False


class KimiSettings(V3Settings):
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: kg.Count = Field(
        1 << 20, validation_alias=AliasChoices("model_max_length", "max_position_embeddings")
    )
    rms_norm_eps: kg.Epsilon = 1e-5
    q_lora_rank: kg.Size | None = None
    mla_use_nope: Literal[True] = True
    mla_use_output_gate: Literal[False] = False
    attn_res_block_size: None = None
    routed_expert_hidden_size: None = None
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: kg.Size = 1024
    n_routed_experts: Experts = experts_field(256, "num_experts")
    num_experts_per_tok: Chosen = Field(
        8, validation_alias=AliasChoices("num_experts_per_token", "num_experts_per_tok")
    )
    n_shared_experts: kg.Count = Field(1, validation_alias=AliasChoices("num_shared_experts", "n_shared_experts"))
    n_group: kg.Count = Field(1, validation_alias=AliasChoices("num_expert_group", "n_group"))
    topk_group: kg.Count = 1
    norm_topk_prob: bool = Field(True, validation_alias=AliasChoices("moe_renormalize", "norm_topk_prob"))
    routed_scaling_factor: PositiveFloat = 2.446
    layer_types: HybridLayers | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    linear_attn_config: KdaSettings = KdaSettings()
    linear_head_dim: StateSize = 128
    linear_num_heads: kg.Heads = 32
    linear_conv_kernel_dim: Taps = 4

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        listed = self.linear_attn_config.full_attn_layers
        return layer > 0 and layer % 4 == 0 if listed is None else layer + 1 in listed

    def is_dense(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "dense" if self.mlp_layer_types else super().is_dense(layer)


def _kda(h: kg.Tensor, w: kg.Parameter, c: KimiSettings) -> kg.Tensor:
    own = c.linear_attn_config
    heads, size = own.num_heads or c.linear_num_heads, own.head_dim or c.linear_head_dim

    def convolved(part: str) -> kg.Tensor:
        x, taps = project(h, w[f"{part}_proj"], heads * size), own.short_conv_kernel_size or c.linear_conv_kernel_dim
        return kg.silu(kg.heads(kg.convolution(x, w[f"{part}_conv1d"].weight, taps), size))

    def low_rank(part: str) -> kg.Tensor:
        return project(project(h, w[f"{part}_a_proj"], size), w[f"{part}_b_proj"], heads * size)

    step = kg.heads(kg.softplus(low_rank("f") + w.dt_bias), size)
    log_decay = -kg.exp(kg.per_head(w.A_log, like=step, shape=(1, 1, heads, 1))) * step
    recalled = delta_rule(convolved("q"), convolved("k"), convolved("v"), log_decay, project(h, w.b_proj, heads))
    gated = kg.rms_norm(recalled, w.o_norm.weight, c.rms_norm_eps) * kg.heads(kg.sigmoid(low_rank("g")), size)
    return project(kg.join_heads(gated), w.o_proj, h.width)


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = checked(config, config.parse(KimiSettings))
    check_count(config, "layer_types", c.layer_types, c.num_hidden_layers)
    check_count(config, "mlp_layer_types", c.mlp_layer_types, c.num_hidden_layers)

    def mix(h: kg.Tensor, layer: kg.Parameter, index: int) -> kg.Tensor:
        return attend(h, layer.self_attn, config, c, rotates=False) if c.attends(index) else _kda(h, layer.self_attn, c)

    def mlp(h: kg.Tensor, layer: kg.Parameter, index: int) -> kg.Tensor:
        moe, width = layer.block_sparse_moe, c.moe_intermediate_size
        if c.is_dense(index):  # transformers saves it under the experts' name.
            return gated_mlp(h, mlp_modules(kg.tied(layer.mlp, moe)), c.intermediate_size, c.hidden_act)

        def expert(e: kg.Expert) -> kg.Tensor:
            return gated_mlp(h, [moe.experts[e][name] for name in ("w1", "w3", "w2")], width, c.hidden_act)

        shared = gated_mlp(h, mlp_modules(moe.shared_experts), c.n_shared_experts * width, c.hidden_act)
        return shared + routed(h, moe.gate, c, expert)

    return pre_norm_decoder(tokens, w, c, mix, mlp)
