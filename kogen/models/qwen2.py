"""Qwen2: biases on q, k and v, and a window on the later layers."""

from pydantic import NonNegativeInt

import kogen.dsl as kg
from kogen.models.decoder import Variant, decoder


class Qwen2Settings(kg.DecoderSettings):
    num_key_value_heads: kg.Size | None = 32
    max_position_embeddings: kg.Count = 32768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28
    layer_types: kg.LayerTypes | None = None

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    @property
    def types(self) -> kg.LayerTypes:
        first = self.num_hidden_layers if self.window is None else self.max_window_layers
        layers = range(self.num_hidden_layers)
        return self.layer_types or ["sliding_attention" if layer >= first else "full_attention" for layer in layers]


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Qwen2Settings)
    return decoder(tokens, w, config, c, Variant(qkv_bias=True, window=c.window, layer_types=c.types))
