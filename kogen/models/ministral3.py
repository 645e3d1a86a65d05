"""Ministral 3: Mistral with YaRN, whose queries grow each time the position passes the original context."""

import kogen.dsl as kg
from kogen.models import decoder as parts

_BETA = "llama_4_scaling_beta"
_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1},
}


class Ministral3Settings(kg.DecoderSettings):
    num_key_value_heads: kg.Size | None = 8
    head_dim: kg.Size | None = 128
    max_position_embeddings: kg.Count = 262144
    rms_norm_eps: kg.Epsilon = 1e-5
    sliding_window: kg.Count | None = None
    layer_types: None = None  # transformers would give every layer the window, whatever this says.


class Temperature(kg.Settings):
    llama_4_scaling_beta: float = 0.0
    original_max_position_embeddings: kg.Count | None = None


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(Ministral3Settings)
    parts.check_activation(config, c.hidden_act)
    parts.check_heads(config, c.num_attention_heads, c.kv_heads, c.head_size)
    rope, beta, step = _positions(config, c)

    def attend(h: kg.Tensor, layer: kg.Parameter, _: int) -> kg.Tensor:
        q, k, v = (kg.heads(x, c.head_size) for x in parts.qkv(h, layer.self_attn, c))
        q = kg.rope(q, rope) * (1 + beta * kg.log(1 + kg.position(q, every=step)))
        attended = kg.attention(q, kg.rope(k, rope), v, c.sliding_window)
        return parts.project(attended, layer.self_attn.o_proj, c.hidden_size)

    def mlp(h: kg.Tensor, layer: kg.Parameter, _: int) -> kg.Tensor:
        return parts.gated_mlp(h, parts.mlp_modules(layer.mlp), c.intermediate_size, c.hidden_act)

    return parts.pre_norm_decoder(tokens, w, c, attend, mlp)


def _positions(config: kg.Config, c: Ministral3Settings) -> tuple[kg.Rope, float, int]:
    """The rotation, how much the queries grow, and the positions from one step of that to the next."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    config = config.changed(key, config.get(key, _ROPE))
    own = config.parse(Temperature, key)
    others = {name: x for name, x in config.get(key).items() if name not in (_BETA, "max_position_embeddings")}
    rope = kg.read_rope(config.changed(key, others), max_positions=c.max_position_embeddings)
    step = rope.original_context or own.original_max_position_embeddings
    if own.llama_4_scaling_beta and not step:
        raise config.fault(key, f"{_BETA} needs original_max_position_embeddings")
    return rope, own.llama_4_scaling_beta, step or 1
