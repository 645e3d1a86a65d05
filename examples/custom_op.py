"""LFM2 in kogen's DSL. Most of its layers have a short causal convolution, which this file defines as an operator.

kogen verify LFM2_CHECKPOINT --arch examples/custom_op.py
"""

from typing import Literal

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


class Settings(kg.DecoderSettings):
    """The keys of config.json that LFM2 adds to a plain decoder's, or gives other defaults."""

    intermediate_size: kg.Size = 12288
    num_key_value_heads: kg.Size | None = 8
    norm_eps: kg.Epsilon = 1e-5
    conv_L_cache: kg.Size = 3
    conv_bias: Literal[False] = False
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None
    block_ff_dim: kg.Size | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: kg.Size = 256
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] != "conv"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs

    def mlp_width(self) -> int:
        width, unit = self.block_ff_dim or self.intermediate_size, self.block_multiple_of
        if not self.block_auto_adjust_ff_dim:
            return width
        if self.block_ffn_dim_multiplier is None:
            return 2 * width // 3
        return -(-int(self.block_ffn_dim_multiplier * (2 * width // 3)) // unit) * unit


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c, rope = config.parse(Settings), kg.read_rope(config, theta=1e6, max_positions=128_000)
    hidden, head_dim = c.hidden_size, c.head_size

    def norm(x: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        return kg.rms_norm(x, module.weight, c.norm_eps)

    def convolve(h: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        before, after, x = kg.split(kg.linear(h, module.in_proj.weight, 3 * hidden), hidden, hidden, hidden)
        filters = kg.table(module.conv.weight, hidden, 1, c.conv_L_cache)
        return kg.linear(after * short_conv(before * x, filters, taps=c.conv_L_cache), module.out_proj.weight, hidden)

    def attend(h: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        counts = {"q_proj": c.num_attention_heads, "k_proj": c.kv_heads, "v_proj": c.kv_heads}
        q, k, v = (kg.heads(kg.linear(h, module[name].weight, n * head_dim), head_dim) for name, n in counts.items())
        q, k = kg.rope(norm(q, module.q_layernorm), rope), kg.rope(norm(k, module.k_layernorm), rope)
        return kg.linear(kg.attention(q, k, v), module.out_proj.weight, hidden)

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer = w.model.layers[index]
        h = norm(x, layer.operator_norm)
        x = x + (attend(h, layer.self_attn) if c.attends(index) else convolve(h, layer.conv))
        h, mlp = norm(x, layer.ffn_norm), layer.feed_forward
        gate, up = (kg.linear(h, module.weight, c.mlp_width()) for module in (mlp.w1, mlp.w3))
        return x + kg.linear(kg.silu(gate) * up, mlp.w2.weight, hidden)

    table, head = w.model.embed_tokens.weight, w.lm_head.weight
    if c.tie_word_embeddings if c.tie_embedding is None else c.tie_embedding:
        table = head = kg.tied(table, head)
    x = kg.layers(block, kg.embedding(tokens, table, c.vocab_size, hidden), c.num_hidden_layers)
    return kg.linear(norm(x, w.model.embedding_norm), head, c.vocab_size)
