"""LFM2: a gated short convolution in most layers, and GQA with a norm on each head in the others."""

from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat

import kogen.dsl as kg
from kogen.models.decoder import check_count, check_heads, gated_mlp, project, qkv, tables
from kogen.models.hybrid import Taps


class Lfm2Settings(kg.DecoderSettings):
    intermediate_size: kg.Size = Field(12288, validation_alias=AliasChoices("block_ff_dim", "intermediate_size"))
    tie_word_embeddings: bool = Field(True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))
    num_key_value_heads: kg.Size | None = 8
    max_position_embeddings: kg.Count = 128000
    norm_eps: kg.Epsilon = 1e-5
    conv_bias: bool = False
    conv_L_cache: Taps = 3
    block_multiple_of: kg.Size = 256
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_auto_adjust_ff_dim: bool = True
    full_attn_idxs: list[NonNegativeInt] | None = None
    layer_types: list[Literal["conv", "full_attention"]] | None = None

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] != "conv"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs

    @property
    def mlp_width(self) -> int:
        width, unit = int(2 * self.intermediate_size / 3), self.block_multiple_of
        if self.block_ffn_dim_multiplier:
            width = -(-int(self.block_ffn_dim_multiplier * width) // unit) * unit
        return width if self.block_auto_adjust_ff_dim else self.intermediate_size


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Lfm2Settings)
    check_heads(config, c.num_attention_heads, c.kv_heads, c.head_size)
    check_count(config, "layer_types", c.layer_types, c.num_hidden_layers)
    rope, width = kg.read_rope(config, theta=1e6, max_positions=c.max_position_embeddings), c.hidden_size

    def norm(x: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        return kg.rms_norm(x, module.weight, c.norm_eps)

    def attend(h: kg.Tensor, w: kg.Parameter) -> kg.Tensor:
        q, k, v = (kg.heads(x, c.head_size) for x in qkv(h, w, c))
        q, k = kg.rope(norm(q, w.q_layernorm), rope), kg.rope(norm(k, w.k_layernorm), rope)
        return project(kg.attention(q, k, v), w.out_proj, width)

    def convolve(h: kg.Tensor, w: kg.Parameter) -> kg.Tensor:
        before, after, x = kg.split(project(h, w.in_proj, 3 * width, c.conv_bias), width, width, width)
        x = kg.convolution(before * x, w.conv.weight, c.conv_L_cache, w.conv.bias if c.conv_bias else None)
        return project(after * x, w.out_proj, width, c.conv_bias)

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer = w.model.layers[index]
        h, mlp = norm(x, layer.operator_norm), layer.feed_forward
        x += attend(h, layer.self_attn) if c.attends(index) else convolve(h, layer.conv)
        return x + gated_mlp(norm(x, layer.ffn_norm), [mlp.w1, mlp.w3, mlp.w2], c.mlp_width, "silu")

    table, head = tables(w, c)
    x = kg.layers(block, kg.embedding(tokens, table, c.vocab_size, width), c.num_hidden_layers)
    return kg.linear(norm(x, w.model.embedding_norm), head, c.vocab_size)
