"""Phi-3, Phi-4 and Phi-4-mini: Llama with fused projections, and LongRoPE on all or a part of each head."""

from typing import Literal

import kogen.dsl as kg
from kogen.models.decoder import ACTIVATIONS, check_activation, check_heads, pre_norm_decoder, project

_OLD_NAMES = ("su", "yarn")  # Of longrope, in this family alone.


class Phi3Settings(kg.DecoderSettings):
    max_position_embeddings: kg.Count = 4096
    original_max_position_embeddings: kg.Count = 4096
    rms_norm_eps: kg.Epsilon = 1e-5
    sliding_window: kg.Count | None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    lm_head_bias: Literal[False] = False


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Phi3Settings)
    check_activation(config, c.hidden_act)
    check_heads(config, c.num_attention_heads, c.kv_heads, c.head_size)
    rope = _rope(config, c)

    def attend(h: kg.Tensor, layer: kg.Parameter, _: int) -> kg.Tensor:
        widths = [heads * c.head_size for heads in (c.num_attention_heads, c.kv_heads, c.kv_heads)]
        fused = project(h, layer.self_attn.qkv_proj, sum(widths))
        q, k, v = (kg.heads(x, c.head_size) for x in kg.split(fused, *widths))
        attended = kg.attention(kg.rope(q, rope), kg.rope(k, rope), v, c.sliding_window)
        return project(attended, layer.self_attn.o_proj, c.hidden_size)

    def mlp(h: kg.Tensor, layer: kg.Parameter, _: int) -> kg.Tensor:
        width = c.intermediate_size
        gate, up = kg.split(project(h, layer.mlp.gate_up_proj, 2 * width), width, width)
        return project(ACTIVATIONS[c.hidden_act](gate) * up, layer.mlp.down_proj, c.hidden_size)

    return pre_norm_decoder(tokens, w, c, attend, mlp)


def _rope(config: kg.Config, c: Phi3Settings) -> kg.Rope:
    config = config.changed("original_max_position_embeddings", c.original_max_position_embeddings)
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(given := config.get(key), dict):
            renamed = {name: "longrope" for name in ("type", "rope_type") if given.get(name) in _OLD_NAMES}
            config = config.changed(key, given | renamed)
    return kg.read_rope(config, max_positions=c.max_position_embeddings, head_dim=c.head_size)
