"""GPT-NeoX and Pythia: LayerNorm, RoPE on a part of each head, and attention side by side with a plain MLP."""

from typing import Annotated

from pydantic import Field

import kogen.dsl as kg
from kogen.models.decoder import ACTIVATIONS, check_activation, project


class NeoXSettings(kg.DecoderSettings):
    hidden_act: str = "gelu"
    layer_norm_eps: kg.Epsilon = 1e-5
    attention_bias: bool = True
    use_parallel_residual: bool = True
    rotary_pct: Annotated[float, Field(gt=0, le=1)] = 0.25
    rotary_emb_base: Annotated[float, Field(gt=1)] = 10000.0


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = _settings(config)
    width, dim = c.hidden_size, c.head_size
    rope = kg.read_rope(config, theta=c.rotary_emb_base, head_dim=dim, share=c.rotary_pct)

    def norm(x: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        return kg.layer_norm(x, module.weight, module.bias, c.layer_norm_eps)

    def attend(h: kg.Tensor, w: kg.Parameter) -> kg.Tensor:
        fused = project(h, w.query_key_value, 3 * width)
        if c.attention_bias:
            # Where keys do not rotate, their bias moves all of a query's scores alike, which the softmax ignores.
            # Pythia's is so large that a bf16 cache would round away much of the key beside it.
            turned = rope.rotated_width(dim)
            fused += kg.vector(w.query_key_value.bias, like=fused, zeroed=(3 * dim, dim + turned, dim - turned))
        q, k, v = (kg.heads(x, dim) for x in kg.split(fused, dim, dim, dim, repeats=c.num_attention_heads))
        return project(kg.attention(kg.rope(q, rope), kg.rope(k, rope), v), w.dense, width, c.attention_bias)

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer = w.gpt_neox.layers[index]
        attended = x + attend(norm(x, layer.input_layernorm), layer.attention)
        h = norm(x if c.use_parallel_residual else attended, layer.post_attention_layernorm)
        h = ACTIVATIONS[c.hidden_act](project(h, layer.mlp.dense_h_to_4h, c.intermediate_size, bias=True))
        return attended + project(h, layer.mlp.dense_4h_to_h, width, bias=True)

    table, head = w.gpt_neox.embed_in.weight, kg.tied(w.embed_out.weight, w.lm_head.weight)
    if c.tie_word_embeddings:
        table = head = kg.tied(table, head)
    x = kg.layers(block, kg.embedding(tokens, table, c.vocab_size, width), c.num_hidden_layers)
    return kg.linear(norm(x, w.gpt_neox.final_layer_norm), head, c.vocab_size)


def _settings(config: kg.Config) -> NeoXSettings:
    c = config.parse(NeoXSettings)
    check_activation(config, c.hidden_act)
    if c.kv_heads != c.num_attention_heads or c.head_size * c.num_attention_heads != c.hidden_size:
        raise config.fault("num_attention_heads", "gpt_neox cuts hidden_size into as many heads for q, k and v")
    for key, own in {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}.items():
        if config.get(key) not in (None, getattr(c, own)):
            raise config.fault(key, f"gpt_neox calls it {own}, which is {getattr(c, own):g}; keep that one")
    return c
