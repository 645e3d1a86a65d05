"""The pre-norm decoder with a gated MLP that the built-in families share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import kogen.dsl as kg

ACTIVATIONS: dict[str, Callable[[kg.Tensor], kg.Tensor]] = {
    "silu": kg.silu,
    "swish": kg.silu,
    "relu": kg.relu,
    "gelu": kg.gelu,
    "gelu_new": lambda x: kg.gelu(x, approximate=True),
    "gelu_pytorch_tanh": lambda x: kg.gelu(x, approximate=True),
}


@dataclass(frozen=True)
class Variant:
    """How a family departs from the plain decoder."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    layer_types: kg.LayerTypes | None = None  # Which layers use the window; all of them by default.
    sinks: bool = False
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    mlp: Callable[[kg.Tensor, kg.Parameter, int], kg.Tensor] | None = None  # Takes a layer's weights and its number.


def gated_mlp(
    h: kg.Tensor, modules: Sequence[kg.Parameter], width: int, activation: str, bias: bool = False
) -> kg.Tensor:
    """`modules` are the gate, the up projection and the down projection."""
    gate, up = (_project(h, module, width, bias) for module in modules[:2])
    return _project(ACTIVATIONS[activation](gate) * up, modules[2], h.width, bias)


def mlp_modules(w: kg.Parameter) -> list[kg.Parameter]:
    return [w.gate_proj, w.up_proj, w.down_proj]


def _project(x: kg.Tensor, module: kg.Parameter, width: int, bias: bool) -> kg.Tensor:
    return kg.linear(x, module.weight, width, module.bias if bias else None)


def _scaled(x: kg.Tensor, scale: float) -> kg.Tensor:
    return x if scale == 1 else x * scale


def tables(w: kg.Parameter, c: kg.DecoderSettings) -> tuple[kg.Parameter, kg.Parameter]:
    """The embedding's and the head's."""
    both = w.model.embed_tokens.weight, w.lm_head.weight
    return (kg.tied(*both), kg.tied(*both)) if c.tie_word_embeddings else both


def check_activation(config: kg.Config, name: str) -> None:
    if name not in ACTIVATIONS:
        raise config.fault("hidden_act", f"{name!r} is not supported; known: {', '.join(ACTIVATIONS)}")


def decoder(tokens: kg.Ids, w: kg.Parameter, config: kg.Config, c: kg.DecoderSettings, variant: Variant) -> kg.Tensor:
    head_dim, kv_heads = c.head_size, c.kv_heads
    rope = kg.read_rope(config, theta=c.rope_theta, max_positions=c.max_position_embeddings)
    _check(config, c, variant, head_dim, kv_heads)

    def attend(h: kg.Tensor, w: kg.Parameter, window: int | None) -> kg.Tensor:
        q, k, v = (
            kg.heads(_project(h, module, heads * head_dim, variant.qkv_bias), head_dim)
            for module, heads in ((w.q_proj, c.num_attention_heads), (w.k_proj, kv_heads), (w.v_proj, kv_heads))
        )
        if variant.qk_norm:
            q, k = kg.rms_norm(q, w.q_norm.weight, c.rms_norm_eps), kg.rms_norm(k, w.k_norm.weight, c.rms_norm_eps)
        sinks = w.sinks if variant.sinks else None
        attended = kg.attention(kg.rope(q, rope), kg.rope(k, rope), v, window, variant.attention_scale, sinks)
        return _project(attended, w.o_proj, c.hidden_size, variant.output_bias)

    def dense(h: kg.Tensor, layer: kg.Parameter, _: int) -> kg.Tensor:
        return gated_mlp(h, mlp_modules(layer.mlp), c.intermediate_size, c.hidden_act, variant.mlp_bias)

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer = w.model.layers[index]
        windowed = variant.layer_types is None or variant.layer_types[index] == "sliding_attention"
        h = kg.rms_norm(x, layer.input_layernorm.weight, c.rms_norm_eps)
        x = x + _scaled(attend(h, layer.self_attn, variant.window if windowed else None), variant.residual_scale)
        h = kg.rms_norm(x, layer.post_attention_layernorm.weight, c.rms_norm_eps)
        return x + _scaled((variant.mlp or dense)(h, layer, index), variant.residual_scale)

    table, head = tables(w, c)
    x = _scaled(kg.embedding(tokens, table, c.vocab_size, c.hidden_size), variant.embedding_scale)
    x = kg.rms_norm(kg.layers(block, x, c.num_hidden_layers), w.model.norm.weight, c.rms_norm_eps)
    return _scaled(kg.linear(x, head, c.vocab_size), variant.logit_scale)


def _check(config: kg.Config, c: kg.DecoderSettings, variant: Variant, head_dim: int, kv_heads: int) -> None:
    check_activation(config, c.hidden_act)
    if c.num_attention_heads % kv_heads:
        raise config.fault("num_key_value_heads", f"{kv_heads} does not divide {c.num_attention_heads} query heads")
    if head_dim < 2 or head_dim % 2:
        raise config.fault("head_dim", f"RoPE needs an even head size, not {head_dim}")
    if variant.layer_types is not None and len(variant.layer_types) != c.num_hidden_layers:
        raise config.fault("layer_types", f"{len(variant.layer_types)} entries for {c.num_hidden_layers} layers")
    if variant.window is None and "sliding_attention" in (variant.layer_types or []):
        raise config.fault("layer_types", "some layers slide, but no sliding window is switched on")
