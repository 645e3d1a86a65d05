"""Granite MoE: stacked experts, and a multiplier on each path."""

from pydantic import PositiveFloat

import kogen.dsl as kg
from kogen.models.decoder import ACTIVATIONS, Variant, decoder
from kogen.models.mixture import Chosen, Experts, check_chosen, softmax_mixture


class GraniteMoeSettings(kg.DecoderSettings):
    attention_bias: bool = False
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0
    num_local_experts: Experts = 8
    num_experts_per_tok: Chosen = 2


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(GraniteMoeSettings)
    check_chosen(config, c.num_experts_per_tok, c.num_local_experts)

    def mlp(h: kg.Tensor, layer: kg.Parameter, _: int) -> kg.Tensor:
        moe, width = layer.block_sparse_moe, c.intermediate_size

        def expert(e: kg.Expert) -> kg.Tensor:
            gate, up = kg.split(kg.linear(h, moe.input_linear.weight[e], 2 * width), width, width)
            return kg.linear(ACTIVATIONS[c.hidden_act](gate) * up, moe.output_linear.weight[e], h.width)

        return softmax_mixture(
            expert, kg.linear(h, moe.router.layer.weight, c.num_local_experts), c.num_experts_per_tok
        )

    variant = Variant(
        qkv_bias=c.attention_bias,
        output_bias=c.attention_bias,
        attention_scale=c.attention_multiplier,
        embedding_scale=c.embedding_multiplier,
        residual_scale=c.residual_multiplier,
        logit_scale=1 / c.logits_scaling,
        mlp=mlp,
    )
    return decoder(tokens, w, config, c, variant)
