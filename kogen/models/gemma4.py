"""Gemma 4: Gemma 3 with larger heads in the global layers.

The small models give each layer an embedding of its own, and their last layers read the KV caches of earlier ones.
The one with experts has them beside its MLP.
"""

import math
from typing import Literal

from pydantic import ConfigDict, NonNegativeInt

import kogen.dsl as kg
from kogen.models import decoder as parts
from kogen.models.gemma import GemmaSettings
from kogen.models.mixture import Chosen, Experts, softmax_weights

_GLOBAL = "full_attention"
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class LayerSettings(kg.Settings):
    model_config = ConfigDict(extra="forbid")

    head_dim: kg.Size | None = None
    num_key_value_heads: kg.Size | None = None


class Gemma4Settings(GemmaSettings):
    vocab_size: kg.Size = 262144
    num_hidden_layers: kg.Layers = 30
    max_position_embeddings: kg.Count = 131072
    sliding_window: kg.Count = 512
    use_bidirectional_attention: Literal["vision"] | None = None  # Text stays causal.
    global_head_dim: kg.Size = 512
    num_global_key_value_heads: kg.Size | None = None
    per_layer_config: dict[int, LayerSettings] | None = None  # transformers 5.27 writes it for the two above.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: kg.Size | Literal[0] | None = 256
    vocab_size_per_layer_input: kg.Size = 262144
    enable_moe_block: bool = False
    num_experts: Experts | None = None
    top_k_experts: Chosen | None = None
    moe_intermediate_size: kg.Size | None = None

    def kind(self, layer: int) -> str:
        return _GLOBAL if layer == self.num_hidden_layers - 1 else self.types(6)[layer]

    def reuses_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def heads(self, layer: int) -> tuple[int, int]:
        """The KV heads, and their size."""
        own = (self.per_layer_config or {}).get(layer, LayerSettings())
        if self.per_layer_config is None and self.kind(layer) == _GLOBAL:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = LayerSettings(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        return own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_dim


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = _settings(config)
    table, head = parts.tables(w, c)
    ropes = config if kg.rope_layer_types(config) else config.changed("rope_parameters", _ROPES)

    def norm(x: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        return kg.rms_norm(x, module.weight, c.rms_norm_eps)

    def embed() -> kg.Tensor:
        return kg.embedding(tokens, table, c.vocab_size, c.hidden_size) * math.sqrt(c.hidden_size)

    def layer_input(x: kg.Tensor, index: int, width: int) -> kg.Tensor:
        count, rows, model = c.num_hidden_layers, c.vocab_size_per_layer_input, w.model
        token = embed() + 0 * x  # In a layer, every projection must wait for the layer's input.
        projected = kg.split(parts.project(token, model.per_layer_model_projection, count * width), *[width] * count)
        context = norm(projected[index] / math.sqrt(c.hidden_size), model.per_layer_projection_norm)
        own = kg.embedding(tokens, model.embed_tokens_per_layer.weight, rows, width, part=index, parts=count)
        return (context + own * math.sqrt(width)) * math.sqrt(0.5)

    def block(before: kg.Tensor, index: int) -> kg.Tensor:
        layer, rope = w.model.layers[index], kg.read_rope(ropes, c.kind(index), max_positions=c.max_position_embeddings)
        attended = _attend(norm(before, layer.input_layernorm), layer.self_attn, index, rope, config, c)
        x = before + norm(attended, layer.post_attention_layernorm)
        columns = c.intermediate_size * (2 if c.use_double_wide_mlp and c.reuses_kv(index) else 1)
        h = norm(x, layer.pre_feedforward_layernorm)
        h = parts.gated_mlp(h, parts.mlp_modules(layer.mlp), columns, c.hidden_activation)
        if c.enable_moe_block:
            mixed = _mix(x, norm(x, layer.pre_feedforward_layernorm_2), layer, config, c)
            h = norm(h, layer.post_feedforward_layernorm_1) + norm(mixed, layer.post_feedforward_layernorm_2)
        x = x + norm(h, layer.post_feedforward_layernorm)
        if width := c.hidden_size_per_layer_input:
            gate = parts.ACTIVATIONS[c.hidden_activation](parts.project(x, layer.per_layer_input_gate, width))
            h = parts.project(layer_input(before, index, width) * gate, layer.per_layer_projection, c.hidden_size)
            x = x + norm(h, layer.post_per_layer_input_norm)
        return x * kg.scalar(layer.layer_scalar)

    x = norm(kg.layers(block, embed(), c.num_hidden_layers), w.model.norm)
    return kg.soft_cap(kg.linear(x, head, c.vocab_size), c.final_logit_softcapping)


def _attend(
    h: kg.Tensor, w: kg.Parameter, index: int, rope: kg.Rope, config: kg.Config, c: Gemma4Settings
) -> kg.Tensor:
    kind, (kv_heads, dim), eps = c.kind(index), c.heads(index), c.rms_norm_eps
    parts.check_heads(config, c.num_attention_heads, kv_heads, dim)

    def heads(module: kg.Parameter, count: int) -> kg.Tensor:
        return kg.heads(parts.project(h, module, count * dim, c.attention_bias), dim)

    q = kg.rope(kg.rms_norm(heads(w.q_proj, c.num_attention_heads), w.q_norm.weight, eps), rope)
    if c.reuses_kv(index):
        return parts.project(kg.shared_attention(q, kind), w.o_proj, c.hidden_size, c.attention_bias)
    k = heads(w.k_proj, kv_heads)
    v = k if c.attention_k_eq_v and kind == _GLOBAL else heads(w.v_proj, kv_heads)
    k, v = kg.rope(kg.rms_norm(k, w.k_norm.weight, eps), rope), kg.rms_norm(v, None, eps)
    attended = kg.attention(q, k, v, c.window(config, kind), 1.0, shared_as=kind if c.num_kv_shared_layers else None)
    return parts.project(attended, w.o_proj, c.hidden_size, c.attention_bias)


def _mix(x: kg.Tensor, h: kg.Tensor, w: kg.Parameter, config: kg.Config, c: Gemma4Settings) -> kg.Tensor:
    """The router reads the residual `x`, and the experts read `h`."""
    count, taken, width = c.num_experts, c.top_k_experts, c.moe_intermediate_size
    if not (count and taken and width and taken <= count):
        raise config.fault("enable_moe_block", "it needs moe_intermediate_size, and top_k_experts of num_experts")

    def expert(e: kg.Expert) -> kg.Tensor:
        gate, up = kg.split(kg.linear(h, w.experts.gate_up_proj[e], 2 * width), width, width)
        return kg.linear(parts.ACTIVATIONS[c.hidden_activation](gate) * up, w.experts.down_proj[e], h.width)

    logits = parts.project(kg.rms_norm(x, w.router.scale, c.rms_norm_eps) * x.width**-0.5, w.router.proj, count)
    chosen = kg.top_k(logits, taken)
    return kg.experts(expert, chosen, softmax_weights(logits, chosen) * w.router.per_expert_scale)


def _settings(config: kg.Config) -> Gemma4Settings:
    c = config.parse(Gemma4Settings)
    parts.check_activation(config, c.hidden_activation, "hidden_activation")
    parts.check_count(config, "layer_types", c.layer_types, c.num_hidden_layers)
    layers = range(c.num_hidden_layers)
    for key in ("rope_scaling", "rope_parameters", "rope_theta"):
        if config.get(key) and not kg.rope_layer_types(config):
            raise config.fault(key, "Gemma 4 needs rope_parameters with an entry for each layer type")
    if beyond := [layer for layer in c.per_layer_config or () if layer not in layers]:
        raise config.fault("per_layer_config", f"the model has no layer {beyond[0]}")
    if {c.kind(n) for n in layers} != {c.kind(n) for n in layers if not c.reuses_kv(n)}:
        raise config.fault("num_kv_shared_layers", "it must leave each type of layer one with a KV cache of its own")
    return c
