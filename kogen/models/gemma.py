"""Gemma 2 and 3: a norm before and after each sublayer, and windows in most layers.

Gemma 2 caps its scores. Gemma 3 normalises q and k instead, and its windowed layers have a RoPE of their own.
"""

from typing import Literal

from pydantic import PositiveFloat

import kogen.dsl as kg
from kogen.models import decoder as parts


class GemmaSettings(kg.DecoderSettings):
    """The sizes have defaults too, because the settings of a multimodal checkpoint leave those out."""

    hidden_size: kg.Size = 2304
    intermediate_size: kg.Size = 9216
    num_hidden_layers: kg.Layers = 26
    num_attention_heads: kg.Heads = 8
    num_key_value_heads: kg.Size = 4
    head_dim: kg.Size = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: kg.Count | None = 4096
    layer_types: kg.LayerTypes | None = None
    final_logit_softcapping: PositiveFloat | None = None

    def types(self, period: int) -> kg.LayerTypes:
        """Unless the file lists them, the last of each `period` layers has no window."""
        layers = range(1, self.num_hidden_layers + 1)
        return self.layer_types or ["sliding_attention" if n % period else "full_attention" for n in layers]

    def window(self, config: kg.Config, kind: str) -> int | None:
        if kind == "sliding_attention" and self.sliding_window is None:
            raise config.fault("sliding_window", "some layers slide, so it must give the window's length")
        return self.sliding_window if kind == "sliding_attention" else None


class Gemma2Settings(GemmaSettings):
    vocab_size: kg.Size = 256000
    max_position_embeddings: kg.Count = 8192
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0
    use_bidirectional_attention: Literal[False] | None = None


class Gemma3Settings(Gemma2Settings):
    vocab_size: kg.Size = 262208
    max_position_embeddings: kg.Count = 131072
    sliding_window_pattern: kg.Count = 6
    attn_logit_softcapping: None = None  # transformers would leave a cap out.
    final_logit_softcapping: PositiveFloat | None = None


def gemma2(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Gemma2Settings)
    rope = kg.read_rope(config, max_positions=c.max_position_embeddings)
    return _forward(tokens, w, config, c, [(kind, rope) for kind in c.types(2)])


def gemma3(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Gemma3Settings)
    if config.get("rope_parameters") and not kg.rope_layer_types(config):
        raise config.fault("rope_parameters", "Gemma 3 needs an entry for each layer type, or rope_scaling alone")

    def rope(kind: str) -> kg.Rope:
        if kind == "sliding_attention":
            return kg.read_rope(config, kind, theta_key="rope_local_base_freq", scaled=False)
        return kg.read_rope(config, kind, theta=1e6, max_positions=c.max_position_embeddings)

    return _forward(tokens, w, config, c, [(kind, rope(kind)) for kind in c.types(c.sliding_window_pattern)])


def _forward(
    tokens: kg.Ids, w: kg.Parameter, config: kg.Config, c: Gemma2Settings, layers: list[tuple[str, kg.Rope]]
) -> kg.Tensor:
    parts.check_activation(config, c.hidden_activation, "hidden_activation")
    parts.check_heads(config, c.num_attention_heads, c.kv_heads, c.head_size)
    parts.check_count(config, "layer_types", c.layer_types, c.num_hidden_layers)

    def norm(x: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        return kg.rms_norm(x, 1 + kg.vector(module.weight, like=x), c.rms_norm_eps)

    def attend(h: kg.Tensor, w: kg.Parameter, kind: str, rope: kg.Rope) -> kg.Tensor:
        q, k, v = (kg.heads(x, c.head_size) for x in parts.qkv(h, w, c, c.attention_bias))
        if isinstance(c, Gemma3Settings):
            q, k = norm(q, w.q_norm), norm(k, w.k_norm)
        window, scale, cap = c.window(config, kind), c.query_pre_attn_scalar**-0.5, c.attn_logit_softcapping
        attended = kg.attention(kg.rope(q, rope), kg.rope(k, rope), v, window, scale, soft_cap=cap)
        return parts.project(attended, w.o_proj, c.hidden_size, c.attention_bias)

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer = w.model.layers[index]
        attended = attend(norm(x, layer.input_layernorm), layer.self_attn, *layers[index])
        x = x + norm(attended, layer.post_attention_layernorm)
        h = norm(x, layer.pre_feedforward_layernorm)
        h = parts.gated_mlp(h, parts.mlp_modules(layer.mlp), c.intermediate_size, c.hidden_activation)
        return x + norm(h, layer.post_feedforward_layernorm)

    table, head = parts.tables(w, c)
    x = kg.embedding(tokens, table, c.vocab_size, c.hidden_size) * c.hidden_size**0.5
    x = norm(kg.layers(block, x, c.num_hidden_layers), w.model.norm)
    return kg.soft_cap(kg.linear(x, head, c.vocab_size), c.final_logit_softcapping)
