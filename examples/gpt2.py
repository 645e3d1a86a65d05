"""GPT-2 in kogen's DSL.

kogen run distilbert/distilgpt2 "The moon is" --arch examples/gpt2.py
"""

from typing import Literal

import kogen.dsl as kg


class Settings(kg.Settings):
    """The keys of config.json, with the defaults of transformers. Any other value or type is refused by its line."""

    n_embd: kg.Size
    n_head: kg.Heads
    n_layer: kg.Layers
    n_positions: kg.Count
    vocab_size: kg.Size
    n_inner: kg.Size | None = None
    activation_function: Literal["gelu_new"] = "gelu_new"
    layer_norm_epsilon: kg.Epsilon = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Settings)
    hidden, head_dim = c.n_embd, c.n_embd // c.n_head

    def norm(x: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        return kg.layer_norm(x, module.weight, module.bias, c.layer_norm_epsilon)

    def dense(x: kg.Tensor, module: kg.Parameter, width: int) -> kg.Tensor:
        return kg.linear(x, module.weight, width, module.bias, transposed=True)  # Stored [inputs, outputs].

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer = w.transformer.h[index]
        scale = head_dim**-0.5 if c.scale_attn_weights else 1.0
        if c.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        fused = dense(norm(x, layer.ln_1), layer.attn.c_attn, 3 * hidden)
        q, k, v = (kg.heads(part, head_dim) for part in kg.split(fused, hidden, hidden, hidden))
        x = x + dense(kg.attention(q, k, v, scale=scale), layer.attn.c_proj, hidden)
        h = dense(norm(x, layer.ln_2), layer.mlp.c_fc, c.n_inner or 4 * hidden)
        return x + dense(kg.gelu(h, approximate=True), layer.mlp.c_proj, hidden)

    table, head = w.transformer.wte.weight, w.lm_head.weight
    if c.tie_word_embeddings:
        table = head = kg.tied(table, head)
    x = kg.embedding(tokens, table, c.vocab_size, hidden)
    x = x + kg.embedding(kg.positions(), w.transformer.wpe.weight, c.n_positions, hidden)
    x = kg.layers(block, x, c.n_layer)
    return kg.linear(norm(x, w.transformer.ln_f), head, c.vocab_size)
