"""Mistral: the plain decoder, with a sliding window."""

import kogen.dsl as kg
from kogen.models.decoder import Variant, decoder


class MistralSettings(kg.DecoderSettings):
    num_key_value_heads: kg.Size | None = 8
    max_position_embeddings: kg.Count = 131072
    sliding_window: kg.Count | None = 4096
    layer_types: kg.LayerTypes | None = None


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(MistralSettings)
    return decoder(tokens, w, config, c, Variant(window=c.sliding_window, layer_types=c.layer_types))
