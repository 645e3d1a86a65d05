"""LFM2 in kogen's DSL. Most of its layers have a short causal convolution, which this file defines as an operator.

kogen verify LFM2_CHECKPOINT --arch examples/custom_op.py
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import kogen.dsl as kg


@kg.row_op(
    earlier=["x"],
    code="""
        float sum = 0.0f;
        #pragma unroll
        for (int age = 0; age < taps; ++age) sum += filters[column * taps + taps - 1 - age] * x.earlier(age);
        return sum;
    """,
)
def short_conv(x: NDArray[np.float32], filters: NDArray[np.float32], *, taps: int) -> NDArray[np.float32]:
    """`x` is [tokens, channels], and `filters` is [channels, 1, taps]. The last tap meets the token itself."""
    padded = np.pad(x, ((taps - 1, 0), (0, 0)))
    return np.asarray(sum(padded[tap : tap + len(x)] * filters[:, 0, tap] for tap in range(taps)))


def mlp_width(c: Any) -> int:
    width: int = c.get("block_ff_dim") or c.intermediate_size
    if not c.get("block_auto_adjust_ff_dim", True):
        return width
    unit: int = c.get("block_multiple_of", 256)
    return -(-int(c.get("block_ffn_dim_multiplier", 1.0) * (2 * width // 3)) // unit) * unit


def forward(tokens: kg.Ids, w: kg.Parameter, c: Any) -> kg.Tensor:
    hidden, head_dim = c.hidden_size, c.hidden_size // c.num_attention_heads
    if c.get("conv_bias", False):
        raise c.fault("conv_bias", "this file implements no biases")
    rope = kg.Rope(c.get("rope_parameters", {}).get("rope_theta") or c.get("rope_theta", 1e6))

    def norm(x: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        return kg.rms_norm(x, module.weight, c.norm_eps)

    def convolve(h: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        before, after, x = kg.split(kg.linear(h, module.in_proj.weight, 3 * hidden), hidden, hidden, hidden)
        filters = kg.table(module.conv.weight, hidden, 1, c.conv_L_cache)
        return kg.linear(after * short_conv(before * x, filters, taps=c.conv_L_cache), module.out_proj.weight, hidden)

    def attend(h: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        counts = {"q_proj": c.num_attention_heads, "k_proj": c.num_key_value_heads, "v_proj": c.num_key_value_heads}
        q, k, v = (kg.heads(kg.linear(h, module[name].weight, n * head_dim), head_dim) for name, n in counts.items())
        q, k = kg.rope(norm(q, module.q_layernorm), rope), kg.rope(norm(k, module.k_layernorm), rope)
        return kg.linear(kg.attention(q, k, v), module.out_proj.weight, hidden)

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer, kinds = w.model.layers[index], c.get("layer_types")
        attends = kinds[index] != "conv" if kinds else index in c.full_attn_idxs
        h = norm(x, layer.operator_norm)
        x = x + (attend(h, layer.self_attn) if attends else convolve(h, layer.conv))
        h, mlp = norm(x, layer.ffn_norm), layer.feed_forward
        gate, up = (kg.linear(h, module.weight, mlp_width(c)) for module in (mlp.w1, mlp.w3))
        return x + kg.linear(kg.silu(gate) * up, mlp.w2.weight, hidden)

    table, head = w.model.embed_tokens.weight, w.lm_head.weight
    if c.get("tie_embedding", c.get("tie_word_embeddings", True)):
        table = head = kg.tied(table, head)
    x = kg.layers(block, kg.embedding(tokens, table, c.vocab_size, hidden), c.num_hidden_layers)
    return kg.linear(norm(x, w.model.embedding_norm), head, c.vocab_size)
