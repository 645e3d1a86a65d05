"""OLMo 2: a norm after each sublayer instead of before it, and one over all heads of q and of k."""

import kogen.dsl as kg
from kogen.models.decoder import check_activation, check_heads, gated_mlp, mlp_modules, project, qkv, tables


class Olmo2Settings(kg.DecoderSettings):
    rms_norm_eps: kg.Epsilon = 1e-5
    attention_bias: bool = False


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Olmo2Settings)
    check_activation(config, c.hidden_act)
    check_heads(config, c.num_attention_heads, c.kv_heads, c.head_size)
    rope = kg.read_rope(config, max_positions=c.max_position_embeddings)

    def norm(x: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        return kg.rms_norm(x, module.weight, c.rms_norm_eps)

    def attend(x: kg.Tensor, w: kg.Parameter) -> kg.Tensor:
        q, k, v = qkv(x, w, c, c.attention_bias)
        q, k, v = (kg.heads(y, c.head_size) for y in (norm(q, w.q_norm), norm(k, w.k_norm), v))
        return project(kg.attention(kg.rope(q, rope), kg.rope(k, rope), v), w.o_proj, c.hidden_size, c.attention_bias)

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer = w.model.layers[index]
        x = x + norm(attend(x, layer.self_attn), layer.post_attention_layernorm)
        h = gated_mlp(x, mlp_modules(layer.mlp), c.intermediate_size, c.hidden_act)
        return x + norm(h, layer.post_feedforward_layernorm)

    table, head = tables(w, c)
    x = kg.layers(block, kg.embedding(tokens, table, c.vocab_size, c.hidden_size), c.num_hidden_layers)
    return kg.linear(norm(x, w.model.norm), head, c.vocab_size)
