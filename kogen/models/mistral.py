"""Mistral: the plain decoder, with a sliding window."""

import kogen.dsl as kg
from kogen.checkpoint.config import Config
from kogen.models.decoder import Count, LayerTypes, Settings, Size, Variant, decoder


class MistralSettings(Settings):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096
    layer_types: LayerTypes | None = None


def forward(tokens: kg.Ids, w: kg.Parameter, config: Config) -> kg.Tensor:
    c = config.parse(MistralSettings)
    return decoder(tokens, w, config, c, Variant(window=c.sliding_window, layer_types=c.layer_types))
