"""Llama: the plain decoder, with optional biases."""

import kogen.dsl as kg
from kogen.models.decoder import Variant, decoder


class LlamaSettings(kg.DecoderSettings):
    attention_bias: bool = False
    mlp_bias: bool = False


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(LlamaSettings)
    variant = Variant(qkv_bias=c.attention_bias, output_bias=c.attention_bias, mlp_bias=c.mlp_bias)
    return decoder(tokens, w, config, c, variant)
