"""Mixtral: Mistral, with experts for its MLP."""

from typing import Annotated

from pydantic import Field

import kogen.dsl as kg
from kogen.models.decoder import Variant, decoder, gated_mlp
from kogen.models.mixture import Chosen, Experts, check_chosen, softmax_mixture


class MixtralSettings(kg.DecoderSettings):
    num_key_value_heads: kg.Size | None = 8
    max_position_embeddings: kg.Count = 131072
    rms_norm_eps: kg.Epsilon = 1e-5
    rope_theta: Annotated[float, Field(gt=1)] | None = 1e6
    sliding_window: kg.Count | None = None
    num_local_experts: Experts = 8
    num_experts_per_tok: Chosen = 2


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(MixtralSettings)
    check_chosen(config, c.num_experts_per_tok, c.num_local_experts)

    def mlp(h: kg.Tensor, layer: kg.Parameter, _: int) -> kg.Tensor:
        def expert(e: kg.Expert) -> kg.Tensor:
            own = layer.block_sparse_moe.experts[e]
            return gated_mlp(h, (own.w1, own.w3, own.w2), c.intermediate_size, c.hidden_act)

        logits = kg.linear(h, layer.block_sparse_moe.gate.weight, c.num_local_experts)
        return softmax_mixture(expert, logits, c.num_experts_per_tok)

    return decoder(tokens, w, config, c, Variant(window=c.sliding_window, mlp=mlp))
