"""Graphs that no built-in family has, written in the public DSL."""

import kogen.dsl as kg


def _attend(h, w, c, rope, norm=lambda x, module: x):
    size = c.hidden_size // c.num_attention_heads
    q = norm(kg.linear(h, w.q_proj.weight, c.hidden_size), w.q_norm)
    k = norm(kg.linear(h, w.k_proj.weight, c.num_key_value_heads * size), w.k_norm)
    v = kg.linear(h, w.v_proj.weight, c.num_key_value_heads * size)
    q, k, v = (kg.heads(x, size) for x in (q, k, v))
    return kg.linear(kg.attention(kg.rope(q, rope), kg.rope(k, rope), v), w.o_proj.weight, c.hidden_size)


def _mlp(h, w, c):
    gate, up = (kg.linear(h, module.weight, c.intermediate_size) for module in (w.gate_proj, w.up_proj))
    return kg.linear(kg.silu(gate) * up, w.down_proj.weight, c.hidden_size)


def cohere(tokens, w, c):
    """LayerNorm, adjacent pairs, and attention beside the MLP."""
    rope = kg.Rope(c.rope_parameters["rope_theta"], pairs="adjacent")

    def block(x, i):
        layer = w.model.layers[i]
        h = kg.layer_norm(x, layer.input_layernorm.weight, None, c.layer_norm_eps)
        return x + _attend(h, layer.self_attn, c, rope) + _mlp(h, layer.mlp, c)

    table = w.model.embed_tokens.weight
    x = kg.layers(block, kg.embedding(tokens, table, c.vocab_size, c.hidden_size), c.num_hidden_layers)
    return kg.linear(kg.layer_norm(x, w.model.norm.weight, None, c.layer_norm_eps), table, c.vocab_size) * c.logit_scale


def olmo2(tokens, w, c):
    """Norms after each branch, and over the whole of q and k."""
    rope = kg.Rope(c.rope_parameters["rope_theta"])

    def norm(x, module):
        return kg.rms_norm(x, module.weight, c.rms_norm_eps)

    def block(x, i):
        layer = w.model.layers[i]
        x = x + norm(_attend(x, layer.self_attn, c, rope, norm), layer.post_attention_layernorm)
        return x + norm(_mlp(x, layer.mlp, c), layer.post_feedforward_layernorm)

    x = kg.embedding(tokens, w.model.embed_tokens.weight, c.vocab_size, c.hidden_size)
    return kg.linear(norm(kg.layers(block, x, c.num_hidden_layers), w.model.norm), w.lm_head.weight, c.vocab_size)


def everything(tokens, w, c):
    def block(x, i):
        h = kg.linear(x / (1 + kg.row_max(abs(x))), w[i].vote, 1100)
        low, high = kg.split(kg.linear(kg.tanh(h), w[i].fused, 50, w[i].fused_bias), 25, 25)
        mixed = kg.where(low > high, kg.gelu(low), -(kg.relu(high) ** 2)) + kg.minimum(kg.exp(low), 2) * kg.sigmoid(
            high
        )
        mixed = mixed * kg.row_mean(kg.sqrt(h * h + 1)) - kg.log(2 + kg.erf(high)) + kg.linear(h, w[i].skip, 25)
        return x * (1 + kg.vector(w[i].gain, like=x)) + kg.linear(mixed, w[i].down, 37)

    x = kg.linear(kg.rms_norm(kg.embedding(tokens, w.table, 19, 13), None, 1e-6), w.widen, 37)
    logits = kg.linear(kg.layers(block, x, 2), w.head, 19)
    return logits - kg.row_max(logits)


def unusual(tokens, w, c):
    """Two attentions a layer, 10 query heads on one KV head, three matrices a task, maps, and a lookup in a product."""

    def attend(x, w, heads, size, **options):
        q, k, v = (kg.heads(kg.linear(x, w[n], count * size), size) for n, count in enumerate((heads, 1, 1)))
        if size % 2 == 0:
            q, k = kg.rope(q, kg.Rope(50.0)), kg.rope(k, kg.Rope(900.0, pairs="adjacent"))
        return kg.attention(q / (1 + kg.row_max(abs(q))), k, v, **options)

    def block(x, i):
        h = x + kg.linear(attend(kg.rms_norm(x, None, 1e-6), w[i].first, 10, 5), w[i].join, 37)
        a, b, gate = (kg.linear(h / (1 + kg.row_max(abs(h))), w[i].mlp[n], 70) for n in range(3))
        wide = attend(kg.tanh(a) * b + kg.sigmoid(gate), w[i].second, 2, c.head_dim, window=6, scale=-0.1)
        return kg.layer_norm(x + kg.linear(wide, w[i].down, 37), w[i].gain, w[i].bias, 1e-6)

    x = kg.linear(kg.embedding(tokens, w.table, 19, 13), w.widen, 37) + kg.embedding(kg.positions(), w.places, 320, 37)
    return kg.linear(kg.layers(block, x, 2), w.head, 19)


def hashed(tokens, w, c):
    """Routing by the token, an expert with one first matrix, and a norm of the mixture."""

    def block(x, i):
        x = x + kg.linear(kg.attention(*(kg.heads(kg.linear(x, w[i].qkv[n], 16), 8) for n in range(3))), w[i].o, 40)

        def expert(e):
            return kg.linear(kg.gelu(kg.linear(x, w[i].up[e], 65, w[i].lift[e])), w[i].down[e], 40, w[i].shift[e])

        chosen = kg.hashed(tokens, w[i].lists, 19, 3, 7)
        return kg.rms_norm(x + kg.experts(expert, chosen, kg.sigmoid(kg.linear(x, w[i].router, 7))), None, 1e-6)

    return kg.linear(kg.layers(block, kg.embedding(tokens, w.table, 19, 40), 3), w.head, 19)
