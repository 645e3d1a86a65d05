"""Laneformer: lanes with their own residual streams, which get each other's outputs some layers late."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StrictInt

import kogen.dsl as kg
from kogen.io.documents import suggestion
from kogen.ir.graph import MAX_LANES
from kogen.models.decoder import check_count, check_heads

# Keys that leave the logits as they are.
_INERT = (
    *("model_type", "architectures", "auto_map", "transformers_version", "_name_or_path", "dtype", "torch_dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "use_flex_attn", "_attn_implementation"),
    *("attention_dropout", "initializer_range", "depth_init", "multiple_of"),
)


class LaneformerSettings(kg.Settings):
    """Defaults are those of `laneformer_tp`. The keys that define the lanes have none, as a wrong one would run."""

    model_config = ConfigDict(extra="allow")

    vocab_size: kg.Size
    hidden_size: kg.Size
    intermediate_size: kg.Size
    num_hidden_layers: kg.Layers
    num_attention_heads: kg.Heads
    num_key_value_heads: kg.Size | None = None
    head_dim: kg.Size | None = None
    max_position_embeddings: kg.Count = 131072
    norm_eps: kg.Epsilon = 1e-5
    rope_theta: Annotated[float, Field(gt=1)] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    num_lanes: Annotated[StrictInt, Field(ge=2, le=MAX_LANES)]
    broadcast_delay: Annotated[StrictInt, Field(ge=0)]
    use_early_comm: bool
    use_comm: bool = True  # The default of the next two.
    use_attention_comm: bool | None = None
    use_mlp_comm: bool | None = None
    lm_head_type: Literal["replicate", "vocab_parallel", "lane"]
    pre_norm_lane_agg: bool = False
    replicated_rmsn_scale: bool = True
    tie_word_embeddings: bool = False

    sliding_window: kg.Count | None = None
    swa_layers: list[StrictInt] | None = None
    layer_types: kg.LayerTypes | None = None
    sliding_window_n_layers: StrictInt | None = None  # The first n, or the last -n.

    hidden_act: Literal["silu", "swish"] = "silu"
    attn_mask_type: Literal["causal"] = "causal"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(LaneformerSettings)
    _check(config, c)
    windowed = _windowed_layers(config, c)
    _refuse_unknown_rope_keys(config)
    rope = replace(kg.read_rope(config, max_positions=c.max_position_embeddings), pairs="adjacent")
    lanes = kg.Lanes(c.num_lanes)
    mix_attention, mix_mlp = (_mixer(lanes, c, talks) for talks in (c.use_attention_comm, c.use_mlp_comm))

    def norm(x: kg.Tensor, module: kg.Parameter) -> kg.Tensor:
        return kg.rms_norm(x, module.weight if c.replicated_rmsn_scale else lanes.own(module.scale), c.norm_eps)

    def project(x: kg.Tensor, module: kg.Parameter, width: int) -> kg.Tensor:
        return kg.linear(x, lanes.own(module.weight), width)

    def attend(h: kg.Tensor, w: kg.Parameter, window: int | None) -> kg.Tensor:
        q, k, v = (
            kg.heads(project(h, module, heads // lanes.count * c.head_size), c.head_size)
            for module, heads in ((w.wq, c.num_attention_heads), (w.wk, c.kv_heads), (w.wv, c.kv_heads))
        )
        return project(kg.attention(kg.rope(q, rope), kg.rope(k, rope), v, window), w.wo, c.hidden_size)

    def mlp(h: kg.Tensor, w: kg.Parameter) -> kg.Tensor:
        gate, up = (project(h, module, c.intermediate_size // lanes.count) for module in (w.w1, w.w3))
        return project(kg.silu(gate) * up, w.w2, c.hidden_size)

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer, window = w.model.layers[index], c.sliding_window if index in windowed else None
        x = x + mix_attention(attend(norm(x, layer.attention_norm), layer.attention, window))
        return x + mix_mlp(mlp(norm(x, layer.ffn_norm), layer.feed_forward))

    table, head = w.model.tok_embeddings.weight, w.lm_head.weight
    if c.tie_word_embeddings:
        table = head = kg.tied(table, head)
    x = kg.layers(block, kg.embedding(tokens, table, c.vocab_size, c.hidden_size), c.num_hidden_layers)
    if c.lm_head_type == "vocab_parallel":
        return lanes.concat(project(norm(x, w.model.norm), w.lm_head, c.vocab_size // lanes.count))
    if c.lm_head_type == "lane":
        return kg.linear(lanes.concat(norm(x, w.model.norm)), w.lm_head.linear.weight, c.vocab_size)
    if c.pre_norm_lane_agg:
        return kg.linear(kg.rms_norm(lanes.sum(x), w.model.norm.weight, c.norm_eps), head, c.vocab_size)
    return kg.linear(lanes.sum(norm(x, w.model.norm)) * (1 / lanes.count), head, c.vocab_size)


def _mixer(lanes: kg.Lanes, c: LaneformerSettings, talks: bool | None) -> Callable[[kg.Tensor], kg.Tensor]:
    """Takes one type of module's output in each layer in turn, and gives what the lane adds to its residual."""
    outputs: list[kg.Tensor] = []
    delay, talks = c.broadcast_delay, c.use_comm if talks is None else talks

    def mix(output: kg.Tensor) -> kg.Tensor:
        if delay and talks and not c.use_early_comm:  # Written so that all layers share their code.
            gain = kg.where(kg.layer_number() < delay, math.sqrt(lanes.count), 1.0)
            return output * gain + lanes.sum_of_others(output, delay)
        early = len(outputs) < delay
        outputs.append(output)
        if not (c.use_early_comm if early else talks):
            return output * math.sqrt(lanes.count)
        if early or not delay:
            return lanes.sum(output)
        return output + lanes.sum_of_others(outputs[-1 - delay])

    return mix


def _refuse_unknown_rope_keys(config: kg.Config) -> None:
    """There is no reference that says which ones do not matter."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    for name in config.get(key, {}):
        if name not in kg.RopeSettings.model_fields:
            raise config.fault(key, f"{name:.60}: unknown or unsupported key")


def _windowed_layers(config: kg.Config, c: LaneformerSettings) -> set[int]:
    layers = range(c.num_hidden_layers)
    spellings: dict[str, set[int]] = {}
    if c.swa_layers is not None:
        spellings["swa_layers"] = chosen = set(c.swa_layers)
        if len(chosen) < len(c.swa_layers) or not chosen.issubset(layers):
            raise config.fault("swa_layers", f"list layers from 0 to {layers[-1]}, each once, not {c.swa_layers}")
    if c.layer_types is not None:
        check_count(config, "layer_types", c.layer_types, len(layers))
        spellings["layer_types"] = {layer for layer in layers if c.layer_types[layer] == "sliding_attention"}
    if (count := c.sliding_window_n_layers) is not None:
        spellings["sliding_window_n_layers"] = set(layers[count:] if count < 0 else layers[:count])
    if not spellings:
        if c.sliding_window:
            raise config.fault("sliding_window", "no key says which layers use it; list them in swa_layers")
        return set()
    (key, windowed), *others = spellings.items()
    for other, found in others:
        if found != windowed:
            raise config.fault(other, f"layers {sorted(found)} slide, but {key} says {sorted(windowed)}; keep one key")
    if windowed and not c.sliding_window:
        raise config.fault(key, f"layers {sorted(windowed)} slide, so sliding_window must give the window's length")
    return windowed


def _check(config: kg.Config, c: LaneformerSettings) -> None:
    for key, value in (c.model_extra or {}).items():
        if key not in _INERT and value is not None:
            hint = suggestion(key, LaneformerSettings.model_fields) or "; remove it if it does not"
            raise config.fault(key, f"unknown key, which may change what a Laneformer computes{hint}")
    sharded = {
        "num_attention_heads": c.num_attention_heads,
        "num_key_value_heads": c.kv_heads,
        "intermediate_size": c.intermediate_size,
        **({"vocab_size": c.vocab_size} if c.lm_head_type == "vocab_parallel" else {}),
    }
    for key, size in sharded.items():
        if size % c.num_lanes:
            raise config.fault(key, f"lanes take equal shares, but {size} is not a multiple of {c.num_lanes} lanes")
    check_heads(config, c.num_attention_heads, c.kv_heads, c.head_size)
    for key in ("pre_norm_lane_agg", "tie_word_embeddings"):
        if getattr(c, key) and c.lm_head_type != "replicate":
            raise config.fault(key, f"it needs lm_head_type 'replicate', not {c.lm_head_type!r}")
    for key in ("use_attention_comm", "use_mlp_comm"):
        if "use_comm" in c.model_fields_set and getattr(c, key) not in (None, c.use_comm):
            raise config.fault(key, "it contradicts use_comm, which sets both types of module; keep one key")
