"""Qwen3: Qwen2's windows, and an RMSNorm on each head of q and k."""

import kogen.dsl as kg
from kogen.models.decoder import Variant, decoder
from kogen.models.qwen2 import Qwen2Settings


class Qwen3Settings(Qwen2Settings):
    head_dim: kg.Size | None = 128
    attention_bias: bool = False


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Qwen3Settings)
    bias = c.attention_bias
    variant = Variant(qkv_bias=bias, output_bias=bias, qk_norm=True, window=c.window, layer_types=c.types)
    return decoder(tokens, w, config, c, variant)
