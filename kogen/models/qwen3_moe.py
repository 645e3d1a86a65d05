"""Qwen3-MoE: Qwen3, with experts for the MLP of all or some layers."""

from pydantic import NonNegativeInt

import kogen.dsl as kg
from kogen.models.decoder import Variant, decoder, gated_mlp, mlp_modules
from kogen.models.mixture import Chosen, Experts, check_chosen, softmax_mixture


class Qwen3MoeSettings(kg.DecoderSettings):
    num_key_value_heads: kg.Size | None = 4
    max_position_embeddings: kg.Count = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: kg.Count | None = 4096
    moe_intermediate_size: kg.Size = 768
    num_experts: Experts = 128
    num_local_experts: Experts | None = None  # As transformers 5 writes it.
    num_experts_per_tok: Chosen = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: kg.Count = 1
    mlp_only_layers: list[NonNegativeInt] | None = None


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Qwen3MoeSettings)
    experts = c.num_local_experts or c.num_experts
    check_chosen(config, c.num_experts_per_tok, experts)

    def mlp(h: kg.Tensor, layer: kg.Parameter, index: int) -> kg.Tensor:
        def expert(e: kg.Expert) -> kg.Tensor:
            return gated_mlp(h, mlp_modules(layer.mlp.experts[e]), c.moe_intermediate_size, c.hidden_act)

        if index in (c.mlp_only_layers or ()) or (index + 1) % c.decoder_sparse_step:
            return gated_mlp(h, mlp_modules(layer.mlp), c.intermediate_size, c.hidden_act)
        logits = kg.linear(h, layer.mlp.gate.weight, experts)
        return softmax_mixture(expert, logits, c.num_experts_per_tok, c.norm_topk_prob)

    bias, window = c.attention_bias, c.sliding_window if c.use_sliding_window else None
    return decoder(tokens, w, config, c, Variant(qkv_bias=bias, output_bias=bias, qk_norm=True, window=window, mlp=mlp))
