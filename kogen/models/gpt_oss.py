"""gpt-oss: attention sinks, a window on every other layer, and experts with biases and a clamped gate."""

from typing import Annotated

from pydantic import Field, PositiveFloat

import kogen.dsl as kg
from kogen.models.decoder import Variant, decoder
from kogen.models.mixture import Chosen, Experts, check_chosen, softmax_mixture


class GptOssSettings(kg.DecoderSettings):
    num_key_value_heads: kg.Size | None = 8
    head_dim: kg.Size | None = 64
    max_position_embeddings: kg.Count = 131072
    rms_norm_eps: kg.Epsilon = 1e-5
    rope_theta: Annotated[float, Field(gt=1)] | None = 150000.0
    attention_bias: bool = True
    sliding_window: kg.Count | None = 128
    layer_types: kg.LayerTypes | None = None
    num_local_experts: Experts = 128
    num_experts_per_tok: Chosen = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: PositiveFloat = 7.0


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(GptOssSettings)
    check_chosen(config, c.num_experts_per_tok, c.num_local_experts)
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        raise config.fault("rope_parameters", "this family needs its RoPE settings, here or as rope_scaling")

    def mlp(h: kg.Tensor, layer: kg.Parameter, _: int) -> kg.Tensor:
        moe, width, limit = layer.mlp.experts, c.intermediate_size, c.swiglu_limit

        def expert(e: kg.Expert) -> kg.Tensor:
            both = kg.linear(h, moe.gate_up_proj[e], 2 * width, moe.gate_up_proj_bias[e], transposed=True)
            gate, up = kg.split(both, 1, 1, repeats=width)
            gate, up = kg.minimum(gate, limit), kg.maximum(kg.minimum(up, limit), -limit)
            hidden = (up + 1) * (gate * kg.sigmoid(gate * c.swiglu_alpha))
            return kg.linear(hidden, moe.down_proj[e], h.width, moe.down_proj_bias[e], transposed=True)

        logits = kg.linear(h, layer.mlp.router.weight, c.num_local_experts, layer.mlp.router.bias)
        return softmax_mixture(expert, logits, c.num_experts_per_tok)

    alternating: kg.LayerTypes = [
        "full_attention" if n % 2 else "sliding_attention" for n in range(c.num_hidden_layers)
    ]
    bias, types = c.attention_bias, c.layer_types or alternating
    variant = Variant(qkv_bias=bias, output_bias=bias, window=c.sliding_window, layer_types=types, sinks=True, mlp=mlp)
    return decoder(tokens, w, config, c, variant)
